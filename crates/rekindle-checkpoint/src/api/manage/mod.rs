//! Changes to a store's history by someone other than its writer. Each is one more log record.

mod drop;
mod prune;
mod repair;

use std::sync::Arc;

pub use prune::{PruneOptions, Pruned, Spared};
pub use repair::Repaired;

use crate::{
    CheckpointInfo, Pick, Result, Store,
    api::inspect::Verifier,
    base::name::check_name,
    format::{Entry, Id, Kind, Record},
    protocol::{
        expiry::expired,
        log::{History, Log},
    },
};

type HasMark = fn(&Entry) -> bool;

impl Store {
    /// Keeps a checkpoint whatever the rules say. A running writer goes on, and honours it.
    ///
    /// # Errors
    ///
    /// - [`NotFound`](crate::ErrorKind::NotFound) if there is no such checkpoint, and
    ///   [`Expired`](crate::ErrorKind::Expired) if a writer drops it meanwhile.
    /// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if the store fails while the record
    ///   is written.
    /// - [`Fenced`](crate::ErrorKind::Fenced) if the store is deleted or replaced meanwhile.
    /// - The errors of [`head`](Self::head), for the log.
    pub fn pin(&self, pick: &Pick) -> Result<CheckpointInfo> {
        self.mark(pick, Kind::Pin, None, |record, id| record.pin.push(id))
    }

    /// Undoes [`pin`](Self::pin). The next save or prune may drop the checkpoint.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `pick` names several pinned checkpoints.
    /// Otherwise, as [`pin`](Self::pin).
    pub fn unpin(&self, pick: &Pick) -> Result<CheckpointInfo> {
        self.mark(pick, Kind::Pin, Some(|entry| entry.pinned), |record, id| record.unpin.push(id))
    }

    /// Gives a checkpoint a label in place of its own, or with `None` takes that away. A running
    /// writer goes on. No save or prune drops a checkpoint while it has a label from this call.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the label is blank or over 256 bytes, or
    /// if it is to be taken away and `pick` names several that have one.
    /// Otherwise, as [`pin`](Self::pin).
    pub fn label(&self, pick: &Pick, label: Option<&str>) -> Result<CheckpointInfo> {
        if let Some(label) = label {
            check_name("a label", label)?;
        }
        let has_label: HasMark = |entry| entry.label.is_some();
        self.mark(pick, Kind::Label, label.is_none().then_some(has_label), |record, id| {
            record.labels.insert(id, label.map(Into::into));
        })
    }

    /// Makes a retained checkpoint the head, once all of it has been read and found sound. **This
    /// fences any running writer.** Nothing is deleted, and the old head stays until the run has
    /// reached its step again, so another rollback undoes it.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt) if the checkpoint is damaged, and nothing has
    /// changed. [`InvalidInput`](crate::ErrorKind::InvalidInput) if `pick` names several, and one of
    /// them is [abandoned](CheckpointInfo::abandoned). Otherwise, as [`pin`](Self::pin).
    pub fn rollback(&self, pick: &Pick) -> Result<CheckpointInfo> {
        let mut log = Log::read(&self.storage)?;
        let target = pick.on_one_line(log.history(), &self.storage)?;
        let mut verifier = Verifier::new(&self.storage);
        if let Some(damage) = verifier.check(&target)?.into_iter().next() {
            return Err(damage.advise("roll back to another checkpoint"));
        }
        // Damage is the usual reason to go back, and what is damaged must not count as kept.
        let head = Pick::Head.among(&log.history().retained, &self.storage)?;
        let is_head_damaged = verifier.check(&head).is_ok_and(|damage| !damage.is_empty());
        log.append(|history| {
            let mut new_head = Entry::clone(retained(history, target.id)?);
            // It has just been found sound, whatever an earlier record says.
            new_head.damaged = false;
            let mut record = history.draft(Kind::Rollback);
            record.head = Some(Arc::new(new_head));
            if is_head_damaged {
                record.damaged.push(head.id);
            }
            Ok(record)
        })?;
        self.info_of(retained(log.history(), target.id)?, log.history())
    }

    /// Appends a record that `change` fills in for the picked checkpoint. If it takes a mark away,
    /// `undone` tells the checkpoints that have one.
    fn mark(
        &self,
        pick: &Pick,
        kind: Kind,
        undone: Option<HasMark>,
        change: impl Fn(&mut Record, Id),
    ) -> Result<CheckpointInfo> {
        let mut log = Log::read(&self.storage)?;
        let mut id = match undone {
            Some(has_mark) => pick.sole_among(log.history(), &self.storage, has_mark)?.id,
            None => pick.among(&log.history().retained, &self.storage)?.id,
        };
        log.append(|history| {
            // A writer may have committed meanwhile, and dropped what was the head.
            if *pick == Pick::Head {
                id = pick.among(&history.retained, &self.storage)?.id;
            }
            // Fails if the checkpoint has been dropped.
            retained(history, id)?;
            let mut record = history.draft(kind);
            change(&mut record, id);
            Ok(record)
        })?;
        let entry = retained(log.history(), id)?;
        self.info_of(entry, log.history())
    }
}

fn retained(history: &History, id: Id) -> Result<&Arc<Entry>> {
    history.find(id).ok_or_else(|| expired(id))
}
