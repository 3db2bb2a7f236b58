//! Copies the files of the checkpoints that a history retains.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    file::Needed,
    source::{Holder, Source},
};
use crate::{
    Damage, Error, ErrorKind, Result,
    base::threads,
    format::{
        CHECKPOINTS, Entry, HISTORY, Id, MANIFEST, Manifest, Record, sealed::Document, segment,
        shard,
    },
    pipeline::restore::Stored,
    protocol::{
        documents::{self, read_manifest},
        expiry::missing,
        log::{History, survey},
    },
    storage::{Storage, staged_name},
};

/// It remembers its work, so that it can go on with a newer history.
pub struct Copier<'a> {
    from: &'a Storage,
    to: &'a Storage,
    is_quick: bool,
    /// What came after this record was added by copies that have not finished.
    last_before: Option<Record>,
    /// Whether part of the history of metrics could not be copied.
    pub lacks_a_segment: bool,
    /// The keys of our files that `to` had at the start.
    present: HashSet<String>,
    /// The size of each file that has been written since.
    written: Mutex<BTreeMap<String, u64>>,
    /// The keys that have been checked in `to`.
    checked: Mutex<HashSet<String>>,
}

/// A checkpoint in the source, and the bytes of its manifest if the copy lacks those.
struct Opened {
    stored: Stored,
    missing_manifest: Option<Vec<u8>>,
}

/// The errors of the files that are damaged in the source, by key.
type Lost = BTreeMap<String, Error>;

impl<'a> Copier<'a> {
    /// Lists `to`, and deletes the parts of files that an interrupted copy has left there.
    pub fn new(
        from: &'a Storage,
        to: &'a Storage,
        last_before: Option<Record>,
        is_quick: bool,
    ) -> Result<Self> {
        let mut directories = Vec::from_iter(survey::directories(to)?.iter().map(Id::directory));
        directories.push(HISTORY.to_owned());
        let list = |directory: &String, _: &mut _| to.list(directory, None);
        let listings = threads::map(to.profile().readers, &directories, list)?;

        let mut present = HashSet::new();
        for (directory, names) in directories.iter().zip(listings) {
            for name in names {
                let key = format!("{directory}/{name}");
                if staged_name(&name).is_some_and(is_ours) {
                    to.delete(&key)?;
                } else if is_ours(&name) {
                    present.insert(key);
                }
            }
        }
        Ok(Self {
            from,
            to,
            is_quick,
            last_before,
            lacks_a_segment: false,
            present,
            written: Mutex::default(),
            checked: Mutex::default(),
        })
    }

    /// How many files have been written, and how many bytes.
    pub fn written(&self) -> (usize, u64) {
        let written = self.written.lock();
        (written.len(), written.values().sum())
    }

    /// Returns the damage that has kept files out of the copy, or fails if the head's tensors are
    /// among them. Unless the copy `is_marked`, it may be the source itself, and nothing is deleted.
    pub fn copy(&mut self, history: &History, is_marked: bool) -> Result<Vec<Damage>> {
        let mut lost = Lost::new();
        let open = |entry: &Arc<Entry>, _: &mut _| keep_damage(self.open(entry));
        let results = threads::map(self.from.profile().readers, &history.retained, open)?;
        let mut checkpoints = Vec::new();
        for (entry, result) in history.retained.iter().zip(results) {
            match result {
                Ok(opened) => checkpoints.push(opened),
                Err(error) => drop(lost.insert(entry.id.manifest_key(), error)),
            }
        }

        let needed = needed_by(&checkpoints);
        if is_marked {
            let manifests = history.retained.iter().map(|entry| entry.id.manifest_key());
            let files = needed.iter().map(|file| file.key.clone());
            self.delete_added(&manifests.chain(files).collect())?;
        }
        let mut absent = Vec::from_iter(&needed);
        absent.retain(|file| !self.has(&file.key));
        self.write(&absent, &mut lost)?;
        let damaged = self.find_damaged(Vec::from_iter(&needed), &lost)?;
        self.write(&damaged, &mut lost)?;
        if let Some(file) = self.find_damaged(damaged, &lost)?.first() {
            return Err(self
                .to
                .corrupt(&file.key, "is damaged each time it is written; check that store"));
        }

        self.lacks_a_segment = lost.keys().any(|key| key.starts_with(HISTORY));
        let damage = self.report(history, &checkpoints, &lost)?;
        // Each manifest comes last, since it makes its directory a checkpoint.
        threads::map(self.to.profile().writers, &checkpoints, |opened, _| {
            self.write_manifest(opened)
        })?;
        self.to.sync_directory(CHECKPOINTS)?;
        self.to.sync_directory("")?;
        Ok(damage)
    }

    /// Deletes what unfinished copies have added, except `needed`. Otherwise each try would leave more
    /// behind, and could fill the disk.
    pub fn delete_added(&mut self, needed: &HashSet<String>) -> Result<()> {
        let Some(last_before) = &self.last_before else { return Ok(()) };
        let mut keys =
            Vec::from_iter(self.present.iter().chain(self.written.get_mut().keys()).cloned());
        keys.retain(|key| {
            !needed.contains(key) && save_of(key).is_some_and(|id| last_before.precedes(id))
        });
        // Without its manifest, what is left can never pass for a checkpoint.
        keys.sort_by_key(|key| !key.ends_with(MANIFEST));
        for key in keys {
            self.to.delete(&key)?;
            if let Some((id, _)) = Id::split_key(&key) {
                self.to.backend.remove_directory(&id.directory());
            }
            self.present.remove(&key);
            self.written.get_mut().remove(&key);
            self.checked.get_mut().remove(&key);
        }
        Ok(())
    }

    fn has(&self, key: &str) -> bool {
        self.present.contains(key) || self.written.lock().contains_key(key)
    }

    /// Takes the manifest from the copy, if it is sound there.
    fn open(&self, entry: &Arc<Entry>) -> Result<Opened> {
        let key = entry.id.manifest_key();
        let copied = if self.has(&key) { self.copied_manifest(entry)? } else { None };
        let (manifest, missing_manifest) = match copied {
            Some(manifest) => (manifest, None),
            None => {
                let bytes = self.from.get(&key, Manifest::SIZE_LIMIT)?;
                let bytes = bytes.ok_or_else(|| missing(self.from, entry.id, &key, ""))?;
                let (hash, manifest) = documents::parse_manifest(self.from, entry.id, &bytes)?;
                if hash != entry.manifest {
                    return Err(self.from.corrupt(&key, "is not the manifest that was committed"));
                }
                (manifest, Some(bytes))
            }
        };
        let stored =
            Stored { storage: self.from.clone(), entry: entry.clone(), manifest: manifest.into() };
        Ok(Opened { stored, missing_manifest })
    }

    fn copied_manifest(&self, entry: &Entry) -> Result<Option<Manifest>> {
        let found = keep_damage(read_manifest(self.to, entry.id))?.unwrap_or_default();
        Ok(found.filter(|(hash, _)| *hash == entry.manifest).map(|(_, manifest)| manifest))
    }

    fn write_manifest(&self, opened: &Opened) -> Result<()> {
        let Some(bytes) = &opened.missing_manifest else { return Ok(()) };
        let key = opened.stored.entry.id.manifest_key();
        self.to.put_atomically(&key, bytes)?;
        if self.copied_manifest(&opened.stored.entry)?.is_none() {
            return Err(self.to.corrupt(&key, "is not as it was written; check that store"));
        }
        self.written.lock().insert(key, bytes.len() as u64);
        Ok(())
    }

    fn write(&self, files: &[&Needed], lost: &mut Lost) -> Result<()> {
        let holder = Holder::default();
        let indices = Vec::from_iter(0..files.len());
        let hold = |&index: &usize, _: &mut _| {
            let file = files[index];
            Ok((file, holder.hold(self.from, &file.key, file.size)))
        };
        let held = threads::map(self.from.profile().readers, &indices, hold)?;

        let meter = self.to.write_meter(files.iter().map(|file| file.size).sum());
        let copy = |(file, source): &(&Needed, Source), _: &mut _| {
            let copied = keep_damage(file.copy(source, self.to, &meter))?;
            if copied.is_ok() {
                self.written.lock().insert(file.key.clone(), file.size);
            }
            Ok(copied)
        };
        let results = threads::map(self.to.profile().writers, &held, copy)?;
        for (file, result) in files.iter().zip(results) {
            if let Err(error) = result {
                lost.insert(file.key.clone(), error);
            }
        }
        Ok(())
    }

    /// Those of `files` that are damaged in the copy.
    fn find_damaged<'f>(
        &self,
        mut files: Vec<&'f Needed>,
        lost: &Lost,
    ) -> Result<Vec<&'f Needed<'f>>> {
        files.retain(|file| {
            !lost.contains_key(&file.key) && !self.checked.lock().contains(&file.key)
        });
        let is_read = |file: &Needed| !self.is_quick || self.written.lock().contains_key(&file.key);
        let size = files.iter().filter(|file| is_read(file)).map(|file| file.size).sum();
        let meter = self.to.read_meter(size);
        threads::map(self.to.profile().readers, &files, |file, _| {
            let is_sound = if is_read(file) {
                file.is_sound_in(self.to, &meter)?
            } else {
                file.has_its_size_in(self.to)?
            };
            if is_sound {
                self.checked.lock().insert(file.key.clone());
            }
            Ok(())
        })?;
        files.retain(|file| !self.checked.lock().contains(&file.key));
        Ok(files)
    }

    /// A copy without a sound head would replace one that has it.
    fn report(
        &self,
        history: &History,
        checkpoints: &[Opened],
        lost: &Lost,
    ) -> Result<Vec<Damage>> {
        let mut damage = Vec::new();
        if lost.is_empty() {
            return Ok(damage);
        }
        let head = history.head().map(|head| head.id);
        for entry in &history.retained {
            let mut keys = vec![entry.id.manifest_key()];
            if let Some(opened) =
                checkpoints.iter().find(|opened| opened.stored.entry.id == entry.id)
            {
                let manifest = &opened.stored.manifest;
                keys.extend(manifest.files.keys().cloned());
                // A writer has reported a lost one already.
                let segments = manifest.history.iter().filter(|segment| !segment.lost);
                keys.extend(segments.map(|segment| segment::key(segment.id)));
            }
            for (key, error) in keys.iter().filter_map(|key| lost.get_key_value(key)) {
                if Some(entry.id) == head && key.starts_with(CHECKPOINTS) {
                    let advice = format_args!(
                        "that is the head, so {} has lost nothing and gained nothing; first `rekindle rollback` the \
                         source to a sound checkpoint",
                        self.to
                    );
                    return Err(error.clone().advise(advice));
                }
                damage.push(Damage::of(Some(entry.id), error.clone())?);
            }
        }
        Ok(damage)
    }
}

/// Each file once, with those of the head first.
fn needed_by(checkpoints: &[Opened]) -> Vec<Needed<'_>> {
    let mut seen = HashSet::new();
    let files = checkpoints.iter().rev().flat_map(|opened| files_of(&opened.stored));
    files.filter(|file| seen.insert(file.key.clone())).collect()
}

fn files_of(owner: &Stored) -> impl Iterator<Item = Needed<'_>> {
    let shards = owner.manifest.files.iter().map(move |(key, file)| Needed {
        key: key.clone(),
        size: file.size,
        owner,
        segment_hash: None,
    });
    let segments = owner.manifest.history.iter();
    shards.chain(segments.map(move |segment| Needed {
        key: segment::key(segment.id),
        size: segment.size,
        owner,
        segment_hash: Some(segment.xxh3),
    }))
}

/// The save that has written a shard, a manifest or a segment.
fn save_of(key: &str) -> Option<Id> {
    let of_segment = || segment::id_of(key.rsplit_once('/')?.1);
    Id::split_key(key).map(|(id, _)| id).or_else(of_segment)
}

fn is_ours(name: &str) -> bool {
    name == MANIFEST || shard::is_name(name) || segment::id_of(name).is_some()
}

/// The inner error is damage, which concerns one file. Any other ends the copy.
fn keep_damage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Corrupt => Err(error),
        result => Ok(result),
    }
}
