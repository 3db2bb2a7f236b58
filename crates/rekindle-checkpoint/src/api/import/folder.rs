use std::{
    io::{self, Read},
    path::Path,
};

use crate::{Error, ErrorKind, Result, storage::Storage};

/// The most that one request asks for, so that a slow link still answers within its timeout.
const PIECE_SIZE: usize = 16 << 20;

/// Another tool's files, in a directory or a bucket.
#[derive(Clone, Debug)]
pub struct Folder(Storage);

impl Folder {
    /// The folder at `location` or, if that is a file, the folder around it and the file's name.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if nothing is there,
    /// [`Unavailable`](ErrorKind::Unavailable) if it cannot be listed, and those of
    /// [`Store::open_with`](crate::Store::open_with).
    pub fn open(location: &Path, options: &[(String, String)]) -> Result<(Self, Option<String>)> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let whole = Storage::open(location, options)?;
        match whole.backend.list("", None) {
            Ok(names) if !names.is_empty() || location.is_dir() => return Ok((Self(whole), None)),
            Err(error) if !matches!(error.kind(), NotFound | NotADirectory) => {
                return Err(whole.failed("list", "", error));
            }
            _ => {}
        }
        // It is not a folder with anything in it, so it may be a file.
        let name = location.file_name().and_then(|name| name.to_str());
        let parent = match location.parent() {
            Some(parent) if parent != Path::new("") => parent,
            _ => Path::new("."),
        };
        let around = Storage::open(parent, options);
        if let Some(name) = name
            && let Ok(around) = around
            && (parent.is_dir() || location.to_string_lossy().contains("://"))
            && around.size(name)?.is_some()
        {
            return Ok((Self(around), Some(name.to_owned())));
        }
        let message = format_args!("there is nothing at {whole}; check the location");
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// The folder `name` within this one. It need not exist.
    #[must_use]
    pub fn within(&self, name: &str) -> Self {
        Self(self.0.within(name))
    }

    /// The names directly within the folder.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](ErrorKind::Unavailable) if the folder cannot be listed.
    pub fn list(&self) -> Result<Vec<String>> {
        self.0.list("", None)
    }

    /// The size of a file, or `None` if it is not there.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](ErrorKind::Unavailable) if the folder cannot be reached.
    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        self.0.size(key)
    }

    /// Fills `out` with the bytes of a file from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](ErrorKind::Unavailable) if the file cannot be read, or ends too soon.
    pub fn read(&self, key: &str, mut offset: u64, out: &mut [u8]) -> Result<()> {
        for piece in out.chunks_mut(PIECE_SIZE) {
            let range = offset..offset + piece.len() as u64;
            offset = range.end;
            let failed = |error| self.0.failed("read", key, error);
            let mut reader = self.0.backend.read(key, range).map_err(failed)?;
            reader.read_exact(piece).map_err(failed)?;
        }
        Ok(())
    }

    /// Where a key is, for people.
    pub fn locate(&self, key: &str) -> String {
        self.0.locate(key)
    }
}
