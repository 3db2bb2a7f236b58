//! The few operations that the protocol needs, on a directory or an object store.
//!
//! Keys are relative to the store's base, with `/` between segments.

#[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
mod cloud;
mod health;
mod local;
mod location;
mod multipart;
mod object;
mod parts;
mod requests;
mod secrets;

use std::{
    fmt,
    fs::File,
    io::{self, Read, Write},
    ops::Range,
    sync::Arc,
    time::Duration,
};

pub use object::{ObjectBackend, base_path};
pub use requests::is_transient;

use crate::{
    Error, ErrorKind, Result,
    base::progress::{Meter, Observer, Progress},
};

/// A client's settings, by name.
pub type Options<'a> = &'a [(String, String)];

/// Writes an object's bytes, from the first. It may be asked more than once.
pub type Producer<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

pub trait Backend: Send + Sync {
    fn profile(&self) -> Profile;

    /// The names directly within `directory`, in any order. Those up to `after` may be left out.
    fn list(&self, directory: &str, after: Option<&str>) -> io::Result<Vec<String>>;

    /// The names directly within the directory `name` that lies beside the base.
    fn list_sibling(&self, name: &str) -> io::Result<Vec<String>>;

    /// The same kind of store, with the directory `name` of this one as its base.
    fn within(&self, name: &str) -> Arc<dyn Backend>;

    fn size(&self, key: &str) -> io::Result<u64>;

    /// Fails with `FileTooLarge`, before reading, if the object is over `limit` bytes.
    fn get(&self, key: &str, limit: u64) -> io::Result<Vec<u8>>;

    /// The reader ends early if the object does.
    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Box<dyn Read>>;

    /// The file itself, if the store is a directory. It can still be read after it has been deleted.
    fn open_file(&self, _key: &str) -> Option<io::Result<File>> {
        None
    }

    /// Makes an object appear whole and durably, or fails with `AlreadyExists`.
    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<()>;

    /// Overwrites an object. A power cut may undo or spoil this.
    fn replace(&self, key: &str, bytes: &[u8]) -> io::Result<()>;

    /// Overwrites an object, so that another machine that sees its name also sees its bytes.
    fn publish(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.replace(key, bytes)
    }

    /// Writes an object under a key that nobody else uses, over any failed try of the caller's. It
    /// is durable once its directory is.
    fn upload(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()>;

    /// Writes or overwrites an object durably. Nobody sees a part of it, and a failure leaves the old one.
    fn upload_atomically(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()> {
        self.upload(key, size, produce)
    }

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

    /// For how long every request to a server has failed or hung.
    fn unanswered_for(&self) -> Duration {
        Duration::ZERO
    }
}

/// How a backend behaves, and how it is best driven.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// How many shards to write at once.
    pub writers: usize,
    /// How many reads to make at once.
    pub readers: usize,
    /// The most that one read should ask for.
    pub read_size: u64,
    /// Whether a write that failed can still take effect afterwards.
    pub acts_late: bool,
}

/// Within an error of the kind `NotFound`, it says that the store is missing, and not just the file.
#[derive(Debug)]
struct StoreNotFound(io::Error);

impl StoreNotFound {
    fn is(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

impl fmt::Display for StoreNotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for StoreNotFound {}

/// A backend, with errors that name the store.
#[derive(Clone)]
pub struct Storage {
    pub backend: Arc<dyn Backend>,
    pub observer: Option<Observer>,
    name: Arc<str>,
    /// Whether a copy is writing to it. A prune would then make it a store of its own.
    is_copy: bool,
}

impl Storage {
    pub fn new(name: impl fmt::Display, backend: impl Backend + 'static) -> Self {
        let name = name.to_string().into();
        Self { backend: Arc::new(backend), observer: None, name, is_copy: false }
    }

    /// The storage whose base is the directory `name` of this one.
    pub fn within(&self, name: &str) -> Self {
        let backend = self.backend.within(name);
        Self { backend, name: self.locate(name).into(), ..self.clone() }
    }

    /// The same storage, with advice that suits the destination of a copy.
    pub fn as_copy(&self) -> Self {
        Self { is_copy: true, ..self.clone() }
    }

    pub fn profile(&self) -> Profile {
        self.backend.profile()
    }

    /// For a transfer of `total` bytes from the store.
    pub fn read_meter(&self, total: u64) -> Meter {
        Meter::start(self.observer.as_ref(), Progress { writing: false, done: 0, total })
    }

    /// For a transfer of `total` bytes to the store.
    pub fn write_meter(&self, total: u64) -> Meter {
        Meter::start(self.observer.as_ref(), Progress { writing: true, done: 0, total })
    }

    pub fn list(&self, directory: &str, after: Option<&str>) -> Result<Vec<String>> {
        self.backend.list(directory, after).map_err(|error| self.failed("list", "", error))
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

    pub fn put_atomically(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let mut produce = |out: &mut dyn Write| out.write_all(bytes);
        let uploaded = self.backend.upload_atomically(key, bytes.len() as u64, &mut produce);
        uploaded.map_err(|error| self.failed("write", key, error))
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        self.backend.delete(key).map_err(|error| self.failed("delete", key, error))
    }

    pub fn sync_directory(&self, directory: &str) -> Result<()> {
        self.backend
            .sync_directory(directory)
            .map_err(|error| self.failed("sync", directory, error))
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

    /// The error for a failed call to the backend, with advice that suits its cause.
    pub fn failed(&self, verb: &str, key: &str, error: io::Error) -> Error {
        use io::ErrorKind as Io;
        // A producer's own failure travels through the backend wrapped.
        let error = match error.downcast::<Error>() {
            Ok(own) => return own,
            Err(error) => error,
        };
        let mut kind = ErrorKind::Unavailable;
        let mut is_outage = false;
        let advice = match error.kind() {
            Io::StorageFull | Io::QuotaExceeded if self.is_copy => {
                "the disk is full: a copy needs room for its old checkpoints and the new ones, so delete \
                 other files or prune the source, and copy again"
            }
            // A lower `keep_last` would not help: nothing is dropped until a save has succeeded.
            Io::StorageFull | Io::QuotaExceeded => {
                "the disk is full: make room for one more checkpoint, by deleting other files or \
                 with `rekindle prune STORE --keep-last 1`, which spares the best by the run's rules"
            }
            Io::PermissionDenied | Io::ReadOnlyFilesystem => {
                "check the credentials and permissions"
            }
            Io::NotADirectory | Io::IsADirectory | Io::InvalidFilename | Io::InvalidInput => {
                "check the store's location"
            }
            Io::FileTooLarge => "raise the limit on the size of files",
            Io::Unsupported => {
                kind = ErrorKind::Unsupported;
                "use another kind of store"
            }
            // A disk that has lost its mount looks like this.
            Io::NotFound => {
                is_outage = true;
                "check the store's location"
            }
            _ => {
                is_outage = true;
                "check the store, and try again"
            }
        };
        let message = format!("cannot {verb} {}: {error}; {advice}", self.locate(key));
        let error = Error::new(kind, message).caused_by(error);
        if is_outage { error.mark_as_outage() } else { error }
    }

    fn found<T>(&self, key: &str, result: io::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(found) => Ok(Some(found)),
            Err(error) if StoreNotFound::is(&error) => Err(self.failed("open", "", error)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.failed("read", key, error)),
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
