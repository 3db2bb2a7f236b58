//! One model's folder in the cache, laid out as `huggingface_hub` has it. Nothing else is put there.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use super::checksum;
use crate::{Error, Result};

/// Files up to this size are hashed whenever they are taken from the cache, where another client may
/// have left a server's error text under a file's name.
const MAX_RECHECKED_SIZE: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Cache {
    model: PathBuf,
    locks: PathBuf,
}

pub enum Cached {
    Present,
    /// The hub has said that the commit has no such file.
    Absent,
    Damaged,
    Unknown,
}

impl Cache {
    pub fn new(root: &Path, name: &str) -> Self {
        let folder = format!("models--{}", name.replace('/', "--"));
        Self { model: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.model.join("snapshots").join(commit)
    }

    /// The commit that a branch or a tag was at when it was last asked for.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.model.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| checksum::is_hex(commit, 40))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        write(&self.model.join("refs").join(revision), commit)
    }

    pub fn look_up(&self, commit: &str, file: &str) -> Cached {
        let path = self.snapshot(commit).join(file);
        let Ok(metadata) = path.metadata() else {
            let is_absent = self.absence_marker(commit, file).exists();
            return if is_absent { Cached::Absent } else { Cached::Unknown };
        };
        let blob = fs::read_link(&path).unwrap_or_default();
        let etag = blob.file_name().unwrap_or_default().to_string_lossy();
        let is_damaged = metadata.len() <= MAX_RECHECKED_SIZE
            && matches!(checksum::matches(&path, &etag), Ok(Some(false)));
        if is_damaged { Cached::Damaged } else { Cached::Present }
    }

    /// It only saves a request next time, so a cache that cannot be written is no error.
    pub fn note_absent(&self, commit: &str, file: &str) {
        let _ = write(&self.absence_marker(commit, file), "");
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.model.join(".no_exist").join(commit).join(file)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.model.join("blobs").join(etag)
    }

    /// Keeps other processes, also Python's, from downloading this blob until the file is dropped.
    pub fn lock(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = || {
            create_parent(&self.blob(etag))?;
            create_parent(&path)?;
            let file = File::options().create(true).append(true).open(&path)?;
            file.lock()?;
            Ok(file)
        };
        lock().map_err(|error| Error::unwritable(&path, error))
    }

    /// Gives a blob its name in a commit's snapshot.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        let link = || {
            create_parent(&path)?;
            if path.symlink_metadata().is_ok() {
                fs::remove_file(&path)?;
            }
            #[cfg(unix)]
            {
                let up = "../".repeat(2 + file.matches('/').count());
                std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path)
            }
            #[cfg(not(unix))]
            fs::hard_link(self.blob(etag), &path)
        };
        link().map_err(|error| Error::unwritable(&path, error))
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = create_parent(path).and_then(|()| fs::write(path, text));
    written.map_err(|error| Error::unwritable(path, error))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
