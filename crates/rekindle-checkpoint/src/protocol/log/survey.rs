//! Finds the end of the log, and proves that it is the end.

use std::{collections::BTreeSet, io};

use rekindle_runtime::warn;

use super::{History, chain, misplaced, unfinished};
use crate::{
    Error, ErrorKind, Result,
    base::threads,
    format::{CHECKPOINTS, Id, LOG, POINTER, Pointer, Record, sealed},
    protocol::documents::{self, read_record},
    storage::Storage,
};

/// The file by which a store of syvain-training-utils is known.
const PREDECESSOR: &str = "checkpoint-manifest-v1.json";

pub fn write_pointer(storage: &Storage, record: &Record) -> Result<()> {
    let pointer = sealed::seal(&Pointer::to(record))?;
    let replaced = storage.backend.replace(POINTER, &pointer.bytes);
    replaced.map_err(|error| storage.failed("write", POINTER, error))
}

pub fn read_pointer(storage: &Storage) -> Result<Option<Pointer>> {
    match documents::read::<Pointer>(storage, POINTER) {
        Ok(found) => Ok(found.map(|(_, pointer)| pointer)),
        // It is not synced, so a power cut may spoil it.
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(None),
        Err(error) => Err(error),
    }
}

/// Everything that tells how long the log should be.
pub struct Survey {
    pub pointer: Option<Pointer>,
    pub directories: Vec<Id>,
    pub records: BTreeSet<u64>,
    /// While a copy into the store is unfinished, the last record from before it.
    pub complete_to: Option<u64>,
}

impl Survey {
    pub fn take(storage: &Storage) -> Result<Self> {
        // A live writer only lengthens the log, so with the log listed last it never looks cut.
        let pointer = read_pointer(storage)?;
        let directories = directories(storage)?;
        let records = records(storage, None)?;
        if records.is_empty() {
            misplaced::check(storage)?;
        }
        let complete_to = unfinished::complete_to(storage)?;
        Ok(Self { pointer, directories, records, complete_to })
    }

    /// [`take`](Self::take), without what an unfinished copy has added.
    pub fn of_complete_part(storage: &Storage) -> Result<Self> {
        let mut survey = Self::take(storage)?;
        match survey.complete_to {
            None => {}
            Some(0) => return Err(unfinished::refusal(storage)),
            Some(end) => {
                survey.pointer.take_if(|pointer| pointer.seq > end);
                survey.directories.retain(|id| id.seq < end);
                survey.records.retain(|seq| *seq < end);
                survey.records.insert(end);
            }
        }
        Ok(survey)
    }

    /// A checkpoint that is whole, but that the log ends just before. That is what a kill at the
    /// last moment leaves, and also what a second copy leaves if it stops before the log.
    pub fn warn_of_uncommitted(&self, storage: &Storage, last: &Record) {
        for id in self.directories.iter().filter(|id| last.precedes(**id)) {
            if let Ok(Some(_)) = storage.size(&id.manifest_key()) {
                warn(format_args!(
                    "{} was written but is not committed: its save was killed or is still under way, \
                     or this store is a copy that has not finished. It is kept until the run has \
                     reached step {}, and `rekindle rollback --repair` would add it to the log",
                    storage.locate(&id.directory()),
                    id.step
                ));
            }
        }
    }

    /// The last record, once it is clear that no part of the log is missing.
    pub fn last_record(&self, storage: &Storage) -> Result<Option<Record>> {
        let end = self.records.last().copied().unwrap_or(0);
        self.require_nothing_after(storage, end)?;
        let mut last = None;
        if end > 0 {
            let record = require(storage, end)?;
            for seq in record.whole_since..end {
                // A listing is not a snapshot, so only a direct read proves a gap.
                if !self.records.contains(&seq) {
                    require(storage, seq)?;
                }
            }
            chain::check_ends(storage, &record, self.pointer.as_ref())?;
            last = Some(record);
        }
        let has_head = last.as_ref().is_some_and(|record| record.head.is_some());
        if !has_head && storage.size(PREDECESSOR)?.is_some() {
            let message = format_args!(
                "{storage} holds a checkpoint of syvain-training-utils; bring it into a new store \
                 with `rekindle import`, or choose another location"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(last)
    }

    /// Fails if anything in the store shows that the log has been longer than `end` records.
    fn require_nothing_after(&self, storage: &Storage, end: u64) -> Result<()> {
        let cut = |evidence: String| {
            incomplete(storage, format_args!("{evidence}, but {} is missing", Record::key(end + 1)))
        };
        if let Some(Pointer { seq, .. }) = self.pointer
            && seq > end
        {
            return Err(cut(format!("{POINTER} speaks of record {seq}")));
        }
        for id in &self.directories {
            if id.seq > end || (id.seq == end && may_lack_its_commit(storage, *id)?) {
                return Err(cut(format!("{} was saved after record {}", id.directory(), id.seq)));
            }
        }
        Ok(())
    }
}

/// A finished upload might only have been killed before its commit. But its writer had written the
/// pointer, so without one the store is a copy.
fn may_lack_its_commit(storage: &Storage, id: Id) -> Result<bool> {
    if storage.size(POINTER)?.is_some() {
        return Ok(false);
    }
    Ok(storage.size(&id.manifest_key())?.is_some())
}

/// The last record, for a reader. Where the pointer is sound, this takes one short listing.
pub fn last_record(storage: &Storage) -> Result<Option<Record>> {
    if let Ok(Some(pointer)) = read_pointer(storage)
        && let Some(&end) = records(storage, Some(pointer.seq.saturating_sub(1)))?.last()
        && end >= pointer.seq
        // A copy writes the pointer after its last record.
        && (end == pointer.seq || unfinished::complete_to(storage)?.is_none())
        && let record @ Record { head: Some(_), .. } = require(storage, end)?
    {
        let is_as_expected =
            end == pointer.seq && Pointer::to(&record).checkpoint_key == pointer.checkpoint_key;
        if !is_as_expected {
            chain::check_ends(storage, &record, Some(&pointer))?;
        }
        return Ok(Some(record));
    }
    Survey::of_complete_part(storage)?.last_record(storage)
}

/// The history, for a reader.
pub fn history(storage: &Storage) -> Result<History> {
    replay(storage, last_record(storage)?)
}

/// Rebuilds the list of retained checkpoints as of `last`.
pub fn replay(storage: &Storage, last: Option<Record>) -> Result<History> {
    let mut history = History::default();
    let Some(last) = last else { return Ok(history) };
    let seqs = Vec::from_iter(last.listed_at..last.seq);
    let earlier = threads::map(storage.profile().readers, &seqs, |seq, _| require(storage, *seq))?;
    for record in earlier.into_iter().chain([last]) {
        if history.last.seq > 0 {
            chain::check_link(storage, &history.last, &record)?;
        }
        history.apply(record);
    }
    Ok(history)
}

/// Reads every record that has to be there, and returns the damage found.
pub fn check_records(storage: &Storage, last: &Record) -> Result<Vec<Error>> {
    let seqs = Vec::from_iter(last.whole_since..last.seq);
    let check = |seq: &u64, _: &mut _| match require(storage, *seq) {
        Ok(_) => Ok(None),
        Err(error) if error.is_damage() => Ok(Some(error)),
        Err(error) => Err(error),
    };
    let damage = threads::map(storage.profile().readers, &seqs, check)?;
    let mut damage = Vec::from_iter(damage.into_iter().flatten());
    match chain::check_links(storage, last.whole_since..last.seq, last) {
        Err(error) if error.is_damage() => damage.push(error),
        checked => checked?,
    }
    Ok(damage)
}

/// Whether this is a store, and not a file or some other folder.
pub fn has_log(storage: &Storage) -> Result<bool> {
    match storage.backend.list(LOG, None) {
        Ok(names) => Ok(names.iter().any(|name| Record::seq_of(name).is_some())),
        Err(error) => match error.kind() {
            io::ErrorKind::NotADirectory | io::ErrorKind::NotFound => Ok(false),
            io::ErrorKind::PermissionDenied => {
                warn(format_args!("{storage} is passed over: {error}"));
                Ok(false)
            }
            _ => Err(storage.failed("list", "", error)),
        },
    }
}

pub fn directories(storage: &Storage) -> Result<Vec<Id>> {
    Ok(storage.list(CHECKPOINTS, None)?.iter().filter_map(|name| name.parse().ok()).collect())
}

pub fn records(storage: &Storage, after: Option<u64>) -> Result<BTreeSet<u64>> {
    let names = storage.list(LOG, after.map(Record::name).as_deref())?;
    Ok(names.iter().filter_map(|name| Record::seq_of(name)).collect())
}

fn require(storage: &Storage, seq: u64) -> Result<Record> {
    let missing = || incomplete(storage, format_args!("{} is missing", Record::key(seq)));
    read_record(storage, seq)?.ok_or_else(missing)
}

fn incomplete(storage: &Storage, evidence: impl std::fmt::Display) -> Error {
    let message = format_args!(
        "{storage} is incomplete: {evidence}; finish copying it, or if the rest is lost, run \
         `rekindle rollback --repair`"
    );
    Error::new(ErrorKind::Incomplete, message)
}
