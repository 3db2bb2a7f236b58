//! What the log says, as of one record. No I/O happens here.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use crate::{
    base::nonce::nonce,
    format::{Entry, Id, Kind, Record, record::FULL_LIST_EVERY, sealed::Document},
};

/// A list of at most so many entries and bytes costs less than replaying it would.
const SHORT_LIST: usize = 16;
const SHORT_LIST_SIZE: usize = 4096;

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
        let mut draft = Record {
            seq: self.last.seq + 1,
            nonce: format!("{:016x}", nonce()),
            previous: Some(self.last.hash),
            first_nonce: self.last.first_nonce.clone(),
            time: Timestamp::now(),
            kind,
            experiment: self.last.experiment.clone(),
            rules: self.last.rules.clone(),
            epoch: self.last.epoch,
            attempt: self.last.attempt,
            listed_at: self.last.listed_at,
            whole_since: self.last.whole_since,
            head: self.last.head.clone(),
            ..Record::default()
        };
        if kind.takes_over() {
            draft.epoch = draft.seq;
            draft.attempt = 0;
        }
        if draft.seq == 1 || kind == Kind::Repair {
            draft.previous = None;
            draft.first_nonce = Some(draft.nonce.clone());
            draft.whole_since = draft.seq;
        }
        draft
    }

    /// Brings a draft's head up to date with its changes, adds the full list if one is due, and sets
    /// the version.
    pub fn complete(&self, mut draft: Record) -> Record {
        let retained =
            draft.retained.take().unwrap_or_else(|| changed(self.retained.clone(), &draft));
        draft.head = retained.last().cloned();
        if self.is_list_due(&draft, &retained) {
            draft.listed_at = draft.seq;
            draft.retained = Some(retained);
        }
        draft.format = Record::NEWEST_VERSION;
        draft
    }

    pub fn apply(&mut self, mut record: Record) {
        let before = std::mem::take(&mut self.retained);
        self.retained = record.retained.take().unwrap_or_else(|| changed(before, &record));
        self.last = record;
    }

    fn is_list_due(&self, draft: &Record, retained: &[Arc<Entry>]) -> bool {
        // The list then repeats the mark, so a repair knows it even if that record is lost.
        let follows_a_mark = matches!(self.last.kind, Kind::Pin | Kind::Label);
        // By now the list costs each record no more than one entry.
        let is_amortised = draft.seq - draft.listed_at >= retained.len() as u64;
        let is_short = || {
            retained.len() <= SHORT_LIST
                && serde_json::to_vec(retained).is_ok_and(|json| json.len() <= SHORT_LIST_SIZE)
        };
        draft.kind == Kind::Repair
            || draft.seq.is_multiple_of(FULL_LIST_EVERY)
            || follows_a_mark
            || is_amortised
            || is_short()
    }
}

/// The list of retained checkpoints, after the changes in `record`.
fn changed(mut retained: Vec<Arc<Entry>>, record: &Record) -> Vec<Arc<Entry>> {
    let dropped: HashSet<Id> = record.drop.iter().copied().collect();
    let head = record.head.as_ref().map(|head| head.id);
    retained.retain(|entry| Some(entry.id) != head && !dropped.contains(&entry.id));
    retained.extend(record.head.clone());
    for entry in &mut retained {
        if record.pin.contains(&entry.id) {
            Arc::make_mut(entry).pinned = true;
        }
        if record.unpin.contains(&entry.id) {
            Arc::make_mut(entry).pinned = false;
        }
        if record.damaged.contains(&entry.id) {
            Arc::make_mut(entry).damaged = true;
        }
        if let Some(label) = record.labels.get(&entry.id) {
            let entry = Arc::make_mut(entry);
            entry.label.clone_from(label);
            entry.labelled_by_hand = label.is_some();
        }
    }
    retained
}
