//! Finds the files of a checkpoint, and reads them as one dict.

mod hub;
mod shards;
mod syvain;
mod training_files;

use std::collections::{BTreeMap, BTreeSet};

use rekindle_checkpoint::{
    Error, ErrorKind, Result,
    raw::{Folder, error},
};
use rekindle_weights::{file_name, text};
use serde::de::DeserializeOwned;

pub use self::hub::{AdapterFiles, Hub};
use crate::{
    archive::{self, Content},
    error::short_list,
    file::File,
    item::Item,
};

const MAX_JSON_SIZE: usize = 64 << 20;
/// The files of a checkpoint of `torch.distributed.checkpoint`.
const DCP_METADATA: &str = ".metadata";
const DCP_SHARD_SUFFIX: &str = ".distcp";

/// What a file or a folder holds. The bytes of its tensors have not been read yet.
pub struct Layout {
    pub root: Item,
    pub has_checksums: bool,
    /// Of a folder, the file that each key of `root` stands for.
    pub files: BTreeMap<String, String>,
    /// What has been passed over, a line for each kind.
    pub left_out: Vec<String>,
    pub hub: Option<Hub>,
}

impl From<Content> for Layout {
    fn from(Content { root, has_checksums }: Content) -> Self {
        Self { root, has_checksums, files: BTreeMap::new(), left_out: Vec::new(), hub: None }
    }
}

impl Layout {
    /// The key that the user means, who may have given the name of a folder's file for it.
    pub fn key<'a>(&'a self, given: &'a str) -> &'a str {
        let entry = self.files.iter().find(|(_, file)| *file == given);
        entry.map_or(given, |(key, _)| key)
    }

    /// What PEFT has saved beside the weights under `key`, if they are its adapter.
    pub fn adapter_files(&self, key: &str) -> Option<&AdapterFiles> {
        let files = self.hub.as_ref()?.adapter.as_ref();
        files.filter(|_| key == file_name::ADAPTER_KEY)
    }
}

/// `file` is `None` if the folder itself was named.
pub fn read(folder: &Folder, file: Option<&str>, weights_only: bool) -> Result<Layout> {
    if let Some(file) = file {
        return read_named_file(folder, file);
    }
    let names: BTreeSet<String> = folder.list()?.into_iter().collect();
    if names.contains(syvain::POINTER) {
        return read_file(folder, syvain::POINTER);
    }
    match hub::read(folder, &names, weights_only)? {
        Some(layout) => Ok(layout),
        None => Err(no_checkpoint(folder, &names)),
    }
}

fn read_named_file(folder: &Folder, name: &str) -> Result<Layout> {
    if is_dcp_file(name) {
        return Err(dcp_error(folder));
    }
    let mut layout = read_file(folder, name)?;
    if let Some(count) = file_name::shard_count(name).filter(|&count| count > 1) {
        layout.left_out.push(format!(
            "the other shards: {name:?} is one of {count}; name their folder to import them all"
        ));
    }
    Ok(layout)
}

fn read_file(folder: &Folder, name: &str) -> Result<Layout> {
    let (layout, _shards) = read_set(folder, name)?;
    Ok(layout)
}

/// Returns what a file holds or lists, and the names of its shards if it is an index.
fn read_set(folder: &Folder, name: &str) -> Result<(Layout, Vec<String>)> {
    let file = File::open(folder, name)?;
    if name == syvain::POINTER {
        Ok((syvain::read(folder, &file)?.into(), Vec::new()))
    } else if file_name::is_index(name) {
        shards::read(folder, &file)
    } else {
        Ok((archive::read(&file)?.into(), Vec::new()))
    }
}

fn no_checkpoint(folder: &Folder, names: &BTreeSet<String>) -> Error {
    if names.iter().any(|name| is_dcp_file(name)) {
        return dcp_error(folder);
    }
    let problem = if names.contains("latest.json") {
        "is a rekindle store, with no checkpoint or one to fork".to_owned()
    } else {
        format!(
            "holds no {} and no model.safetensors, but [{}]",
            syvain::POINTER,
            short_list(names)
        )
    };
    let location = folder.locate("");
    error(
        ErrorKind::NotFound,
        format_args!("{location} {problem}; name the file or folder to import"),
    )
}

fn is_dcp_file(name: &str) -> bool {
    name == DCP_METADATA || name.ends_with(DCP_SHARD_SUFFIX)
}

fn dcp_error(folder: &Folder) -> Error {
    let message = format_args!(
        "{} is a folder of torch.distributed.checkpoint. Make one file of it with \
         `dcp_to_torch_save`, and import that:\n  \
         python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER checkpoint.pt",
        folder.locate("")
    );
    error(ErrorKind::Unsupported, message)
}

fn read_text(file: &File) -> Result<String> {
    if file.size > MAX_JSON_SIZE as u64 {
        return Err(file.unsupported("is over 64 MiB"));
    }
    let bytes = file.read(0, MAX_JSON_SIZE)?;
    text::decode(&bytes, file).map_err(corrupt)
}

fn read_json<T: DeserializeOwned>(file: &File) -> Result<T> {
    let text = read_text(file)?;
    serde_json::from_str(&text).map_err(|error| file.corrupt(format_args!("is not valid: {error}")))
}

fn corrupt(cause: rekindle_weights::Error) -> Error {
    error(ErrorKind::Corrupt, cause)
}
