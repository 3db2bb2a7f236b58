//! JSON that carries its own checksum: `{"xxh3":"<32 digits>","content":<JSON>}` and a newline.
//!
//! The frame and the content's `format` field stay the same in every version, so that damage and
//! a newer format can be told apart.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Hash;
use crate::{Error, Result};

pub const FIRST_VERSION: u64 = 1;

const TAIL: &[u8] = b"}\n";

/// A kind of stored JSON.
///
/// Each kind has versions of its own. All so far are read, and the newest is written.
pub trait Document {
    /// For messages.
    const NAME: &str;
    const NEWEST_VERSION: u64;
    const SIZE_LIMIT: u64;
}

/// A document and the hash of its content.
pub struct Sealed {
    pub hash: Hash,
    pub bytes: Vec<u8>,
}

/// Why stored bytes are not a document that can be read.
#[derive(Debug)]
pub enum Flaw {
    Checksum,
    Invalid(serde_json::Error),
    UnknownVersion(u64),
}

/// Frames a document, on one line.
pub fn seal<D: Document + Serialize>(document: &D) -> Result<Sealed> {
    frame::<D>(serde_json::to_vec(document))
}

/// Frames a document that people may want to read.
pub fn seal_pretty<D: Document + Serialize>(document: &D) -> Result<Sealed> {
    frame::<D>(serde_json::to_vec_pretty(document))
}

/// Checks the frame and the version, and then parses the content.
pub fn open<D: Document + DeserializeOwned>(bytes: &[u8]) -> Result<(Hash, D), Flaw> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }

    let head_size = head(Hash::default()).len();
    let (found_head, rest) = bytes.split_at_checked(head_size).ok_or(Flaw::Checksum)?;
    let content = rest.strip_suffix(TAIL).ok_or(Flaw::Checksum)?;
    let hash = Hash::of(content);
    if found_head != head(hash).as_bytes() {
        return Err(Flaw::Checksum);
    }

    // The version is read alone first, since a newer document may not parse as ours.
    let Versioned { format } = serde_json::from_slice(content).map_err(Flaw::Invalid)?;
    if !(FIRST_VERSION..=D::NEWEST_VERSION).contains(&format) {
        return Err(Flaw::UnknownVersion(format));
    }
    let document = serde_json::from_slice(content).map_err(Flaw::Invalid)?;
    Ok((hash, document))
}

/// Fails if readers would refuse the result for its size.
fn frame<D: Document>(content: serde_json::Result<Vec<u8>>) -> Result<Sealed> {
    let content = content
        .map_err(|error| Error::invalid(format_args!("cannot write {}: {error}", D::NAME)))?;
    let hash = Hash::of(&content);
    let bytes = [head(hash).as_bytes(), &content, TAIL].concat();
    if bytes.len() as u64 > D::SIZE_LIMIT {
        return Err(Error::invalid(format_args!(
            "{} would take {} bytes, over the limit of {}; hold bulky values in tensors, and keep \
             fewer checkpoints",
            D::NAME,
            bytes.len(),
            D::SIZE_LIMIT
        )));
    }
    Ok(Sealed { hash, bytes })
}

fn head(hash: Hash) -> String {
    format!(r#"{{"xxh3":"{hash}","content":"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    struct InThirdVersion {
        format: u64,
    }

    impl Document for InThirdVersion {
        const NAME: &str = "the test's document";
        const NEWEST_VERSION: u64 = 3;
        const SIZE_LIMIT: u64 = 100;
    }

    #[test]
    fn every_version_so_far_is_read_and_no_other() {
        for format in 0..6 {
            let sealed = seal(&InThirdVersion { format }).unwrap();
            match open::<InThirdVersion>(&sealed.bytes) {
                Ok((_, document)) => {
                    assert!(document.format == format && (1..=3).contains(&format))
                }
                Err(Flaw::UnknownVersion(0 | 4 | 5)) => {}
                Err(flaw) => panic!("version {format}: {flaw:?}"),
            }
        }
    }
}
