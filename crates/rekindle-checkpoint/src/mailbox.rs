//! Messages between the ranks of one attempt. They go through the store, since the user's transport
//! may be used only on the training thread.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Result,
    format::{Id, RANKS, VERSION, sealed},
    storage::Storage,
    threads,
};

const SIZE_LIMIT: u64 = 256 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Each rank leaves one message for an attempt: rank 0 the outcome, and the others their receipts.
pub struct Mailbox<'a> {
    pub storage: &'a Storage,
    pub id: Id,
    pub opened: Instant,
    /// Set when nobody waits for the outcome any more.
    pub is_abandoned: &'a AtomicBool,
}

#[derive(Serialize, Deserialize)]
struct Letter<T> {
    format: u64,
    message: T,
}

impl Mailbox<'_> {
    pub fn post(&self, rank: usize, message: &impl Serialize) -> Result<()> {
        let (key, letter) = (self.key(rank), Letter { format: VERSION, message });
        let (_, bytes) = sealed::seal("a rank's receipt", serde_json::to_vec(&letter), SIZE_LIMIT)?;
        self.storage
            .backend
            .replace(&key, &bytes)
            .map_err(|error| self.storage.failed("write", &key, &error))
    }

    pub fn read<T: DeserializeOwned>(&self, rank: usize) -> Result<Option<T>> {
        let letter = sealed::read::<Letter<T>>(self.storage, &self.key(rank), SIZE_LIMIT)?;
        Ok(letter.map(|(_, letter)| letter.message))
    }

    /// Those of `ranks` that have left no message yet.
    pub fn silent(&self, ranks: impl Iterator<Item = usize>) -> Result<Vec<usize>> {
        let keys =
            BTreeSet::from_iter(self.storage.list(RANKS, None)?.iter().map(|name| key(name)));
        Ok(ranks.filter(|rank| !keys.contains(&self.key(*rank))).collect())
    }

    /// Looks, ever more rarely, until it finds something or `timeout` has passed since the opening.
    pub fn poll<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let (started, is_abandoned) =
            (Instant::now(), || self.is_abandoned.load(Ordering::Relaxed));
        loop {
            let (left, found) = (timeout.saturating_sub(self.opened.elapsed()), look());
            if found.is_some() || left.is_zero() || is_abandoned() {
                return found;
            }
            thread::sleep(
                (started.elapsed() / 4).clamp(Duration::from_millis(2), LONGEST_PAUSE).min(left),
            );
        }
    }

    /// Deletes all that is no longer needed once the outcome is posted.
    pub fn tidy(&self) -> Result<()> {
        let outcome = self.key(0);
        delete(self.storage, |id, key| id <= self.id && key != outcome)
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
    let names = storage.list(RANKS, None)?;
    let messages =
        names.iter().filter_map(|name| Some((name.split_once("_r")?.0.parse().ok()?, key(name))));
    let doomed = Vec::from_iter(messages.filter(|(id, key)| select(*id, key)));
    threads::map(storage.profile().writers, &doomed, |(_, key), _| storage.delete(key)).map(drop)
}

fn key(name: &str) -> String {
    format!("{RANKS}/{name}")
}
