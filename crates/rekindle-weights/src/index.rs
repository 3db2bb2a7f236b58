//! The index of weights that are split over several files.

use std::{collections::BTreeMap, fmt::Display};

use serde::Deserialize;

use crate::{Error, Result, file_name::stays_in_folder};

/// What a file such as `model.safetensors.index.json` says: which shard holds which tensor.
///
/// ```
/// use rekindle_weights::ShardIndex;
///
/// let text = r#"{"weight_map": {"a": "one.safetensors", "b": "one.safetensors"}}"#;
/// let index = ShardIndex::parse(text, "the index")?;
/// assert_eq!(index.shards()["one.safetensors"], ["a", "b"]);
/// # Ok::<(), rekindle_weights::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ShardIndex {
    shards: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
struct IndexFile {
    weight_map: BTreeMap<String, String>,
}

impl ShardIndex {
    /// Reads an index from its JSON.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is not an index, or names a file outside its folder. The message
    /// starts with `file_name`.
    pub fn parse(text: &str, file_name: impl Display) -> Result<Self> {
        let file: IndexFile = serde_json::from_str(text)
            .map_err(|error| Error::invalid(format_args!("{file_name} is not valid: {error}")))?;
        let mut shards: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (tensor, shard) in file.weight_map {
            if !stays_in_folder(&shard) {
                return Err(Error::invalid(format_args!(
                    "{file_name} names {shard:?}, which is not in its folder"
                )));
            }
            shards.entry(shard).or_default().push(tensor);
        }
        Ok(Self { shards })
    }

    /// The name of each shard's file, with the names of the tensors that it should hold.
    pub fn shards(&self) -> &BTreeMap<String, Vec<String>> {
        &self.shards
    }
}
