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
    pub fn open(location: &Path, options: &[(String, String)]) -> Result<(Self, Option<String>)> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let whole = Storage::open(location, options)?;
        match whole.backend.list("", None) {
            Ok(names) if !names.is_empty() || location.is_dir() => return Ok((Self(whole), None)),
            Err(error) if !matches!(error.kind(), NotFound | NotADirectory) => {
                return Err(whole.failed("list", "", &error));
            }
            _ => {}
        }
        let name = location.file_name().and_then(|name| name.to_str());
        let parent = location.parent().filter(|parent| *parent != Path::new(""));
        if let (Some(name), Ok(around)) =
            (name, Storage::open(parent.unwrap_or(Path::new(".")), options))
            && around.size(name)?.is_some()
        {
            return Ok((Self(around), Some(name.to_owned())));
        }
        let message = format_args!("there is nothing at {whole}; check the location");
        Err(Error::new(ErrorKind::NotFound, message))
    }

    pub fn list(&self) -> Result<Vec<String>> {
        self.0.list("", None)
    }

    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        self.0.size(key)
    }

    pub fn read(&self, key: &str, mut offset: u64, out: &mut [u8]) -> Result<()> {
        for piece in out.chunks_mut(PIECE_SIZE) {
            let range = offset..offset + piece.len() as u64;
            offset = range.end;
            let read = self.0.backend.read(key, range).and_then(|mut r| r.read_exact(piece));
            read.map_err(|error| self.0.failed("read", key, &error))?;
        }
        Ok(())
    }

    /// Where a key is, for people.
    pub fn locate(&self, key: &str) -> String {
        self.0.locate(key)
    }
}
