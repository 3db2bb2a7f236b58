//! The text files that lie beside a model's weights.

use std::{fmt::Display, fs, io, path::Path};

use crate::{Error, Result};

/// Decodes UTF-8, or the encoding that a byte order mark names.
///
/// ```
/// use rekindle_weights::text::decode;
///
/// assert_eq!(decode(b"\xef\xbb\xbf{}", "config.json")?, "{}");
/// assert!(decode(b"caf\xe9", "config.json").is_err());
/// # Ok::<(), rekindle_weights::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::Invalid`] if a byte is not valid there. The message starts with `file_name`.
pub fn decode(bytes: &[u8], file_name: impl Display) -> Result<String> {
    let (text, encoding, has_bad_bytes) = encoding_rs::UTF_8.decode(bytes);
    if has_bad_bytes {
        let encoding = encoding.name();
        let message = format_args!("{file_name} is not valid {encoding}; save it as UTF-8");
        return Err(Error::invalid(message));
    }
    Ok(text.into_owned())
}

/// Reads a file, and [decodes](decode) it.
///
/// # Errors
///
/// [`Error::Io`] if it cannot be read, and otherwise as [`decode`].
pub fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let bytes = fs::read(path).map_err(|error| Error::unreadable(path, error))?;
    decode(&bytes, format_args!("{path:?}"))
}

/// A file's bytes, or `None` if there is no such file.
pub(crate) fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::unreadable(path, error)),
    }
}
