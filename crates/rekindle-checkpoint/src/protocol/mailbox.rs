//! Messages between the ranks of one attempt. They go through the store, since the user's
//! all-gather may be used only on the training thread.

use std::{
    collections::BTreeSet,
    iter,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rekindle_runtime::Rank;
use serde::{Serialize, de::DeserializeOwned};

use super::documents;
use crate::{
    Result,
    base::threads,
    format::{Envelope, Id, RANKS, sealed},
    storage::Storage,
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Each rank leaves one message for an attempt: rank 0 its verdict, and the others their receipts.
pub struct Mailbox {
    pub storage: Storage,
    pub id: Id,
    pub rank: Rank,
    opened: Instant,
    last_outage: Arc<LastOutage>,
    /// How long the receipts may take, as [`waited`](Self::waited) counts.
    pub timeout: Duration,
}

/// When a rank of the job was last known to be waiting for the store.
#[derive(Default)]
pub struct LastOutage(Mutex<Option<Instant>>);

impl LastOutage {
    pub fn set_to_now(&self) {
        *self.0.lock() = Some(Instant::now());
    }
}

impl Mailbox {
    /// It does not touch the store.
    pub fn open(
        storage: &Storage,
        id: Id,
        rank: Rank,
        timeout: Duration,
        last_outage: Arc<LastOutage>,
    ) -> Self {
        Self { storage: storage.clone(), id, rank, opened: Instant::now(), last_outage, timeout }
    }

    /// The time since the opening or, if one came later, since the last outage. A rank that waits
    /// for the store is not late.
    pub fn waited(&self) -> Duration {
        let last_outage = *self.last_outage.0.lock();
        last_outage.map_or(self.opened, |outage| outage.max(self.opened)).elapsed()
    }

    /// Rank 0 waits for the receipts, and then still has to commit.
    pub fn verdict_timeout(&self) -> Duration {
        self.timeout.saturating_mul(2)
    }

    pub fn post(&self, message: &impl Serialize) -> Result<()> {
        let key = self.key(self.rank.index());
        let envelope = sealed::seal(&Envelope::new(message))?;
        let published = self.storage.backend.publish(&key, &envelope.bytes);
        published.map_err(|error| self.storage.failed("write", &key, error))
    }

    pub fn read<T: DeserializeOwned>(&self, sender: usize) -> Result<Option<T>> {
        let key = self.key(sender);
        let envelope = documents::read::<Envelope<T>>(&self.storage, &key)?;
        Ok(envelope.map(|(_, envelope)| envelope.message))
    }

    /// Those of `ranks` that have left no message yet.
    pub fn silent_among(&self, ranks: &[usize]) -> Result<Vec<usize>> {
        let names = self.storage.list(RANKS, None)?;
        let keys = BTreeSet::from_iter(names.iter().map(|name| key(name)));
        Ok(ranks.iter().copied().filter(|rank| !keys.contains(&self.key(*rank))).collect())
    }

    /// Yields at once, and then ever more rarely until `timeout` has been [waited](Self::waited).
    pub fn polls(&self, timeout: Duration) -> impl Iterator<Item = ()> {
        let started = Instant::now();
        let pauses = iter::from_fn(move || {
            let left = timeout.checked_sub(self.waited())?;
            let pause = (started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            thread::sleep(pause.min(left));
            Some(())
        });
        iter::once(()).chain(pauses)
    }

    /// Deletes all that is no longer needed once the verdict is posted.
    pub fn delete_receipts(&self) -> Result<()> {
        let verdict = self.key(0);
        delete(&self.storage, |id, key| id <= self.id && key != verdict)
    }

    fn key(&self, rank: usize) -> String {
        key(&format!("{}_r{rank:04}.json", self.id))
    }
}

/// Deletes all messages of the selected attempts.
pub fn clear(storage: &Storage, select: impl Fn(Id) -> bool) -> Result<()> {
    delete(storage, |id, _| select(id))
}

fn delete(storage: &Storage, select: impl Fn(Id, &str) -> bool) -> Result<()> {
    let mut selected = Vec::new();
    for name in storage.list(RANKS, None)? {
        let id = name.split_once("_r").and_then(|(id, _)| id.parse().ok());
        let key = key(&name);
        if id.is_some_and(|id| select(id, &key)) {
            selected.push(key);
        }
    }
    threads::map(storage.profile().writers, &selected, |key, _| storage.delete(key))?;
    Ok(())
}

fn key(name: &str) -> String {
    format!("{RANKS}/{name}")
}
