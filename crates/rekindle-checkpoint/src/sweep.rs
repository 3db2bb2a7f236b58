//! Deletes what no retained checkpoint reaches, and no later record can name.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::{
    Result,
    format::{Id, LOG, MANIFEST, Manifest, POINTER, shard},
    load::Stored,
    log::{History, Log, Record, survey},
    mailbox,
    storage::{Storage, staged_name},
    threads,
};

pub struct Sweeper {
    storage: Storage,
    /// Whether the whole store has been listed. After that, the log tells what becomes litter.
    surveyed: bool,
    /// Directories of checkpoints that are not retained, with their files once listed.
    litter: BTreeMap<Id, Option<Vec<String>>>,
    /// For each retained checkpoint, the shards that it names in other directories.
    borrowed: HashMap<Id, Vec<String>>,
}

impl Sweeper {
    pub fn new(storage: &Storage) -> Self {
        Self {
            storage: storage.clone(),
            surveyed: false,
            litter: BTreeMap::new(),
            borrowed: HashMap::new(),
        }
    }

    /// Spares reading a manifest that the caller has at hand.
    pub fn remember(&mut self, manifest: &Manifest) {
        self.borrowed.insert(manifest.id, borrowed_by(manifest));
        self.litter.remove(&manifest.id);
    }

    /// Deletes an attempt of the caller's own that no record names or ever will, now or, if `now`
    /// is false or the store fails, in a later sweep.
    pub fn abandon(&mut self, id: Id, now: bool) {
        let delete = || self.delete(id, &self.files_in(id)?, true);
        if !now || delete().is_err() {
            self.litter.insert(id, None);
        }
    }

    /// Does nothing unless the log ends with the caller's own record.
    pub fn sweep(&mut self, log: &mut Log) -> Result<()> {
        for id in log.take_dropped() {
            self.litter.insert(id, None);
            self.borrowed.remove(&id);
        }
        let Some(history) = log.durable_history() else { return Ok(()) };
        if !self.surveyed {
            self.remove_staging_files(history.last.seq)?;
            mailbox::clear(&self.storage, |id| id.epoch < history.last.epoch)?;
            let retained: HashSet<Id> = history.retained.iter().map(|entry| entry.id).collect();
            let found = survey::directories(&self.storage)?.into_iter();
            self.litter.extend(found.filter(|id| !retained.contains(id)).map(|id| (id, None)));
            self.surveyed = true;
        }
        // A later attempt may be a save in progress, or a newer writer's.
        let bound = (history.last.epoch, history.last.attempt);
        let due: Vec<Id> =
            self.litter.keys().copied().filter(|id| (id.epoch, id.attempt) <= bound).collect();
        if due.is_empty() {
            return Ok(());
        }
        self.learn_borrowed(history)?;
        let reached: BTreeSet<&String> = self.borrowed.values().flatten().collect();
        let swept = threads::map(self.storage.profile().writers, &due, |&id, _| {
            let files = self.litter[&id].clone().map_or_else(|| self.files_in(id), Ok)?;
            let (kept, doomed): (Vec<_>, Vec<_>) =
                files.into_iter().partition(|file| reached.contains(&id.key(file)));
            self.delete(id, &doomed, kept.is_empty()).map(|()| kept)
        })?;
        for (id, kept) in due.into_iter().zip(swept) {
            self.litter.remove(&id);
            self.litter.extend((!kept.is_empty()).then_some((id, Some(kept))));
        }
        Ok(())
    }

    /// Fails if a retained manifest is unreadable, since it might name any shard.
    fn learn_borrowed(&mut self, history: &History) -> Result<()> {
        let is_unknown = |id| !self.borrowed.contains_key(&id);
        let unknown: Vec<_> =
            history.retained.iter().filter(|entry| is_unknown(entry.id)).collect();
        let learnt =
            threads::map(self.storage.profile().readers, &unknown, |entry, _| match Stored::open(
                &self.storage,
                entry,
            ) {
                Ok(stored) => Ok((entry.id, borrowed_by(&stored.manifest))),
                Err(error) if entry.damaged && error.kind() == crate::ErrorKind::Corrupt => {
                    Ok((entry.id, Vec::new()))
                }
                Err(error) => Err(error),
            })?;
        self.borrowed.extend(learnt);
        Ok(())
    }

    /// Our own files, the manifest first. Any other name is left alone.
    fn files_in(&self, id: Id) -> Result<Vec<String>> {
        let mut files = self.storage.list(&id.directory(), None)?;
        files.retain(|name| name == MANIFEST || shard::is_name(name));
        files.sort_by_key(|name| name != MANIFEST);
        Ok(files)
    }

    fn delete(&self, id: Id, files: &[String], is_all: bool) -> Result<()> {
        // Without its manifest, what is left can never pass for a checkpoint.
        let (manifest, shards) = files.split_at(files.partition_point(|name| name == MANIFEST));
        let delete = |file: &String, _: &mut _| self.storage.delete(&id.key(file));
        threads::map(1, manifest, delete)?;
        threads::map(self.storage.profile().writers, shards, delete)?;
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
        let base = self.storage.list("", None)?;
        let mut staged = base.iter().filter(|name| staged_name(name) == Some(POINTER));
        staged.try_for_each(|name| self.storage.delete(name))
    }
}

fn borrowed_by(manifest: &Manifest) -> Vec<String> {
    let own = manifest.id.key("");
    manifest.files.keys().filter(|key| !key.starts_with(&own)).cloned().collect()
}
