//! Reads every byte of a checkpoint's files, those that only older checkpoints use included.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    slice,
    sync::{Arc, OnceLock},
};

use serde::Serialize;

use crate::{
    CheckpointInfo, Error, ErrorKind, Pick, Result, Store,
    base::progress::Meter,
    format::{Entry, Hash, Id, shard},
    pipeline::restore::{Chunk, Stored},
    protocol::{
        expiry::retry_if_expired,
        log::{History, Lineage, Log, survey},
        segments,
        unlisted::{Owner, Unlisted},
    },
    storage::Storage,
};

/// What [`Store::verify`] has found.
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Pick, Store, Value};
///
/// let directory = tempfile::tempdir()?;
/// let store = Store::open(&directory)?;
/// let mut state = Value(1);
/// let saved = Checkpointer::new(&store, "demo").resume(&mut state)?.save(&state)?;
/// assert!(store.verify(&Pick::Head)?.damage.is_empty());
///
/// let manifest = directory.path().join("checkpoints").join(&saved.id).join("manifest.json");
/// std::fs::write(manifest, "overwritten")?;
/// let verification = store.verify(&Pick::Head)?;
/// assert_eq!(verification.damage[0].checkpoint_id, Some(saved.id));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
        if !error.is_damage() {
            return Err(error);
        }
        Ok(Self { checkpoint_id: checkpoint.map(|id| id.to_string()), message: error.to_string() })
    }
}

impl Store {
    /// Checks that the log is whole, and reads every byte of one checkpoint and its history of
    /// metrics. An error means that this could not be done; damage is part of the result.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is no such checkpoint. Otherwise as
    /// [`head`](Self::head), except that [`Corrupt`](ErrorKind::Corrupt) and
    /// [`Incomplete`](ErrorKind::Incomplete) become [`Damage`].
    pub fn verify(&self, pick: &Pick) -> Result<Verification> {
        retry_if_expired(|| self.verify_some(Some(pick)))
    }

    /// [`verify`](Self::verify), for every retained checkpoint and every log record. A shared file
    /// is read once.
    ///
    /// # Errors
    ///
    /// As [`verify`](Self::verify) for the head.
    pub fn verify_all(&self) -> Result<Verification> {
        retry_if_expired(|| self.verify_some(None))
    }

    /// With no `pick`, it verifies every checkpoint and every log record.
    fn verify_some(&self, pick: Option<&Pick>) -> Result<Verification> {
        let mut found = Verification::default();
        let log = match Log::read_and_warn(&self.storage) {
            Ok(log) => log,
            Err(error) => {
                found.damage.push(Damage::of(None, error)?);
                return Ok(found);
            }
        };
        let history = log.history();
        // The one checkpoint that has to be read to the end: the picked one, or else the head.
        let required = pick.unwrap_or(&Pick::Head).among(&history.retained, &self.storage)?;
        let entries = match pick {
            Some(_) => slice::from_ref(&required),
            None => history.retained.as_slice(),
        };
        let checked = self.verify_entries(entries, required.id, &mut found.damage)?;

        let head = history.head().unwrap_or(&required);
        let lineage = Lineage::trace(&self.storage, head, &checked)?;
        found.checkpoints = CheckpointInfo::of_all(&self.storage, &checked, &lineage)?;
        if pick.is_none() {
            for error in survey::check_records(&self.storage, &history.last)? {
                found.damage.push(Damage::of(None, error)?);
            }
            found.damage.extend(self.checkpoints_of_other_runs(history)?);
        }
        Ok(found)
    }

    /// Finds checkpoints that were saved under another log, as a copy over an older backup leaves them.
    fn checkpoints_of_other_runs(&self, history: &History) -> Result<Vec<Damage>> {
        let retained: HashSet<Id> = history.retained.iter().map(|entry| entry.id).collect();
        let mut found = Vec::new();
        for id in survey::directories(&self.storage)? {
            if retained.contains(&id) {
                continue;
            }
            let owner =
                Unlisted::read(&self.storage, id, &history.last)?.map(|unlisted| unlisted.owner);
            if owner == Some(Owner::AnotherLog) {
                let problem = "is from another run than this store's log, as when one store is copied \
                               over another; move it away, or list it with `rekindle rollback --repair`";
                found.push(Damage::of(None, self.storage.corrupt(&id.directory(), problem))?);
            }
        }
        Ok(found)
    }

    /// Reads each checkpoint, and adds to `damage`. Returns those that were read.
    fn verify_entries(
        &self,
        entries: &[Arc<Entry>],
        required: Id,
        damage: &mut Vec<Damage>,
    ) -> Result<Vec<Arc<Entry>>> {
        let mut verifier = Verifier::new(&self.storage);
        let mut checked = Vec::new();
        for entry in entries {
            let errors = match verifier.check_with_history(entry) {
                Ok(errors) => errors,
                // A live writer has dropped it meanwhile.
                Err(error) if error.kind() == ErrorKind::Expired && entry.id != required => {
                    continue;
                }
                Err(error) => return Err(error),
            };
            for error in errors {
                damage.push(Damage::of(Some(entry.id), error)?);
            }
            checked.push(entry.clone());
        }
        Ok(checked)
    }
}

/// The hash that each chunk of a file has now, by its range.
type Hashes = BTreeMap<(u64, u64), Hash>;

/// Checks checkpoints, and reads a file that they share only once.
pub(crate) struct Verifier<'a> {
    storage: &'a Storage,
    /// The files that have been read, by key.
    hashed: HashMap<String, Hashes>,
    sound_segments: HashSet<(Id, Hash)>,
}

impl<'a> Verifier<'a> {
    pub fn new(storage: &'a Storage) -> Self {
        Self { storage, hashed: HashMap::new(), sound_segments: HashSet::new() }
    }

    /// Returns an error for each damaged file among those that a restore needs.
    pub fn check(&mut self, entry: &Arc<Entry>) -> Result<Vec<Error>> {
        match Stored::open(self.storage, entry) {
            Ok(stored) => self.check_shards(&stored),
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(vec![error]),
            Err(error) => Err(error),
        }
    }

    /// [`check`](Self::check), and the history of metrics too.
    fn check_with_history(&mut self, entry: &Arc<Entry>) -> Result<Vec<Error>> {
        let stored = match Stored::open(self.storage, entry) {
            Ok(stored) => stored,
            Err(error) if error.kind() == ErrorKind::Corrupt => return Ok(vec![error]),
            Err(error) => return Err(error),
        };
        let mut damage = self.check_shards(&stored)?;
        for segment in &stored.manifest.history {
            let identity = (segment.id, segment.xxh3);
            // A writer has reported a lost one already, and the checkpoint was saved without it.
            if segment.lost || self.sound_segments.contains(&identity) {
                continue;
            }
            let gaps = segments::read(self.storage, entry.id, slice::from_ref(segment))?.gaps;
            if gaps.is_empty() {
                self.sound_segments.insert(identity);
            }
            damage.extend(gaps.into_iter().map(|(_, error)| error));
        }
        Ok(damage)
    }

    fn check_shards(&mut self, stored: &Stored) -> Result<Vec<Error>> {
        let mut chunks_by_file: HashMap<&str, Vec<Chunk>> = HashMap::new();
        for (component, name, _) in stored.manifest.tensors() {
            for chunk in stored.chunks((component, name)) {
                chunks_by_file.entry(chunk.file).or_default().push(chunk);
            }
        }
        let meter = self.storage.read_meter(self.bytes_to_read(stored));
        let mut damage = Vec::new();
        for key in stored.manifest.files.keys() {
            let chunks = chunks_by_file.remove(key.as_str()).unwrap_or_default();
            match self.check_file(stored, key, &chunks, &meter) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Corrupt => damage.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(damage)
    }

    /// The tensor bytes in those of a checkpoint's files that have not been read yet.
    fn bytes_to_read(&self, stored: &Stored) -> u64 {
        let mut total = 0u64;
        for (key, file) in &stored.manifest.files {
            if !self.hashed.contains_key(key) {
                total = total.saturating_add(file.size - file.header_size);
            }
        }
        total
    }

    /// `chunks` are those in the file that this checkpoint uses.
    fn check_file(
        &mut self,
        stored: &Stored,
        key: &str,
        chunks: &[Chunk],
        meter: &Meter,
    ) -> Result<()> {
        if !self.hashed.contains_key(key) {
            let hashes = hash_file(stored, key, meter)?;
            self.hashed.insert(key.to_owned(), hashes);
        }
        let hashes = &self.hashed[key];
        // These come first, since their error can name the tensor.
        for chunk in chunks {
            let found = hashes.get(&(chunk.range.start, chunk.range.end));
            if found != Some(&chunk.hash) {
                return Err(stored.damaged(chunk));
            }
        }
        if Hash::of_hashes(hashes.values()) != stored.manifest.files[key].data {
            let problem = "is damaged, in a tensor that only other checkpoints use";
            return Err(self.storage.corrupt(key, problem));
        }
        Ok(())
    }
}

/// Reads a whole file, and hashes each of its chunks.
fn hash_file(stored: &Stored, key: &str, meter: &Meter) -> Result<Hashes> {
    // Several threads read, so each chunk has a slot of its own for its hash.
    let mut slots = BTreeMap::new();
    for range in chunk_ranges(stored, key)? {
        slots.insert(range, OnceLock::new());
    }
    let mut chunks = Vec::new();
    for (&(start, end), slot) in &slots {
        // `Stored::read` needs only the file and the range.
        let chunk = Chunk { file: key, range: start..end, hash: Hash::default(), owner: ("", "") };
        chunks.push((chunk, slot));
    }
    stored.read(chunks, meter, |chunk, slot, reader, scratch| {
        scratch.resize(chunk.size(), 0);
        reader.read_exact(scratch).map_err(|error| stored.unreadable(key, error))?;
        slot.get_or_init(|| Hash::of(scratch));
        Ok(())
    })?;

    let mut hashes = Hashes::new();
    for (range, slot) in slots {
        if let Some(hash) = slot.into_inner() {
            hashes.insert(range, hash);
        }
    }
    Ok(hashes)
}

/// Where each chunk of a file starts and ends. This goes by the file's header, since the manifest
/// lists only the tensors that its own checkpoint uses.
fn chunk_ranges(stored: &Stored, key: &str) -> Result<Vec<(u64, u64)>> {
    let mut header = Vec::new();
    stored.check_file(key, &mut header)?;
    let manifest = &stored.manifest;
    let ranges = shard::chunk_ranges(&header, manifest.files[key].size, manifest.chunk_size);
    ranges.ok_or_else(|| stored.storage.corrupt(key, "is not a safetensors file"))
}
