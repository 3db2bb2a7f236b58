//! The few operations that the protocol needs, on a directory or an object store.
//!
//! Keys are relative to the store's base, with `/` between segments.

#[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
mod cloud;
mod local;
mod location;
mod multipart;
mod object;
mod parts;
mod requests;

use std::{
    fmt,
    io::{self, Read, Write},
    ops::Range,
    sync::Arc,
};

pub use location::base_path;
pub use object::ObjectBackend;

use crate::{
    Error, ErrorKind, Result,
    progress::{Meter, Observer},
};

/// Writes an object's bytes, from the first. It may be asked more than once.
pub type Producer<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

pub trait Backend: Send + Sync {
    fn profile(&self) -> Profile;

    /// The names directly within `directory`, in any order. Those up to `after` may be left out.
    fn list(&self, directory: &str, after: Option<&str>) -> io::Result<Vec<String>>;

    fn size(&self, key: &str) -> io::Result<u64>;

    /// Fails with `FileTooLarge`, before reading, if the object is over `limit` bytes.
    fn get(&self, key: &str, limit: u64) -> io::Result<Vec<u8>>;

    /// The reader ends early if the object does.
    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Box<dyn Read>>;

    /// Makes an object appear whole and durably, or fails with `AlreadyExists`.
    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<()>;

    /// Overwrites an object. A power cut may undo or spoil this.
    fn replace(&self, key: &str, bytes: &[u8]) -> io::Result<()>;

    /// Writes an object under a key that nobody else uses. It is durable once its directory is.
    fn upload(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()>;

    /// Succeeds if the object is not there.
    fn delete(&self, key: &str) -> io::Result<()>;

    /// Makes the base and these directories within it, durably.
    fn make_directories(&self, _directories: &[&str]) -> io::Result<()> {
        Ok(())
    }

    /// Makes a directory's entries durable.
    fn sync_directory(&self, _directory: &str) -> io::Result<()> {
        Ok(())
    }

    /// Removes a directory if it is empty.
    fn remove_directory(&self, _directory: &str) {}
}

/// How a backend behaves, and how it is best driven.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// How many shards to write at once.
    pub writers: usize,
    /// How many reads to make at once.
    pub readers: usize,
    /// Whether a write that failed can still take effect afterwards.
    pub acts_late: bool,
}

/// A backend, with errors that name the store.
#[derive(Clone)]
pub struct Storage {
    pub backend: Arc<dyn Backend>,
    pub observer: Option<Observer>,
    name: Arc<str>,
}

impl Storage {
    pub fn new(name: impl fmt::Display, backend: impl Backend + 'static) -> Self {
        let name = name.to_string().into();
        Self { backend: Arc::new(backend), observer: None, name }
    }

    pub fn profile(&self) -> Profile {
        self.backend.profile()
    }

    pub fn meter(&self, writing: bool, total: u64) -> Meter {
        Meter::start(self.observer.as_ref(), writing, total)
    }

    pub fn list(&self, directory: &str, after: Option<&str>) -> Result<Vec<String>> {
        self.backend.list(directory, after).map_err(|error| self.failed("list", "", &error))
    }

    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        self.found(key, self.backend.size(key))
    }

    pub fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        match self.backend.get(key, limit) {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Err(self.corrupt(key, format_args!("is over the limit of {limit} bytes")))
            }
            result => self.found(key, result),
        }
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        self.backend.delete(key).map_err(|error| self.failed("delete", key, &error))
    }

    pub fn sync_directory(&self, directory: &str) -> Result<()> {
        self.backend
            .sync_directory(directory)
            .map_err(|error| self.failed("sync", directory, &error))
    }

    /// Where a key is, for people.
    pub fn locate(&self, key: &str) -> String {
        if key.is_empty() {
            self.to_string()
        } else {
            format!("{}/{key}", self.name.trim_end_matches('/'))
        }
    }

    pub fn corrupt(&self, key: &str, problem: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Corrupt, format_args!("{} {problem}", self.locate(key)))
    }

    pub fn failed(&self, verb: &str, key: &str, error: &io::Error) -> Error {
        use io::ErrorKind as Io;
        // A producer's own failure travels through the backend wrapped.
        if let Some(own) = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
            return own.clone();
        }
        let (kind, advice) = match error.kind() {
            Io::StorageFull | Io::QuotaExceeded => (
                ErrorKind::Unavailable,
                "the disk is full: free some space, or keep fewer checkpoints",
            ),
            Io::PermissionDenied | Io::ReadOnlyFilesystem => {
                (ErrorKind::Unavailable, "check the credentials and permissions")
            }
            Io::NotFound | Io::NotADirectory => {
                (ErrorKind::Unavailable, "check the store's location")
            }
            Io::Unsupported => (ErrorKind::Unsupported, "use another kind of store"),
            _ => (ErrorKind::Unavailable, "check the store, and try again"),
        };
        Error::new(kind, format_args!("cannot {verb} {}: {error}; {advice}", self.locate(key)))
    }

    fn found<T>(&self, key: &str, result: io::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.failed("read", key, &error)),
        }
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// The name that a staging file, `name#123`, was to be published under.
pub fn staged_name(name: &str) -> Option<&str> {
    let (published, suffix) = name.rsplit_once('#')?;
    suffix.parse::<u64>().is_ok().then_some(published)
}
