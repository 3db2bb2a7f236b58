//! A local directory, used directly: `object_store` would copy every byte once more, and cannot
//! remove the staging files that a killed process leaves.

mod buffered;
#[cfg(target_os = "linux")]
mod direct;

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Backend, Producer, Profile, StoreNotFound};
use crate::base::{nonce::nonce, threads};

/// The most threads that write or read at once. Each has at most 8 MiB of aligned buffers.
const MAX_THREADS: usize = 8;
const READ_SIZE: u64 = 4 << 20;

pub struct LocalBackend {
    pub base: PathBuf,
}

impl LocalBackend {
    /// Makes sure that a name which has appeared in `directory` is found. NFS remembers a name as
    /// missing until its directory is listed again.
    fn refresh_directory(&self, directory: &str) {
        if let Ok(mut entries) = fs::read_dir(self.base.join(directory)) {
            entries.next();
        }
    }

    /// While the whole store is gone, as when its disk has lost its mount, no file in it is known to
    /// be missing.
    fn require_base(&self) -> io::Result<()> {
        match fs::metadata(&self.base) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(io::Error::new(error.kind(), StoreNotFound(error)))
            }
            _ => Ok(()),
        }
    }

    /// Writes `bytes` beside `key`, has `publish` give them that name, and clears up.
    fn stage(
        &self,
        key: &str,
        bytes: &[u8],
        publish: impl FnOnce(&File, &Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let staged = self.base.join(staging_key(key));
        let mut file = File::create_new(&staged)?;
        let result =
            file.write_all(bytes).and_then(|()| publish(&file, &staged, &self.base.join(key)));
        // The next sweep removes it if this cannot.
        let _ = fs::remove_file(&staged);
        result
    }

    /// Also makes its parents within the base, which someone may have deleted. The base itself has
    /// to be there: if it is gone, so may be the disk that it was on.
    fn make_directory(&self, directory: &str) -> io::Result<()> {
        let create = || allow(ErrorKind::AlreadyExists, fs::create_dir(self.base.join(directory)));
        match (create(), directory.rsplit_once('/')) {
            (Err(error), Some((parent, _))) if error.kind() == ErrorKind::NotFound => {
                self.make_directory(parent)?;
                sync(&self.base)?;
                create()
            }
            (created, _) => created,
        }
    }
}

impl Backend for LocalBackend {
    fn profile(&self) -> Profile {
        // A disk needs several requests at once to reach its speed. A reader also keeps a core busy,
        // and many more of those than cores would only get in each other's way.
        let readers = (4 * threads::cores()).clamp(4, MAX_THREADS);
        Profile { writers: MAX_THREADS, readers, read_size: READ_SIZE, acts_late: false }
    }

    fn list(&self, directory: &str, _: Option<&str>) -> io::Result<Vec<String>> {
        match names_in(&self.base.join(directory)) {
            Err(error) if error.kind() == ErrorKind::NotFound && self.base.is_dir() => {
                Ok(Vec::new())
            }
            listed => listed,
        }
    }

    fn list_sibling(&self, name: &str) -> io::Result<Vec<String>> {
        names_in(&self.base.with_file_name(name))
    }

    fn within(&self, name: &str) -> Arc<dyn Backend> {
        Arc::new(Self { base: self.base.join(name) })
    }

    fn size(&self, key: &str) -> io::Result<u64> {
        let path = self.base.join(key);
        let metadata = match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.require_base()?;
                self.refresh_directory(parent_of(key));
                fs::metadata(&path).or_else(|error| self.require_base().and(Err(error)))?
            }
            found => found?,
        };
        Ok(metadata.len())
    }

    fn get(&self, key: &str, limit: u64) -> io::Result<Vec<u8>> {
        if self.size(key)? > limit {
            return Err(ErrorKind::FileTooLarge.into());
        }
        // The store may have gone since, and `size` tells that from a file that has.
        fs::read(self.base.join(key)).or_else(|_| {
            self.size(key)?;
            fs::read(self.base.join(key))
        })
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Box<dyn Read>> {
        let file = File::open(self.base.join(key))?;
        #[cfg(target_os = "linux")]
        if direct::enable_for_read(&file, &range) {
            return Ok(Box::new(direct::Reader::new(file, range)?));
        }
        Ok(Box::new(buffered::reader(file, range)?))
    }

    fn open_file(&self, key: &str) -> Option<io::Result<File>> {
        Some(File::open(self.base.join(key)))
    }

    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.stage(key, bytes, |file, staged, path| {
            file.sync_all()?;
            fs::hard_link(staged, path).map_err(|error| match error.kind() {
                // The staging file was just made here, so this is not about permissions.
                ErrorKind::Unsupported | ErrorKind::PermissionDenied => io::Error::new(
                    ErrorKind::Unsupported,
                    "this file system has no hard links, which atomic commits need (a mounted \
                     bucket can be named by its URL)",
                ),
                _ => error,
            })
        })?;
        self.sync_directory(parent_of(key))
    }

    fn replace(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let replace = || self.stage(key, bytes, |_, staged, path| fs::rename(staged, path));
        // Another party's sweep may take the staging file for litter.
        replace().or_else(|_| replace())
    }

    fn publish(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.make_directory(parent_of(key))?;
        self.stage(key, bytes, |file, staged, path| {
            // On NFS the bytes reach the server only now, and the new name at once.
            file.sync_all()?;
            fs::rename(staged, path)
        })
    }

    fn upload(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()> {
        self.make_directory(parent_of(key))?;
        let file = File::create(self.base.join(key))?;
        write_file(&file, size, produce)?;
        // Direct writes too may still lie in the disk's own cache.
        file.sync_all()
    }

    fn upload_atomically(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()> {
        let staged_key = staging_key(key);
        let staged = self.base.join(&staged_key);
        let uploaded = self.upload(&staged_key, size, produce);
        if let Err(error) = uploaded.and_then(|()| fs::rename(&staged, self.base.join(key))) {
            let _ = fs::remove_file(&staged);
            return Err(error);
        }
        self.sync_directory(parent_of(key))
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        allow(ErrorKind::NotFound, fs::remove_file(self.base.join(key)))
    }

    fn make_directories(&self, directories: &[&str]) -> io::Result<()> {
        fs::create_dir_all(&self.base)?;
        for directory in directories {
            allow(ErrorKind::AlreadyExists, fs::create_dir(self.base.join(directory)))?;
            self.sync_directory(directory)?;
        }
        sync(&self.base)?;
        // A killed process may have made any of these without syncing it. One that we may not
        // read, or that is on a file system with nothing to sync, is not of our making.
        for ancestor in self.base.ancestors().skip(1) {
            use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
            if let Err(error) = sync(ancestor)
                && !matches!(error.kind(), PermissionDenied | InvalidInput | ReadOnlyFilesystem)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn sync_directory(&self, directory: &str) -> io::Result<()> {
        sync(&self.base.join(directory))
    }

    fn remove_directory(&self, directory: &str) {
        // It fails if someone has put a file of their own there.
        let _ = fs::remove_dir(self.base.join(directory));
    }
}

#[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "only direct I/O needs it"))]
fn write_file(file: &File, size: u64, produce: Producer<'_>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if direct::enable_for_write(file, size) {
        return direct::write(file, size, produce);
    }
    buffered::write(file, produce)
}

fn staging_key(key: &str) -> String {
    format!("{key}#{}", nonce())
}

fn parent_of(key: &str) -> &str {
    key.rsplit_once('/').map_or("", |(directory, _)| directory)
}

fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    Ok(names)
}

fn sync(directory: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}

fn allow(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == kind => Ok(()),
        result => result,
    }
}
