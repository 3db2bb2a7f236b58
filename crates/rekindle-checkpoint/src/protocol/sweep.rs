//! Deletes what no retained checkpoint reaches, and no later record can name.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use rekindle_runtime::warn;

use crate::{
    ErrorKind, Result,
    base::threads,
    format::{
        COPY_MARKER, Entry, HISTORY, Id, LOG, MANIFEST, Manifest, POINTER, Record, segment, shard,
    },
    protocol::{
        expiry::committed_manifest,
        log::{History, Log, survey},
        mailbox,
        unlisted::{Owner, Unlisted, is_ahead_of},
    },
    storage::{Storage, staged_name},
};

pub struct Sweeper {
    storage: Storage,
    /// Whether the whole store has been listed. After that, the log tells what becomes litter.
    is_surveyed: bool,
    /// Directories of checkpoints that are not retained, with their files once listed.
    litter: BTreeMap<Id, Option<Vec<String>>>,
    /// The retained checkpoints that have written a segment of the metric history.
    segments: BTreeSet<Id>,
    /// The other saves that have, or may have. Theirs stay while a retained checkpoint names them.
    loose_segments: BTreeSet<Id>,
    /// For each retained checkpoint, the files of other saves that it names.
    borrowed: HashMap<Id, Vec<String>>,
    /// The retained checkpoints whose manifests could not be read, and that the user has been told of.
    unreadable: HashSet<Id>,
    /// Whole checkpoints that are not retained, and stay all the same.
    spared: BTreeMap<Id, Spared>,
    is_forced: bool,
    keeps_segments: bool,
}

struct Spared {
    owner: Owner,
    /// The files of other saves that it names.
    borrowed: Vec<String>,
}

impl Sweeper {
    pub fn new(storage: &Storage) -> Self {
        Self {
            storage: storage.clone(),
            is_surveyed: false,
            litter: BTreeMap::new(),
            segments: BTreeSet::new(),
            loose_segments: BTreeSet::new(),
            borrowed: HashMap::new(),
            unreadable: HashSet::new(),
            spared: BTreeMap::new(),
            is_forced: false,
            keeps_segments: false,
        }
    }

    /// Has it spare no unlisted checkpoint, unless that is known to be another store's.
    pub fn force(&mut self) {
        self.is_forced = true;
    }

    /// Has it delete no part of the history of metrics.
    pub fn keep_segments(&mut self) {
        self.keeps_segments = true;
    }

    /// The whole checkpoints that the log does not list, and that stay all the same.
    pub fn spared_ids(&self) -> Vec<Id> {
        self.spared.keys().copied().collect()
    }

    /// Spares reading a manifest that the caller has at hand.
    pub fn remember(&mut self, manifest: &Manifest) {
        self.borrowed.insert(manifest.id, borrowed_by(manifest));
        self.litter.remove(&manifest.id);
        self.loose_segments.remove(&manifest.id);
        if manifest.history.last().is_some_and(|segment| segment.id == manifest.id) {
            self.segments.insert(manifest.id);
        }
    }

    /// Deletes an attempt of the caller's own that no record names or ever will.
    pub fn delete_attempt(&mut self, id: Id) {
        let deleted = self.files_in(id).and_then(|files| self.delete(id, &files, true));
        if deleted.and_then(|()| self.storage.delete(&segment::key(id))).is_err() {
            self.delete_attempt_later(id);
        }
    }

    /// Leaves that to a later sweep.
    pub fn delete_attempt_later(&mut self, id: Id) {
        self.litter.insert(id, None);
        self.loose_segments.insert(id);
    }

    /// Does nothing unless the log ends with the caller's own record.
    pub fn sweep(&mut self, log: &mut Log) -> Result<()> {
        for id in log.take_dropped() {
            self.litter.insert(id, None);
            self.borrowed.remove(&id);
            if self.segments.remove(&id) {
                self.loose_segments.insert(id);
            }
        }
        let Some(history) = log.durable_history() else { return Ok(()) };
        if !self.is_surveyed {
            self.survey(log, history)?;
            self.is_surveyed = true;
        }

        self.release_redone(history);

        // A later attempt may be a save in progress, or a newer writer's.
        let is_due = |id: &Id| !history.last.precedes(*id);
        let mut due = Vec::from_iter(self.litter.keys().copied().filter(is_due));
        let mut due_segments = Vec::from_iter(self.loose_segments.iter().copied().filter(is_due));
        if due.is_empty() && due_segments.is_empty() {
            return Ok(());
        }

        // A manifest that cannot be read may name the files of any earlier save, and of no later one.
        let newest_unreadable = self.learn_borrowed(&history.retained)?;
        due.retain(|id| Some(*id) > newest_unreadable);
        due_segments.retain(|id| Some(*id) > newest_unreadable);
        let needed = needed_files(&self.borrowed, &self.spared);
        let workers = self.storage.profile().writers;
        let left = threads::map(workers, &due, |&id, _| self.delete_unneeded(id, &needed))?;
        for (id, files) in due.into_iter().zip(left) {
            if files.is_empty() {
                self.litter.remove(&id);
            } else {
                self.litter.insert(id, Some(files));
            }
        }

        due_segments.retain(|id| !self.keeps_segments && !needed.contains(&segment::key(*id)));
        threads::map(workers, &due_segments, |id, _| self.storage.delete(&segment::key(*id)))?;
        for id in &due_segments {
            self.loose_segments.remove(id);
        }
        Ok(())
    }

    /// Deletes the files that only the checkpoint `id` needs, although no record has dropped it yet.
    /// On a full disk, that makes room for the record. `others` are all that stay for now.
    pub fn make_room(&mut self, id: Id, others: &[Arc<Entry>]) -> Result<()> {
        self.borrowed.remove(&id);
        if Some(id) > self.learn_borrowed(others)? {
            self.litter.insert(id, None);
            self.delete_unneeded(id, &needed_files(&self.borrowed, &self.spared))?;
        }
        Ok(())
    }

    /// Of this log's unlisted checkpoints, the newest and the furthest stay until the run has come as far.
    fn release_redone(&mut self, history: &History) {
        let own = self.spared.iter().filter(|(_, spared)| spared.owner == Owner::ThisLog);
        let mut ahead = Vec::from_iter(own.map(|(id, _)| *id));
        ahead.retain(|id| is_ahead_of(*id, history.head().map(Arc::as_ref)));
        let kept = [ahead.last().copied(), ahead.iter().copied().max_by_key(|id| id.step)];
        let is_released = |id: &Id, spared: &mut Spared| match spared.owner {
            Owner::ThisLog => self.is_forced || !kept.contains(&Some(*id)),
            Owner::Unknown => self.is_forced,
            Owner::AnotherLog => false,
        };
        for (id, _) in self.spared.extract_if(.., is_released) {
            self.litter.insert(id, None);
        }
    }

    /// Finds what earlier writers have left behind.
    fn survey(&mut self, log: &Log, history: &History) -> Result<()> {
        let mut directories = survey::directories(&self.storage)?;
        let segments = self.storage.list(HISTORY, None)?;
        let retained: HashSet<Id> = history.retained.iter().map(|entry| entry.id).collect();
        // Those that are litter already were dropped by a record that this party has seen.
        directories.retain(|id| !retained.contains(id) && !self.litter.contains_key(id));
        let read = |id: &Id, _: &mut _| Unlisted::read(&self.storage, *id, &history.last);
        let unlisted = threads::map(self.storage.profile().readers, &directories, read)?;
        // What was listed is litter only if it is in the store that the history is of.
        log.require_same_store()?;
        self.remove_staging_files(history.last.seq)?;
        mailbox::clear(&self.storage, |id| id.epoch < history.last.epoch)?;
        for (id, unlisted) in directories.into_iter().zip(unlisted) {
            match unlisted {
                // A save in progress is neither litter nor spared: it may be committed at any moment.
                Some(unlisted) if !history.last.precedes(id) => self.spare(&unlisted),
                _ => drop(self.litter.insert(id, None)),
            }
        }
        for id in segments.iter().filter_map(|name| segment::id_of(name)) {
            if retained.contains(&id) {
                self.segments.insert(id);
            } else {
                self.loose_segments.insert(id);
            }
        }
        Ok(())
    }

    fn spare(&mut self, Unlisted { manifest, owner }: &Unlisted) {
        let directory = self.storage.locate(&manifest.id.directory());
        match owner {
            Owner::AnotherLog => warn(format_args!(
                "{directory} was saved to another store and copied into this one, so it is left alone"
            )),
            Owner::Unknown if !self.is_forced => warn(format_args!(
                "{directory} is a whole checkpoint that the log does not list, so it is left alone; \
                 `rekindle rollback --repair` adds it to the log, and `rekindle prune --force` deletes it"
            )),
            Owner::Unknown | Owner::ThisLog => {}
        }
        self.spared.insert(manifest.id, Spared { owner: *owner, borrowed: borrowed_by(manifest) });
    }

    /// Returns the files that are left in the directory, since other checkpoints need them.
    fn delete_unneeded(&self, id: Id, needed: &HashSet<&String>) -> Result<Vec<String>> {
        let files = match &self.litter[&id] {
            Some(files) => files.clone(),
            None => self.files_in(id)?,
        };
        let (kept, unneeded): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| needed.contains(&id.key(file)));
        self.delete(id, &unneeded, kept.is_empty())?;
        Ok(kept)
    }

    /// Reads the manifests that it has not read yet. Returns the newest that cannot be read.
    fn learn_borrowed(&mut self, retained: &[Arc<Entry>]) -> Result<Option<Id>> {
        let mut unknown = Vec::from_iter(retained);
        unknown.retain(|entry| !self.borrowed.contains_key(&entry.id));
        let read_borrowed = |entry: &&Arc<Entry>, _: &mut _| {
            let manifest = committed_manifest(&self.storage, entry);
            Ok(manifest.map(|manifest| borrowed_by(&manifest)))
        };
        let learnt = threads::map(self.storage.profile().readers, &unknown, read_borrowed)?;

        let mut newest_unreadable = None;
        for (entry, keys) in unknown.into_iter().zip(learnt) {
            match keys {
                Ok(keys) => drop(self.borrowed.insert(entry.id, keys)),
                Err(error) if error.kind() == ErrorKind::Expired => return Err(error),
                // The log knows that this one is lost, so it holds nothing back.
                Err(error) if entry.damaged && error.kind() == ErrorKind::Corrupt => {}
                Err(error) => {
                    newest_unreadable = newest_unreadable.max(Some(entry.id));
                    if self.unreadable.insert(entry.id) {
                        warn(format_args!(
                            "no file from before step {} is deleted for now: {error}",
                            entry.id.step
                        ));
                    }
                }
            }
        }
        Ok(newest_unreadable)
    }

    /// Our own files. Any other name is left alone.
    fn files_in(&self, id: Id) -> Result<Vec<String>> {
        let mut files = self.storage.list(&id.directory(), None)?;
        files.retain(|name| {
            let name = staged_name(name).unwrap_or(name);
            name == MANIFEST || shard::is_name(name)
        });
        Ok(files)
    }

    fn delete(&self, id: Id, files: &[String], is_all: bool) -> Result<()> {
        // Without its manifest, what is left can never pass for a checkpoint.
        let (manifest, shards): (Vec<_>, Vec<_>) = files.iter().partition(|name| *name == MANIFEST);
        if !manifest.is_empty() {
            self.storage.delete(&id.manifest_key())?;
        }
        let workers = self.storage.profile().writers;
        threads::map(workers, &shards, |shard, _| self.storage.delete(&id.key(shard)))?;
        if is_all {
            self.storage.backend.remove_directory(&id.directory());
        }
        Ok(())
    }

    fn remove_staging_files(&self, last_seq: u64) -> Result<()> {
        for name in self.storage.list(LOG, Some(&Record::name(last_seq)))? {
            if staged_name(&name).and_then(Record::seq_of).is_some_and(|seq| seq <= last_seq) {
                self.storage.delete(&format!("{LOG}/{name}"))?;
            }
        }
        for name in self.storage.list("", None)? {
            if matches!(staged_name(&name), Some(POINTER | COPY_MARKER)) {
                self.storage.delete(&name)?;
            }
        }
        Ok(())
    }
}

fn needed_files<'a>(
    borrowed: &'a HashMap<Id, Vec<String>>,
    spared: &'a BTreeMap<Id, Spared>,
) -> HashSet<&'a String> {
    let by_spared = spared.values().flat_map(|spared| &spared.borrowed);
    borrowed.values().flatten().chain(by_spared).collect()
}

fn borrowed_by(manifest: &Manifest) -> Vec<String> {
    let own = manifest.id.key("");
    let shards = manifest.files.keys().filter(|key| !key.starts_with(&own)).cloned();
    let segments = manifest.history.iter().map(|segment| segment::key(segment.id));
    shards.chain(segments).collect()
}
