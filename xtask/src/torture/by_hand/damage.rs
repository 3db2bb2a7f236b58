//! Damage to a store in a directory, and a record of it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fastrand::Rng;

use crate::servers::files;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Remove,
    /// Removes the directory that the file is in.
    RemoveDirectory,
    Empty,
    FlipBit,
}

/// The files that have been harmed, and not put back.
pub struct Damage {
    store: PathBuf,
    files: BTreeMap<String, Harmed>,
}

struct Harmed {
    /// The last that was done to it.
    harm: Harm,
    original: Vec<u8>,
}

impl Damage {
    pub fn new(store: impl AsRef<Path>) -> Self {
        Self { store: store.as_ref().into(), files: BTreeMap::new() }
    }

    pub fn harm_to(&self, key: &str) -> Option<Harm> {
        self.files.get(key).map(|harmed| harmed.harm)
    }

    pub fn is_in_log(&self) -> bool {
        self.files.keys().any(|key| key.starts_with("log/"))
    }

    /// The file has to be unharmed so far.
    pub fn inflict(&mut self, harm: Harm, key: &str, rng: &mut Rng) -> Result<()> {
        let path = self.store.join(key);
        self.record(harm, key)?;
        match harm {
            Harm::Remove => fs::remove_file(path)?,
            Harm::RemoveDirectory => {
                let (directory, _) = key.rsplit_once('/').context("the file has no directory")?;
                let path = self.store.join(directory);
                for name in files(&path) {
                    self.record(harm, &format!("{directory}/{name}"))?;
                }
                fs::remove_dir_all(path)?;
            }
            Harm::Empty => fs::write(path, [])?,
            Harm::FlipBit => {
                let mut bytes = fs::read(&path)?;
                let index = rng.usize(..bytes.len());
                bytes[index] ^= 1 << rng.u8(..8);
                fs::write(path, bytes)?;
            }
        }
        Ok(())
    }

    /// Puts every file back, as from a backup. That includes those of dropped checkpoints.
    pub fn undo(&mut self) -> Result<()> {
        while let Some((key, harmed)) = self.files.pop_first() {
            let path = self.store.join(key);
            fs::create_dir_all(path.parent().context("the file has no directory")?)?;
            fs::write(path, harmed.original)?;
        }
        Ok(())
    }

    /// A trainer writes a damaged shard again, if it still holds its tensors.
    pub fn forget_mended(&mut self) {
        let is_as_it_was = |key: &str, harmed: &Harmed| {
            fs::read(self.store.join(key)).is_ok_and(|bytes| bytes == harmed.original)
        };
        self.files.retain(|key, harmed| !is_as_it_was(key, harmed));
    }

    /// After a repair, no earlier record is needed.
    pub fn forget_log(&mut self) {
        self.files.retain(|key, _| !key.starts_with("log/"));
    }

    fn record(&mut self, harm: Harm, key: &str) -> Result<()> {
        let original = match self.files.remove(key) {
            Some(harmed) => harmed.original,
            None => fs::read(self.store.join(key))?,
        };
        self.files.insert(key.into(), Harmed { harm, original });
        Ok(())
    }
}
