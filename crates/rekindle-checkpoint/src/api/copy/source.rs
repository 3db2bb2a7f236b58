//! A file's bytes, from the first to the last. A trainer may delete it at any moment, so where that is
//! cheap, a copy takes hold of its files before it writes any.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering},
};

use crate::storage::Storage;

/// Half the usual limit on a process's open files.
const MOST_OPEN_FILES: usize = 512;
const MOST_BYTES_IN_MEMORY: u64 = 256 << 20;

pub enum Source<'a> {
    Open(File),
    Fetched(Vec<u8>),
    /// Read in ranges, when its turn comes.
    Stored {
        storage: &'a Storage,
        key: &'a str,
        size: u64,
    },
}

/// How much has been taken hold of.
#[derive(Default)]
pub struct Holder {
    files: AtomicUsize,
    bytes: AtomicU64,
}

impl Holder {
    /// A file that cannot be held is left to be read later, which then says why.
    pub fn hold<'a>(&self, storage: &'a Storage, key: &'a str, size: u64) -> Source<'a> {
        let held = match storage.backend.open_file(key) {
            Some(opened) => {
                let has_room = self.files.fetch_add(1, Ordering::Relaxed) < MOST_OPEN_FILES;
                opened.ok().filter(|_| has_room).map(Source::Open)
            }
            None if self.reserve(size) => Source::fetch(storage, key, size).ok(),
            None => None,
        };
        held.unwrap_or(Source::Stored { storage, key, size })
    }

    fn reserve(&self, size: u64) -> bool {
        let add = |held: u64| held.checked_add(size).filter(|sum| *sum <= MOST_BYTES_IN_MEMORY);
        self.bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }
}

impl Source<'_> {
    /// Each call starts at the first byte.
    pub fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Open(file) => {
                let mut reader = BufReader::new(file);
                reader.rewind()?;
                Box::new(reader)
            }
            Self::Fetched(bytes) => Box::new(bytes.as_slice()),
            &Self::Stored { storage, key, size } => {
                Box::new(Ranges { storage, key, size, next: 0, current: Box::new(io::empty()) })
            }
        })
    }

    fn fetch(storage: &Storage, key: &str, size: u64) -> io::Result<Self> {
        let mut bytes = Vec::with_capacity(size as usize);
        Source::Stored { storage, key, size }.reader()?.read_to_end(&mut bytes)?;
        Ok(Self::Fetched(bytes))
    }
}

/// Reads a stored file in requests of the size that suits its store.
struct Ranges<'a> {
    storage: &'a Storage,
    key: &'a str,
    size: u64,
    /// The offset of the first byte that has not been read.
    next: u64,
    current: Box<dyn Read>,
}

impl Read for Ranges<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut count = self.current.read(out)?;
        if count == 0 && self.next < self.size {
            let end = self.size.min(self.next + self.storage.profile().read_size);
            self.current = self.storage.backend.read(self.key, self.next..end)?;
            count = self.current.read(out)?;
        }
        self.next += count as u64;
        Ok(count)
    }
}
