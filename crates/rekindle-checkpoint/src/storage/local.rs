//! A local directory, used directly: `object_store` would copy every byte once more, and cannot
//! remove the staging files that a killed process leaves.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, ErrorKind, IntoInnerError, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use super::{Backend, Producer, Profile};
use crate::{format::nonce, threads};

/// Gathers small tensors into one system call. Larger ones bypass it.
const BUFFER_SIZE: usize = 64 << 10;

const WRITEBACK_SIZE: u64 = 8 << 20;

pub struct LocalBackend {
    pub base: PathBuf,
}

impl LocalBackend {
    /// Writes `bytes` beside `key`, has `publish` give them that name, and clears up.
    fn stage(
        &self,
        key: &str,
        bytes: &[u8],
        publish: impl FnOnce(&File, &Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let staged = self.base.join(format!("{key}#{}", nonce()));
        let mut file = File::create_new(&staged)?;
        let result =
            file.write_all(bytes).and_then(|()| publish(&file, &staged, &self.base.join(key)));
        // The next sweep removes it if this cannot.
        let _ = fs::remove_file(&staged);
        result
    }
}

impl Backend for LocalBackend {
    fn profile(&self) -> Profile {
        // A writer spends part of its time waiting for the disk.
        Profile {
            writers: (2 * threads::cores()).min(8),
            readers: threads::cores(),
            acts_late: false,
        }
    }

    fn list(&self, directory: &str, _: Option<&str>) -> io::Result<Vec<String>> {
        match fs::read_dir(self.base.join(directory)) {
            Ok(entries) => {
                entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
            }
            Err(error) if error.kind() == ErrorKind::NotFound && self.base.is_dir() => {
                Ok(Vec::new())
            }
            Err(error) => Err(error),
        }
    }

    fn size(&self, key: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.base.join(key))?.len())
    }

    fn get(&self, key: &str, limit: u64) -> io::Result<Vec<u8>> {
        if self.size(key)? > limit {
            return Err(ErrorKind::FileTooLarge.into());
        }
        fs::read(self.base.join(key))
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Box<dyn Read>> {
        let mut file = File::open(self.base.join(key))?;
        file.seek(SeekFrom::Start(range.start))?;
        Ok(Box::new(BufReader::with_capacity(BUFFER_SIZE, file.take(range.end - range.start))))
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
        self.sync_directory(key.rsplit_once('/').map_or("", |(directory, _)| directory))
    }

    fn replace(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let replace = || self.stage(key, bytes, |_, staged, path| fs::rename(staged, path));
        // Another party's sweep may take the staging file for litter.
        replace().or_else(|_| replace())
    }

    fn upload(&self, key: &str, _: u64, produce: Producer<'_>) -> io::Result<()> {
        let path = self.base.join(key);
        path.parent()
            .map_or(Ok(()), |parent| allow(ErrorKind::AlreadyExists, fs::create_dir(parent)))?;
        let file = WriteBehind { file: File::create_new(path)?, pending: 0..0 };
        let mut writer = BufWriter::with_capacity(BUFFER_SIZE, file);
        produce(&mut writer)?;
        writer.into_inner().map_err(IntoInnerError::into_error)?.file.sync_all()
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
            let foreign = [
                ErrorKind::PermissionDenied,
                ErrorKind::InvalidInput,
                ErrorKind::ReadOnlyFilesystem,
            ];
            foreign.into_iter().fold(sync(ancestor), |result, kind| allow(kind, result))?;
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

/// A file whose bytes start for the disk as they are written, so that little is left for the sync.
struct WriteBehind {
    file: File,
    pending: Range<u64>,
}

impl Write for WriteBehind {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.pending.end += written as u64;
        let Range { start, end } = self.pending;
        if end - start >= WRITEBACK_SIZE {
            // On dirty pages this starts the writing, and does not wait. The sync reports errors.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fadvise(
                &self.file,
                start,
                std::num::NonZero::new(end - start),
                rustix::fs::Advice::DontNeed,
            );
            self.pending.start = end;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn sync(directory: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}

fn allow(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}
