//! Which checkpoints a head descends from.

use std::{collections::HashMap, sync::Arc};

use super::History;
use crate::{
    ErrorKind, Result,
    format::{Ancestry, Entry, Id},
    protocol::documents::read_record,
    storage::Storage,
};

/// A checkpoint and its ancestors. Any other was abandoned by a rollback or a restore, or is from a
/// run that an import has replaced.
#[derive(Clone, Debug)]
pub struct Lineage(Source);

#[derive(Clone, Debug)]
enum Source {
    /// The checkpoint says it itself, as it does from format 3 on.
    Stored {
        newest: Id,
        ancestry: Ancestry,
    },
    Traced(Trace),
}

/// Within an epoch each commit follows the one before. The first follows the head of the record that
/// began the epoch, so the line is traced by reading one record for each takeover.
#[derive(Clone, Debug, Default)]
struct Trace {
    /// For each epoch on the line, the last attempt that is on it.
    last_attempts: HashMap<u64, u64>,
    /// Epochs before this one could not be traced, and all their checkpoints count.
    known_from: u64,
}

impl Lineage {
    /// The line of `newest`, as far back as it takes to place each of `others`.
    pub fn trace(storage: &Storage, newest: &Entry, others: &[Arc<Entry>]) -> Result<Self> {
        if newest.ancestry.is_some() {
            return Ok(Self::without_reading(newest));
        }
        let epochs = others.iter().map(|entry| entry.id.epoch);
        let oldest_epoch = epochs.min().unwrap_or(newest.id.epoch);
        Ok(Self(Source::Traced(Trace::back_to(storage, newest.id, oldest_epoch)?)))
    }

    /// The line of a history's head, as far back as its retained checkpoints go.
    pub fn of(storage: &Storage, history: &History) -> Result<Self> {
        match history.head() {
            Some(head) => Self::trace(storage, head, &history.retained),
            None => Ok(Self(Source::Traced(Trace::default()))),
        }
    }

    /// For a checkpoint of format 1 or 2, this has only the ancestors in its own epoch.
    pub fn without_reading(newest: &Entry) -> Self {
        let id = newest.id;
        Self(match newest.ancestry.clone() {
            Some(ancestry) => Source::Stored { newest: id, ancestry },
            None => Source::Traced(Trace {
                last_attempts: [(id.epoch, id.attempt)].into(),
                known_from: 0,
            }),
        })
    }

    pub fn contains(&self, entry: &Entry) -> bool {
        let id = entry.id;
        match &self.0 {
            Source::Stored { newest, ancestry } => {
                id <= *newest && entry.root() == ancestry.root && !ancestry.excludes(id)
            }
            Source::Traced(trace) => {
                let last_attempt = trace.last_attempts.get(&id.epoch);
                id.epoch < trace.known_from || last_attempt.is_some_and(|last| id.attempt <= *last)
            }
        }
    }
}

/// The ancestry of a new checkpoint in the run of `root`, given which of `retained` it descends from.
/// It descends from none of the `unlisted`, which a repair may yet add to those.
pub fn ancestry_among(
    retained: &[Arc<Entry>],
    unlisted: &[Id],
    root: Option<Id>,
    is_ancestor: impl Fn(&Entry) -> bool,
) -> Ancestry {
    let same_run = retained.iter().filter(|entry| entry.root() == root);
    let mut placed = Vec::from_iter(same_run.map(|entry| (entry.id, is_ancestor(entry))));
    placed.extend(unlisted.iter().map(|id| (*id, false)));
    placed.sort_unstable();

    let mut except = Vec::new();
    for stretch in placed.chunk_by(|(_, a), (_, b)| a == b) {
        if let (Some(&(first, false)), Some(&(last, _))) = (stretch.first(), stretch.last()) {
            except.push([first, last]);
        }
    }
    Ancestry { root, except }
}

impl Trace {
    fn back_to(storage: &Storage, newest: Id, oldest_epoch: u64) -> Result<Self> {
        let mut trace = Self::default();
        let mut current = newest;
        loop {
            trace.last_attempts.insert(current.epoch, current.attempt);
            if current.epoch <= oldest_epoch {
                return Ok(trace);
            }
            let takeover = match read_record(storage, current.epoch) {
                Err(error) if error.kind() == ErrorKind::Corrupt => None,
                read => read?,
            };
            match takeover.and_then(|record| record.head) {
                Some(parent) if parent.id.epoch < current.epoch => current = parent.id,
                // Only a repair keeps checkpoints from before a lost or empty beginning.
                _ => return Ok(Self { known_from: current.epoch, ..trace }),
            }
        }
    }
}
