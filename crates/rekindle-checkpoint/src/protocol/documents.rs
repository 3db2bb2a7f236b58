//! Reads a store's JSON documents, and checks them.

use serde::de::DeserializeOwned;

use crate::{
    Error, ErrorKind, Result,
    format::{
        Hash, Id, Manifest, Record,
        sealed::{self, Document, Flaw},
    },
    storage::Storage,
};

/// The document at `key` and its hash, if there is one.
pub fn read<D: Document + DeserializeOwned>(
    storage: &Storage,
    key: &str,
) -> Result<Option<(Hash, D)>> {
    let Some(bytes) = storage.get(key, D::SIZE_LIMIT)? else { return Ok(None) };
    parse(storage, key, &bytes).map(Some)
}

/// Likewise, for bytes that have been read from `key`.
pub fn parse<D: Document + DeserializeOwned>(
    storage: &Storage,
    key: &str,
    bytes: &[u8],
) -> Result<(Hash, D)> {
    match sealed::open(bytes) {
        Ok(opened) => Ok(opened),
        Err(Flaw::Checksum) => {
            Err(storage.corrupt(key, "fails its checksum: it was damaged, cut short or edited"))
        }
        Err(Flaw::Invalid(error)) => {
            Err(storage.corrupt(key, format_args!("is not valid: {error}")).caused_by(error))
        }
        Err(Flaw::UnknownVersion(version)) => {
            let message = format_args!(
                "{} is in format {version}, and this release reads format {} and older; upgrade \
                 rekindle",
                storage.locate(key),
                D::NEWEST_VERSION
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}

/// The manifest in the directory of `id` and its hash, if there is one.
pub fn read_manifest(storage: &Storage, id: Id) -> Result<Option<(Hash, Manifest)>> {
    let key = id.manifest_key();
    let Some(bytes) = storage.get(&key, Manifest::SIZE_LIMIT)? else { return Ok(None) };
    parse_manifest(storage, id, &bytes).map(Some)
}

/// Likewise, for bytes that have been read from there.
pub fn parse_manifest(storage: &Storage, id: Id, bytes: &[u8]) -> Result<(Hash, Manifest)> {
    let key = id.manifest_key();
    let (hash, manifest) = parse::<Manifest>(storage, &key, bytes)?;
    if let Err(problem) = manifest.validate(id) {
        return Err(storage.corrupt(&key, format_args!("is not valid: {problem}")));
    }
    Ok((hash, manifest))
}

/// The log record with this number, if there is one.
pub fn read_record(storage: &Storage, seq: u64) -> Result<Option<Record>> {
    let key = Record::key(seq);
    let damage = match read::<Record>(storage, &key) {
        Ok(None) => return Ok(None),
        Ok(Some((hash, record))) if record.belongs_at(seq) => {
            return Ok(Some(Record { hash, ..record }));
        }
        Ok(Some(_)) => storage.corrupt(&key, "does not belong at this place in the log"),
        Err(error) if error.kind() == ErrorKind::Corrupt => error,
        Err(error) => return Err(error),
    };
    Err(damage.advise("`rekindle rollback --repair` rebuilds the history"))
}
