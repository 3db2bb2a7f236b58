//! Changes to a store's history by someone other than its writer. Each is one more log record.

mod repair;

use std::{collections::HashSet, sync::Arc};

pub use repair::Repaired;

use crate::{
    CheckpointInfo, Error, Keep, Pick, Result, Store,
    format::Id,
    inspect::Verifier,
    load::expired,
    log::{Entry, History, Kind, Log, Record},
    retention,
    sweep::Sweeper,
};

impl Store {
    /// Keeps a checkpoint whatever the rules say. A running writer goes on, and honours it.
    pub fn pin(&self, pick: &Pick) -> Result<CheckpointInfo> {
        self.set_pinned(pick, true)
    }

    /// Undoes [`pin`](Self::pin). The next save or prune may drop the checkpoint.
    pub fn unpin(&self, pick: &Pick) -> Result<CheckpointInfo> {
        self.set_pinned(pick, false)
    }

    /// Drops the checkpoints that no rule keeps, deletes the files that nothing needs any more,
    /// and returns what was dropped. With no rule, none is. A running writer goes on.
    pub fn prune(&self, keep: &[Keep]) -> Result<Vec<CheckpointInfo>> {
        let mut log = Log::read(&self.storage)?;
        let mut dropped = Vec::new();
        log.append(|history| {
            dropped = self.unkept(history, keep)?;
            let drop = dropped.iter().map(|entry| entry.id).collect();
            Ok(Record { drop, ..history.draft(Kind::Prune) })
        })?;
        match Sweeper::new(&self.storage).sweep(&mut log) {
            // A writer has moved on meanwhile, and sweeps for itself.
            Err(error) if error.kind() == crate::ErrorKind::Expired => {}
            swept => swept.map_err(|error| {
                error.advise(
                    "the checkpoints are dropped, and the next save or prune deletes their files",
                )
            })?,
        }
        Ok(dropped.iter().map(|entry| CheckpointInfo::new(entry)).collect())
    }

    /// What [`prune`](Self::prune) would drop. It only reads.
    pub fn would_prune(&self, keep: &[Keep]) -> Result<Vec<CheckpointInfo>> {
        let unkept = self.unkept(Log::read(&self.storage)?.history(), keep)?;
        Ok(unkept.iter().map(|entry| CheckpointInfo::new(entry)).collect())
    }

    /// Makes a retained checkpoint the head, once all of it has been read and found sound. **This
    /// fences any running writer.** Nothing is deleted, so another rollback undoes it.
    pub fn rollback(&self, pick: &Pick) -> Result<CheckpointInfo> {
        let mut log = Log::read(&self.storage)?;
        let target = pick.among(&log.history().retained, &self.storage)?;
        let mut verifier = Verifier::new(&self.storage);
        if let Some(damage) = verifier.check(&target)?.into_iter().next() {
            return Err(damage.advise("roll back to another checkpoint"));
        }
        // Damage is the usual reason to go back, and what is damaged must not count as kept.
        let head = Pick::Head.among(&log.history().retained, &self.storage)?;
        let is_damaged = verifier.check(&head).is_ok_and(|damage| !damage.is_empty());
        log.append(|history| {
            let entry = Entry { damaged: false, ..Entry::clone(retained(history, target.id)?) };
            let damaged = Vec::from_iter(is_damaged.then_some(head.id));
            Ok(Record { head: Some(entry.into()), damaged, ..history.draft(Kind::Rollback) })
        })?;
        Ok(CheckpointInfo::new(retained(log.history(), target.id)?))
    }

    fn set_pinned(&self, pick: &Pick, pinned: bool) -> Result<CheckpointInfo> {
        let mut log = Log::read(&self.storage)?;
        let id = pick.among(&log.history().retained, &self.storage)?.id;
        log.append(|history| {
            let mut record = history.draft(Kind::Pin);
            let list = if pinned { &mut record.pin } else { &mut record.unpin };
            list.push(retained(history, id)?.id);
            Ok(record)
        })?;
        Ok(CheckpointInfo::new(retained(log.history(), id)?))
    }

    fn unkept(&self, history: &History, keep: &[Keep]) -> Result<Vec<Arc<Entry>>> {
        Pick::Head.among(&history.retained, &self.storage)?;
        for rule in keep {
            rule.validate()?;
            // A misspelt metric would keep nothing.
            if let Keep::Lowest(_, metric) | Keep::Highest(_, metric) = rule
                && !history.retained.iter().any(|entry| entry.metrics.contains_key(metric))
            {
                return Err(Error::invalid(format_args!(
                    "no checkpoint in {self} has the metric {metric:?}; check its spelling"
                )));
            }
        }
        let unkept: HashSet<Id> = retention::to_drop(keep, &history.retained).into_iter().collect();
        Ok(history.retained.iter().filter(|entry| unkept.contains(&entry.id)).cloned().collect())
    }
}

fn retained(history: &History, id: Id) -> Result<&Arc<Entry>> {
    history.find(id).ok_or_else(|| expired(id))
}
