//! The content of one data file: hashed a piece at a time, and watched for changes.

use std::{
    fmt,
    fs::{self, File},
    path::{Path, PathBuf},
    time::Instant,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::stamp::Stamp;
use crate::{Error, Result, files::read_exact_at};

/// How much is hashed at a time. The lock is held for that long.
const PIECE_SIZE: u64 = 4 << 20;
/// A file this small is hashed as it is opened.
const TINY_SIZE: u64 = 32 << 10;

/// What a checkpoint holds of a file.
#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    stamp: Stamp,
    /// `None` if the save came before the file had been read to its end.
    xxh3: Option<String>,
}

/// How a file differs from its [`Record`], in words for each side.
pub struct Mismatch {
    pub stored: String,
    pub live: String,
}

pub struct Content {
    path: PathBuf,
    opened: Stamp,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The hasher, and how many bytes it has had.
    partial: Option<(Box<XxHash3_128>, u64)>,
    /// Of the whole file, as it was when it was opened.
    hash: Option<String>,
    /// The hash in the checkpoint that the run has resumed from.
    expected: Option<String>,
    /// Later stamps under which the file has been found to have the same hash.
    harmless_stamps: Vec<Stamp>,
}

impl Content {
    pub fn open(path: &Path, file: &File) -> Result<Self> {
        let opened = Stamp::of(&file.metadata().map_err(Error::io(path))?);
        opened.wait_until_settled();
        let content = Self { path: path.to_owned(), opened, progress: Mutex::default() };
        if opened.size <= TINY_SIZE {
            content.hash_while(|| true)?;
        }
        Ok(content)
    }

    pub fn size(&self) -> u64 {
        self.opened.size
    }

    /// Goes on hashing until the end of the file, or until `may_go_on` says no. Fails if the file
    /// turns out not to be the expected one.
    pub fn hash_while(&self, may_go_on: impl Fn() -> bool) -> Result<()> {
        if self.progress.lock().hash.is_none() && may_go_on() {
            let file = File::open(&self.path).map_err(Error::io(&self.path))?;
            let mut buffer = Vec::new();
            while self.hash_piece(&file, &mut buffer)? && may_go_on() {}
        }
        let progress = self.progress.lock();
        match (&progress.hash, &progress.expected) {
            (Some(hash), Some(expected)) if hash != expected => Err(self.bad_file(
                "is not the file that the checkpoint was trained on; put that back and resume, or \
                 accept this one with `allow_change`",
            )),
            _ => Ok(()),
        }
    }

    /// Compares the file with what a checkpoint holds, as far as that can be done by `deadline`.
    pub fn compare(&self, stored: &Record, deadline: Instant) -> Option<Mismatch> {
        if stored.stamp == self.opened {
            // Nothing has written to the file since, so it need not be read again.
            let mut progress = self.progress.lock();
            progress.hash = progress.hash.take().or(stored.xxh3.clone());
            return None;
        }
        let Some(stored_hash) = &stored.xxh3 else {
            return (!self.opened.is_copy_of(&stored.stamp)).then(|| Mismatch {
                stored: "only the file's times, since it was saved before the file was hashed"
                    .into(),
                live: "a file with other times".into(),
            });
        };
        // An error is met again, and reported, at the first batch.
        let _ = self.hash_while(|| Instant::now() < deadline);
        let hash = self.progress.lock().hash.clone().filter(|hash| hash != stored_hash)?;
        Some(Mismatch {
            stored: format!("a file with the hash {stored_hash}"),
            live: format!("one with the hash {hash}"),
        })
    }

    pub fn expect(&self, stored: Option<Record>) {
        self.progress.lock().expected = stored.and_then(|stored| stored.xxh3);
    }

    /// What to save. It first finishes the hash, if there is one to compare it with.
    pub fn record(&self) -> Result<Record> {
        let has_expectation = self.progress.lock().expected.is_some();
        self.hash_while(|| has_expectation)?;
        let progress = self.progress.lock();
        let stamp = progress.harmless_stamps.last().copied().unwrap_or(self.opened);
        Ok(Record { stamp, xxh3: progress.hash.clone() })
    }

    /// Fails if `file` no longer holds what it did when it was opened.
    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        let stamp = self.stamp_of(file)?;
        if stamp == self.opened {
            return Ok(());
        }
        self.check_new_stamp(file, stamp, &mut self.progress.lock())
    }

    /// Likewise, for whatever is at the file's path now.
    pub fn check_path(&self) -> Result<()> {
        match fs::metadata(&self.path) {
            Ok(metadata) if Stamp::of(&metadata) != self.opened => {
                self.check_unchanged(&File::open(&self.path).map_err(Error::io(&self.path))?)
            }
            // If the file is gone, a read that needs it says so.
            _ => Ok(()),
        }
    }

    /// Returns whether any of the file is left.
    fn hash_piece(&self, file: &File, buffer: &mut Vec<u8>) -> Result<bool> {
        let mut progress = self.progress.lock();
        if progress.hash.is_some() {
            return Ok(false);
        }
        let offset = progress.partial.as_ref().map_or(0, |(_, offset)| *offset);
        let read = self.read_piece(file, offset, buffer);
        // After the read, so that the stamp vouches for these bytes.
        let stamp = self.stamp_of(file)?;
        if stamp != self.opened {
            self.check_new_stamp(file, stamp, &mut progress)?;
            return Ok(false);
        }
        read?;

        let (hasher, hashed) = progress.partial.get_or_insert_default();
        hasher.write(buffer);
        *hashed += buffer.len() as u64;
        if *hashed < self.size() {
            return Ok(true);
        }
        progress.hash = Some(digits(hasher));
        progress.partial = None;
        Ok(false)
    }

    /// A file that was only touched, as people do to keep it on a scratch disk, is still good.
    fn check_new_stamp(&self, file: &File, stamp: Stamp, progress: &mut Progress) -> Result<()> {
        const REMEDY: &str = "put it back, and resume";
        if progress.harmless_stamps.contains(&stamp) {
            return Ok(());
        }
        let size = self.size();
        if stamp.size != size {
            let change = if stamp.size < size { "has been cut" } else { "has grown" };
            return Err(self.bad_file(format_args!(
                "{change} since it was opened, from {size} bytes to {}; {REMEDY}",
                stamp.size
            )));
        }
        let Some(known) = progress.hash.clone().or(progress.expected.clone()) else {
            return Err(self.bad_file(
                "was written to or touched before it had been hashed, so it may have changed; if it \
                 has not, resume with `allow_change`",
            ));
        };
        stamp.wait_until_settled();
        if self.hash_whole(file)? != known {
            return Err(
                self.bad_file(format_args!("has been rewritten since it was opened; {REMEDY}"))
            );
        }
        progress.hash = Some(known);
        progress.harmless_stamps.push(stamp);
        Ok(())
    }

    fn hash_whole(&self, file: &File) -> Result<String> {
        let mut hasher = XxHash3_128::new();
        let mut buffer = Vec::new();
        for offset in (0..self.size()).step_by(PIECE_SIZE as usize) {
            self.read_piece(file, offset, &mut buffer)?;
            hasher.write(&buffer);
        }
        Ok(digits(&hasher))
    }

    fn read_piece(&self, file: &File, offset: u64, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize(PIECE_SIZE.min(self.size() - offset) as usize, 0);
        read_exact_at(file, buffer, offset).map_err(Error::io(&self.path))
    }

    fn stamp_of(&self, file: &File) -> Result<Stamp> {
        Ok(Stamp::of(&file.metadata().map_err(Error::io(&self.path))?))
    }

    fn bad_file(&self, problem: impl fmt::Display) -> Error {
        Error::bad_file(&self.path, problem)
    }
}

fn digits(hasher: &XxHash3_128) -> String {
    format!("{:032x}", hasher.finish_128())
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Content").field(&self.path).finish()
    }
}
