//! Reads every byte of a checkpoint's files, those that only older checkpoints use included.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

use safetensors::tensor::Metadata;
use serde::Serialize;

use crate::{
    CheckpointInfo, Error, ErrorKind, Pick, Result, Store,
    format::{Hash, Id},
    load::{Chunk, Stored},
    log::{Entry, Log},
    progress::Meter,
    storage::Storage,
    store::chase,
};

/// What [`Store::verify`] has found.
#[derive(Clone, Debug, Default, Serialize)]
#[must_use = "damage is reported here, and not as an error"]
#[non_exhaustive]
pub struct Verification {
    /// The checkpoints that were read.
    pub checkpoints: Vec<CheckpointInfo>,
    /// One entry for each damaged file of each checkpoint. Empty if all is sound.
    pub damage: Vec<Damage>,
}

/// A file that is damaged or missing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The id of the checkpoint that needs it, or `None` if it is part of the log.
    pub checkpoint_id: Option<String>,
    /// Which file it is, and what is wrong.
    pub message: String,
}

impl Damage {
    /// Passes on an error that says nothing about what is stored.
    pub(crate) fn of(checkpoint: Option<Id>, error: Error) -> Result<Self> {
        if !matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Incomplete) {
            return Err(error);
        }
        Ok(Self { checkpoint_id: checkpoint.map(|id| id.to_string()), message: error.to_string() })
    }
}

impl Store {
    /// Checks that the log is whole, and reads every byte of one checkpoint. An error means that
    /// this could not be done; damage is part of the result.
    pub fn verify(&self, pick: &Pick) -> Result<Verification> {
        chase(|| self.verify_some(Some(pick)))
    }

    /// [`verify`](Self::verify), for every retained checkpoint. A shared file is read once.
    pub fn verify_all(&self) -> Result<Verification> {
        chase(|| self.verify_some(None))
    }

    fn verify_some(&self, pick: Option<&Pick>) -> Result<Verification> {
        let mut found = Verification::default();
        let retained = match Log::read(&self.storage) {
            Ok(log) => log.history().retained.clone(),
            Err(error) => {
                return Ok(Verification { damage: vec![Damage::of(None, error)?], ..found });
            }
        };
        let required = pick.unwrap_or(&Pick::Head).among(&retained, &self.storage)?;
        let mut verifier = Verifier::new(&self.storage);
        for entry in retained.iter().filter(|entry| pick.is_none() || entry.id == required.id) {
            match verifier.check(entry) {
                Err(error) if error.kind() == ErrorKind::Expired && entry.id != required.id => {}
                damage => {
                    for error in damage? {
                        found.damage.push(Damage::of(Some(entry.id), error)?);
                    }
                    found.checkpoints.push(CheckpointInfo::new(entry));
                }
            }
        }
        Ok(found)
    }
}

/// The hash that each chunk of a file has now, by its range.
type Hashes = BTreeMap<(u64, u64), Hash>;

pub(crate) struct Verifier<'a> {
    storage: &'a Storage,
    read: HashMap<String, Hashes>,
}

impl<'a> Verifier<'a> {
    pub fn new(storage: &'a Storage) -> Self {
        Self { storage, read: HashMap::new() }
    }

    /// Returns an error for each damaged file.
    pub fn check(&mut self, entry: &Arc<Entry>) -> Result<Vec<Error>> {
        let stored = match Stored::open(self.storage, entry) {
            Err(error) if error.kind() == ErrorKind::Corrupt => return Ok(vec![error]),
            opened => opened?,
        };
        let mut named: HashMap<&str, Vec<Chunk>> = HashMap::new();
        for (component, name, _) in stored.manifest.tensors() {
            for chunk in stored.chunks((component, name)) {
                named.entry(chunk.file).or_default().push(chunk);
            }
        }
        let files = &stored.manifest.files;
        let unread = files.iter().filter(|(key, _)| !self.read.contains_key(*key));
        let bytes = unread.map(|(_, file)| file.size - file.header_size);
        let meter = self.storage.meter(false, bytes.fold(0, u64::saturating_add));
        let mut damage = Vec::new();
        for key in files.keys() {
            match self.check_file(&stored, key, &named.remove(&**key).unwrap_or_default(), &meter) {
                Err(error) if error.kind() == ErrorKind::Corrupt => damage.push(error),
                checked => checked?,
            }
        }
        Ok(damage)
    }

    fn check_file(
        &mut self,
        stored: &Stored,
        key: &str,
        named: &[Chunk],
        meter: &Meter,
    ) -> Result<()> {
        if !self.read.contains_key(key) {
            self.read.insert(key.to_owned(), hash_file(stored, key, meter)?);
        }
        let hashes = &self.read[key];
        let differs = |c: &&Chunk| hashes.get(&(c.range.start, c.range.end)) != Some(&c.hash);
        if let Some(chunk) = named.iter().find(differs) {
            return Err(stored.damaged(chunk));
        }
        if Hash::of_hashes(hashes.values()) != stored.manifest.files[key].data {
            let problem = "is damaged, in a tensor that only other checkpoints use";
            return Err(self.storage.corrupt(key, problem));
        }
        Ok(())
    }
}

fn hash_file(stored: &Stored, key: &str, meter: &Meter) -> Result<Hashes> {
    let mut header = Vec::new();
    stored.check_file(key, &mut header)?;
    let (start, size) = (header.len() as u64, stored.manifest.files[key].size);
    let listed = serde_json::from_slice::<Metadata>(&header[8..]).ok();
    let listed = listed.filter(|listed| listed.data_len() as u64 == size - start);
    let listed = listed.ok_or_else(|| stored.storage.corrupt(key, "is not a safetensors file"))?;

    let chunk_size = stored.manifest.chunk_size;
    let mut found = BTreeMap::new();
    for (first, end) in listed.tensors().values().map(|tensor| tensor.data_offsets) {
        let range = |at: usize| (start + at as u64, start + end.min(at + chunk_size) as u64);
        found.extend((first..end).step_by(chunk_size).map(|at| (range(at), OnceLock::new())));
    }
    let unnamed = |range| Chunk { file: key, range, hash: Hash::default(), owner: ("", "") };
    let chunks = found.iter().map(|(&(start, end), slot)| (unnamed(start..end), slot));
    stored.read(chunks.collect(), meter, |chunk, slot, reader, scratch| {
        scratch.resize(chunk.size(), 0);
        reader.read_exact(scratch).map_err(|error| stored.unreadable(key, &error))?;
        slot.get_or_init(|| Hash::of(scratch));
        Ok(())
    })?;
    Ok(found.into_iter().filter_map(|(range, slot)| Some((range, slot.into_inner()?))).collect())
}
