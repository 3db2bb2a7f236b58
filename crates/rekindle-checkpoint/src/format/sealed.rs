//! JSON that carries its own checksum: `{"xxh3":"<32 digits>","content":<JSON>}` and a newline.
//!
//! The frame and the content's `format` field stay the same in every version, so that damage and
//! a newer format can be told apart.

use serde::{Deserialize, de::DeserializeOwned};

use super::{Hash, VERSION};
use crate::{Error, ErrorKind, Result, storage::Storage};

const TAIL: &[u8] = b"}\n";

fn head(hash: Hash) -> String {
    format!(r#"{{"xxh3":"{hash}","content":"#)
}

/// Frames `content`, unless readers would refuse the result for its size.
pub fn seal(
    what: &str,
    content: serde_json::Result<Vec<u8>>,
    limit: u64,
) -> Result<(Hash, Vec<u8>)> {
    let content =
        content.map_err(|error| Error::invalid(format_args!("cannot write {what}: {error}")))?;
    let hash = Hash::of(&content);
    let sealed = [head(hash).as_bytes(), &content, TAIL].concat();
    if sealed.len() as u64 > limit {
        return Err(Error::invalid(format_args!(
            "{what} would take {} bytes, over the limit of {limit}; hold bulky values in tensors, \
             and keep fewer checkpoints",
            sealed.len()
        )));
    }
    Ok((hash, sealed))
}

/// Reads and checks the object at `key`, if there is one.
pub fn read<T: DeserializeOwned>(
    storage: &Storage,
    key: &str,
    limit: u64,
) -> Result<Option<(Hash, T)>> {
    storage.get(key, limit)?.map(|bytes| open(storage, key, &bytes)).transpose()
}

pub fn open<T: DeserializeOwned>(storage: &Storage, key: &str, bytes: &[u8]) -> Result<(Hash, T)> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }

    let framed = bytes.split_at_checked(head(Hash::default()).len());
    let checked = framed.and_then(|(found, rest)| {
        let content = rest.strip_suffix(TAIL)?;
        let hash = Hash::of(content);
        (found == head(hash).as_bytes()).then_some((hash, content))
    });
    let (hash, content) = checked.ok_or_else(|| {
        storage.corrupt(key, "fails its checksum: it was damaged, cut short or edited")
    })?;
    let invalid = |error| storage.corrupt(key, format_args!("is not valid: {error}"));
    let Versioned { format } = serde_json::from_slice(content).map_err(invalid)?;
    if format != VERSION {
        let message = format_args!(
            "{} is in format {format}, and this release reads format {VERSION}; upgrade rekindle",
            storage.locate(key)
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok((hash, serde_json::from_slice(content).map_err(invalid)?))
}
