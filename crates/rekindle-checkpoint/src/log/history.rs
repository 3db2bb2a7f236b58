//! What the log says, as of one record. No I/O happens here.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use super::{Entry, Kind, Record};
use crate::format::{Id, VERSION, nonce};

/// A full list in every record would make the log grow with the square of its length.
pub const FULL_LIST_EVERY: u64 = 256;
/// A list this short costs less than replaying it would.
const SHORT_LIST: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// Its `seq` is 0 while the log is empty. Its list is moved to `retained`.
    pub last: Record,
    /// In the order in which they last became the head.
    pub retained: Vec<Arc<Entry>>,
}

impl History {
    pub fn head(&self) -> Option<&Arc<Entry>> {
        self.last.head.as_ref()
    }

    pub fn find(&self, id: Id) -> Option<&Arc<Entry>> {
        self.retained.iter().rfind(|entry| entry.id == id)
    }

    /// The next record, as one that changes nothing yet.
    pub fn draft(&self, kind: Kind) -> Record {
        let Record { seq, epoch, attempt, listed_at, whole_since, .. } = self.last;
        let (epoch, attempt) = if kind.takes_over() { (seq + 1, 0) } else { (epoch, attempt) };
        Record {
            format: VERSION,
            seq: seq + 1,
            nonce: format!("{:016x}", nonce()),
            time: Timestamp::now(),
            kind,
            experiment: self.last.experiment.clone(),
            epoch,
            attempt,
            listed_at,
            whole_since: whole_since.max(1),
            head: self.last.head.clone(),
            ..Record::default()
        }
    }

    /// Brings a draft's head up to date with its changes, and adds the full list if one is due.
    pub fn complete(&self, mut draft: Record) -> Record {
        let retained =
            draft.retained.take().unwrap_or_else(|| changed(self.retained.clone(), &draft));
        draft.head = retained.last().cloned();
        let is_due = draft.seq.is_multiple_of(FULL_LIST_EVERY) || draft.kind == Kind::Repair;
        if is_due || retained.len() <= SHORT_LIST {
            draft.listed_at = draft.seq;
            draft.retained = Some(retained);
        }
        draft
    }

    pub fn apply(&mut self, mut record: Record) {
        let before = std::mem::take(&mut self.retained);
        self.retained = record.retained.take().unwrap_or_else(|| changed(before, &record));
        self.last = record;
    }
}

fn changed(mut retained: Vec<Arc<Entry>>, record: &Record) -> Vec<Arc<Entry>> {
    let dropped: HashSet<Id> = record.drop.iter().copied().collect();
    let head = record.head.as_ref().map(|head| head.id);
    retained.retain(|entry| Some(entry.id) != head && !dropped.contains(&entry.id));
    retained.extend(record.head.clone());
    let mut mark = |ids: &[Id], set: fn(&mut Entry)| {
        let marked = retained.iter_mut().filter(|entry| ids.contains(&entry.id));
        marked.for_each(|entry| set(Arc::make_mut(entry)));
    };
    mark(&record.pin, |entry| entry.pinned = true);
    mark(&record.unpin, |entry| entry.pinned = false);
    mark(&record.damaged, |entry| entry.damaged = true);
    retained
}
