//! The source's bytes, read a range at a time.

use std::{
    fmt, io,
    sync::atomic::{AtomicBool, Ordering},
};

use rekindle_checkpoint::{
    Error, ErrorKind, Result,
    raw::{Folder, error},
};

/// The most that is held in memory beside a tensor.
pub const WINDOW: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct File {
    folder: Folder,
    key: String,
    pub size: u64,
}

impl File {
    pub fn open(folder: &Folder, key: &str) -> Result<Self> {
        let missing = || {
            let place = folder.locate(key);
            error(ErrorKind::Incomplete, format_args!("{place} is missing; copy it there"))
        };
        Ok(Self {
            size: folder.size(key)?.ok_or_else(missing)?,
            folder: folder.clone(),
            key: key.into(),
        })
    }

    /// Up to `len` bytes.
    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(len as u64) as usize];
        self.folder.read(&self.key, offset, &mut bytes).map(|()| bytes)
    }

    pub fn damaged(&self, problem: impl fmt::Display) -> Error {
        error(ErrorKind::Corrupt, format_args!("{self} {problem}"))
    }

    pub fn unsupported(&self, problem: impl fmt::Display) -> Error {
        error(ErrorKind::Unsupported, format_args!("{self} {problem}"))
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { file: self, position: 0 }
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.folder.locate(&self.key))
    }
}

/// Passes on the store's errors inside its own.
pub struct Cursor<'a> {
    file: &'a File,
    position: u64,
}

impl io::Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.file.read(self.position, out.len()).map_err(io::Error::other)?;
        out[..bytes.len()].copy_from_slice(&bytes);
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl io::Seek for Cursor<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(position) => Some(position),
            io::SeekFrom::End(by) => self.file.size.checked_add_signed(by),
            io::SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// A range of a file, which tensors may share.
#[derive(Debug)]
pub struct Storage {
    pub file: File,
    pub name: String,
    pub start: u64,
    pub size: u64,
    crc: Option<u32>,
    is_checked: AtomicBool,
}

impl Storage {
    pub fn new(file: &File, name: &str, start: u64, size: u64, crc: Option<u32>) -> Result<Self> {
        if start.checked_add(size).is_none_or(|end| end > file.size) {
            let problem = format_args!("is cut short: {name:?} lies past its end; copy it again");
            return Err(file.damaged(problem));
        }
        let is_checked = crc.is_none().into();
        Ok(Self { file: file.clone(), name: name.into(), start, size, crc, is_checked })
    }

    /// Reads a range that lies within it. The first read checks the whole.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let File { folder, key, .. } = &self.file;
        folder.read(key, self.start + offset, out)?;
        if self.is_checked.load(Ordering::Relaxed) {
            return Ok(());
        }
        let mut hasher = crc32fast::Hasher::new();
        if out.len() as u64 == self.size {
            hasher.update(out);
        } else {
            for at in (0..self.size).step_by(WINDOW) {
                let len = (self.size - at).min(WINDOW as u64) as usize;
                hasher.update(&self.file.read(self.start + at, len)?);
            }
        }
        if self.crc != Some(hasher.finalize()) {
            let problem =
                format_args!("is damaged: {:?} fails its CRC; use another copy", self.name);
            return Err(self.file.damaged(problem));
        }
        self.is_checked.store(true, Ordering::Relaxed);
        Ok(())
    }
}
