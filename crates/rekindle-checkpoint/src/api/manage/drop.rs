//! Dropping one checkpoint by hand, and what that shares with a prune.

use std::sync::Arc;

use crate::{
    CheckpointInfo, Error, ErrorKind, Pick, Result, Store,
    api::inspect::Verifier,
    format::{Entry, Id, Kind, Record},
    protocol::{
        expiry::{expired, retry_if_expired},
        log::{History, Log},
        sweep::Sweeper,
    },
};

impl Store {
    /// Drops one checkpoint, and deletes the files that only it needs. A running writer goes on.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for the head, a pinned checkpoint, or a pick that
    /// names several. It first reads every byte of the head. If that is damaged, it is
    /// [`Corrupt`](ErrorKind::Corrupt), and nothing has changed. Otherwise, as [`pin`](Self::pin).
    pub fn drop_checkpoint(&self, pick: &Pick) -> Result<CheckpointInfo> {
        let mut log = Log::read(&self.storage)?;
        let target = pick.sole_among(log.history(), &self.storage, |_| true)?;
        let info = self.info_of(&target, log.history())?;
        let mut verifier = Verifier::new(&self.storage);
        retry_if_expired(|| {
            log.catch_up()?;
            let checked_epoch = log.history().last.epoch;
            require_droppable(log.history(), target.id)?;
            let head = Pick::Head.among(&log.history().retained, &self.storage)?;
            // Also for a target that is marked as damaged: its file may have been put back since.
            require_sound(&mut verifier, &head, "roll back to a sound checkpoint first")?;
            append_drops(&mut log, |history| {
                // A takeover may have been a rollback, to a head that was not checked.
                if history.last.epoch != checked_epoch {
                    return Err(expired(head.id));
                }
                require_droppable(history, target.id)?;
                Ok(vec![target.id])
            })
        })?;
        delete_files(Sweeper::new(&self.storage), &mut log)?;
        Ok(info)
    }
}

/// Appends the record that drops what `decide` names, and returns that.
///
/// On a full disk there is no room even for the record. The files of those checkpoints then go first,
/// one checkpoint at a time. If the process is killed in between, they are listed until the next prune.
pub fn append_drops(
    log: &mut Log,
    mut decide: impl FnMut(&History) -> Result<Vec<Id>>,
) -> Result<Vec<Id>> {
    let mut sweeper = Sweeper::new(log.storage());
    let mut emptied = Vec::new();
    loop {
        let mut dropped = Vec::new();
        let appended = log.append(|history| {
            dropped = decide(history)?;
            Ok(Record { drop: dropped.clone(), ..history.draft(Kind::Prune) })
        });
        let error = match appended {
            Err(error) if error.is_storage_full() => error,
            appended => return appended.map(|()| dropped),
        };
        log.catch_up()?;
        let mut to_drop = decide(log.history())?;
        to_drop.retain(|id| !emptied.contains(id));
        // The newest goes first, since no older one needs its files.
        let Some(&next) = to_drop.iter().max() else { return Err(error) };
        emptied.push(next);
        let mut others = log.history().retained.clone();
        others.retain(|entry| !emptied.contains(&entry.id));
        sweeper.make_room(next, &others)?;
    }
}

/// Sweeps after a record that has dropped checkpoints.
pub fn delete_files(mut sweeper: Sweeper, log: &mut Log) -> Result<()> {
    match sweeper.sweep(log) {
        Ok(()) => Ok(()),
        // A writer has moved on meanwhile, and sweeps for itself.
        Err(error) if error.kind() == ErrorKind::Expired => Ok(()),
        Err(error) => Err(error
            .advise("the checkpoints are dropped, and the next save or prune deletes their files")),
    }
}

pub fn require_sound(verifier: &mut Verifier, entry: &Arc<Entry>, remedy: &str) -> Result<()> {
    let Some(damage) = verifier.check(entry)?.into_iter().next() else { return Ok(()) };
    Err(damage.advise(format_args!(
        "nothing was dropped, since step {} would be kept and is damaged; put the file back, or \
         {remedy}",
        entry.id.step
    )))
}

fn require_droppable(history: &History, id: Id) -> Result<()> {
    let entry = super::retained(history, id)?;
    let problem = if history.head().is_some_and(|head| head.id == id) {
        "is the head, which a run resumes from; roll back to another checkpoint first"
    } else if entry.pinned {
        "is pinned; unpin it first"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format_args!("nothing was dropped: step {} {problem}", id.step)))
}
