//! Copies the log, byte for byte, onto a beginning of the same log.

use std::{collections::BTreeSet, fmt};

use crate::{
    Error, Result,
    base::threads,
    format::{LOG, Record, sealed::Document},
    protocol::{
        documents,
        log::{Log, chain, survey, unfinished},
    },
    storage::Storage,
};

/// The numbers of the records that `to` has, once it is clear that they are the first of `log`.
pub fn present(to: &Storage, log: &Log) -> Result<BTreeSet<u64>> {
    let present = survey::records(to, None)?;
    let from = log.storage();
    for &seq in present.iter().rev() {
        let Some(found) = chain::read_if_sound(to, seq)? else { continue };
        let original = chain::read_if_sound(from, seq)?;
        let is_same = original.is_some_and(|original| original.hash == found.hash);
        if !is_same || present.last() > Some(&log.history().last.seq) {
            return Err(not_a_copy(from, to, seq));
        }
        return Ok(present);
    }
    let is_empty = present.is_empty() && survey::directories(to)?.is_empty();
    if is_empty || unfinished::complete_to(to)?.is_some() {
        return Ok(present);
    }
    Err(refusal(from, to, "it holds checkpoints, and no log that tells whose"))
}

/// Marks `to` as an unfinished copy, unless a writer has added to the records that were `present`.
pub fn begin_update(from: &Storage, to: &Storage, present: &BTreeSet<u64>) -> Result<()> {
    let complete_to = match Log::read(to) {
        Ok(log) => log.history().last.seq,
        // Another tool has left it unfinished.
        Err(error) if error.is_damage() => 0,
        Err(error) => return Err(error),
    };
    if complete_to > present.last().copied().unwrap_or(0) {
        return Err(refusal(from, to, "something else is writing to it"));
    }
    unfinished::begin(to, complete_to)
}

/// Adds the records that `to` lacks and, unless `is_quick`, replaces those that are damaged there.
pub fn copy(log: &Log, to: &Storage, present: &BTreeSet<u64>, is_quick: bool) -> Result<()> {
    let from = log.storage();
    let last = &log.history().last;
    // Those before a repair may be missing.
    let mut seqs = survey::records(from, None)?;
    seqs.extend(last.whole_since..=last.seq);
    seqs.retain(|seq| *seq <= last.seq && !(is_quick && present.contains(seq)));
    let (old, new): (Vec<u64>, Vec<u64>) =
        seqs.iter().partition(|seq| Some(*seq) <= present.last());

    let copy_one = |&seq: &u64, _: &mut _| {
        let is_present = present.contains(&seq);
        if is_present && chain::read_if_sound(to, seq)?.is_some() {
            return Ok(());
        }
        match fetch(from, seq) {
            Ok(bytes) if is_present => to.put_atomically(&Record::key(seq), &bytes),
            Ok(bytes) => create(from, to, seq, &bytes),
            Err(error) if error.is_damage() && seq < last.whole_since => Ok(()),
            Err(error) => Err(error),
        }
    };
    // The first new one goes alone: if a writer has taken its number, no other may follow.
    let (first, rest) = new.split_at(new.len().min(1));
    for seqs in [&old, first, rest] {
        threads::map(to.profile().writers, seqs, copy_one)?;
    }
    to.sync_directory(LOG)?;

    log.require_same_store()?;
    let checked_from = if is_quick { present.last().copied().unwrap_or(0) } else { 0 };
    chain::check_links(to, checked_from.max(last.whole_since)..last.seq, last)
}

/// A record's bytes, if it is sound.
fn fetch(storage: &Storage, seq: u64) -> Result<Vec<u8>> {
    let key = Record::key(seq);
    let bytes = storage.get(&key, Record::SIZE_LIMIT)?;
    let bytes = bytes.ok_or_else(|| storage.corrupt(&key, "is missing"))?;
    let (_, record) = documents::parse::<Record>(storage, &key, &bytes)?;
    if !record.belongs_at(seq) {
        return Err(storage.corrupt(&key, "does not belong at this place in the log"));
    }
    Ok(bytes)
}

fn create(from: &Storage, to: &Storage, seq: u64, bytes: &[u8]) -> Result<()> {
    let key = Record::key(seq);
    let Err(error) = to.backend.create(&key, bytes) else { return Ok(()) };
    // The reply may have been lost, or another copy may have been quicker.
    match to.get(&key, Record::SIZE_LIMIT)? {
        Some(found) if found == bytes => Ok(()),
        Some(_) => {
            // A writer has taken the store over, and the marker would hide its records.
            unfinished::end(to)?;
            Err(not_a_copy(from, to, seq))
        }
        None => Err(to.failed("write", &key, error)),
    }
}

fn not_a_copy(from: &Storage, to: &Storage, seq: u64) -> Error {
    let reason = format_args!(
        "its {} is not the source's, so it holds another run, or has gone on by itself",
        Record::key(seq)
    );
    refusal(from, to, reason)
}

fn refusal(from: &Storage, to: &Storage, reason: impl fmt::Display) -> Error {
    Error::invalid(format_args!("{to} is not a copy of {from}: {reason}; copy to a new place"))
}
