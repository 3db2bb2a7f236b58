//! Finds the end of the log, and proves that it is the end.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{History, Record};
use crate::{
    Error, ErrorKind, Result,
    format::{CHECKPOINTS, Id, LOG, POINTER, VERSION, sealed},
    storage::Storage,
    threads,
};

const POINTER_LIMIT: u64 = 64 << 10;
const PREDECESSOR: &str = "checkpoint-manifest-v1.json";

/// Written after each record. It shortens listings and exposes a cut log, but never decides the
/// head.
#[derive(Serialize, Deserialize)]
struct Pointer {
    format: u64,
    seq: u64,
    checkpoint_key: Option<String>,
}

pub fn write_pointer(storage: &Storage, record: &Record) -> Result<()> {
    let checkpoint_key = record.head.as_ref().map(|head| head.id.manifest_key());
    let pointer = Pointer { format: VERSION, seq: record.seq, checkpoint_key };
    let (_, bytes) = sealed::seal("the pointer", serde_json::to_vec(&pointer), POINTER_LIMIT)?;
    storage
        .backend
        .replace(POINTER, &bytes)
        .map_err(|error| storage.failed("write", POINTER, &error))
}

fn read_pointer(storage: &Storage) -> Result<Option<u64>> {
    match sealed::read::<Pointer>(storage, POINTER, POINTER_LIMIT) {
        // It is not synced, so a power cut may spoil it.
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(None),
        found => Ok(found?.map(|(_, pointer)| pointer.seq)),
    }
}

/// Everything that tells how long the log should be.
pub struct Survey {
    pub pointer: Option<u64>,
    pub directories: Vec<Id>,
    pub records: BTreeSet<u64>,
}

impl Survey {
    pub fn take(storage: &Storage) -> Result<Self> {
        // A live writer only lengthens the log, so with the log listed last it never looks cut.
        let pointer = read_pointer(storage)?;
        let directories = directories(storage)?;
        Ok(Self { pointer, directories, records: records(storage, None)? })
    }

    /// The last record, once it is clear that no part of the log is missing.
    pub fn last_record(&self, storage: &Storage) -> Result<Option<Record>> {
        let end = self.records.last().copied().unwrap_or(0);
        let cut = |evidence: String| {
            incomplete(storage, format_args!("{evidence}, but {} is missing", Record::key(end + 1)))
        };
        if let Some(seq) = self.pointer.filter(|seq| *seq > end) {
            return Err(cut(format!("{POINTER} speaks of record {seq}")));
        }
        for id in self.directories.iter().filter(|id| id.seq >= end) {
            // A finished upload might only have been killed before its commit. But its writer
            // had written the pointer, so without one this is a copy, and may lack the commit.
            let uploaded = || storage.size(&id.manifest_key()).map(|size| size.is_some());
            if id.seq > end || (storage.size(POINTER)?.is_none() && uploaded()?) {
                return Err(cut(format!("{} was saved after record {}", id.directory(), id.seq)));
            }
        }
        let last = (end > 0).then(|| require(storage, end)).transpose()?;
        if let Some(last) = &last {
            // A listing is not a snapshot, so only a direct read proves a gap.
            let mut unlisted = (last.whole_since..end).filter(|seq| !self.records.contains(seq));
            unlisted.try_for_each(|seq| require(storage, seq).map(drop))?;
        }
        if last.as_ref().is_none_or(|last| last.head.is_none())
            && storage.size(PREDECESSOR)?.is_some()
        {
            let message = format_args!(
                "{storage} holds a checkpoint of syvain-training-utils; bring it into a new store \
                 with `rekindle import`, or choose another location"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(last)
    }
}

/// The last record, for a reader. Where the pointer is sound, this takes one short listing.
pub fn last_record(storage: &Storage) -> Result<Option<Record>> {
    if let Ok(Some(hint)) = read_pointer(storage)
        && let Some(&end) = records(storage, Some(hint.saturating_sub(1)))?.last()
        && end >= hint
        && let record @ Record { head: Some(_), .. } = require(storage, end)?
    {
        return Ok(Some(record));
    }
    Survey::take(storage)?.last_record(storage)
}

/// The history, for a reader.
pub fn history(storage: &Storage) -> Result<History> {
    replay(storage, last_record(storage)?)
}

/// Rebuilds the list of retained checkpoints as of `last`.
pub fn replay(storage: &Storage, last: Option<Record>) -> Result<History> {
    let mut history = History::default();
    if let Some(last) = last {
        let earlier: Vec<u64> = (last.listed_at..last.seq).collect();
        let earlier =
            threads::map(storage.profile().readers, &earlier, |seq, _| require(storage, *seq))?;
        earlier.into_iter().chain([last]).for_each(|record| history.apply(record));
    }
    Ok(history)
}

pub fn directories(storage: &Storage) -> Result<Vec<Id>> {
    Ok(storage.list(CHECKPOINTS, None)?.iter().filter_map(|name| name.parse().ok()).collect())
}

fn records(storage: &Storage, after: Option<u64>) -> Result<BTreeSet<u64>> {
    let names = storage.list(LOG, after.map(Record::name).as_deref())?;
    Ok(names.iter().filter_map(|name| Record::seq_of(name)).collect())
}

fn require(storage: &Storage, seq: u64) -> Result<Record> {
    let missing = || incomplete(storage, format_args!("{} is missing", Record::key(seq)));
    Record::read(storage, seq)?.ok_or_else(missing)
}

fn incomplete(storage: &Storage, evidence: impl std::fmt::Display) -> Error {
    let message = format_args!(
        "{storage} is incomplete: {evidence}; finish copying it, or if the rest is lost, run \
         `rekindle rollback --repair`"
    );
    Error::new(ErrorKind::Incomplete, message)
}
