//! Copies the log, byte for byte, onto a beginning of the same log.

use std::{collections::BTreeSet, fmt};

use crate::{
    Damage, Error, Result,
    base::threads,
    format::{LOG, Record, sealed::Document},
    protocol::{
        documents,
        log::{Log, chain, survey, unfinished},
    },
    storage::Storage,
};

const REPAIR: &str = "`rekindle rollback --repair` on the source makes that record needless";

/// The numbers of the records that `to` has, once it is clear that they are the first of `log`.
pub fn present(to: &Storage, log: &Log) -> Result<BTreeSet<u64>> {
    let present = survey::records(to, None)?;
    let from = log.storage();
    if let Some(&end) = present.last().filter(|end| **end > log.history().last.seq) {
        return Err(not_a_copy(from, to, end));
    }
    for &seq in present.iter().rev() {
        let Some(found) = chain::read_if_sound(to, seq)? else { continue };
        if let Some(original) = chain::read_if_sound(from, seq)? {
            return if original.hash == found.hash {
                Ok(present)
            } else {
                Err(not_a_copy(from, to, seq))
            };
        }
        // The source has lost this one, so the next has to fit it, and an earlier one decides.
        if chain::read_if_sound(from, seq + 1)?.is_some_and(|next| !next.follows(&found)) {
            return Err(not_a_copy(from, to, seq));
        }
    }
    let is_empty = present.is_empty() && survey::directories(to)?.is_empty();
    if is_empty || (present.is_empty() && unfinished::complete_to(to)?.is_some()) {
        return Ok(present);
    }
    Err(refusal(from, to, "it holds checkpoints, and no log that tells whose"))
}

/// Adds the records that `to` lacks and, unless `is_quick`, replaces those that are damaged there.
/// An old one that is damaged in the source is copied as it is, and returned.
pub fn copy(
    log: &Log,
    to: &Storage,
    present: &BTreeSet<u64>,
    is_quick: bool,
) -> Result<Vec<Damage>> {
    let from = log.storage();
    let last = &log.history().last;
    // Those before a repair may be missing.
    let mut seqs = survey::records(from, None)?;
    seqs.extend(last.whole_since..=last.seq);
    seqs.retain(|seq| *seq <= last.seq && !(is_quick && present.contains(seq)));
    let (old, new): (Vec<u64>, Vec<u64>) =
        seqs.iter().partition(|seq| Some(*seq) <= present.last());

    let copy_one = |&seq: &u64, _: &mut _| {
        let key = Record::key(seq);
        let is_present = present.contains(&seq);
        if is_present && chain::read_if_sound(to, seq)?.is_some() {
            return Ok(None);
        }
        let is_needed = seq >= last.whole_since;
        let Some(bytes) = from.get(&key, Record::SIZE_LIMIT)? else {
            return if is_needed { Err(from.corrupt(&key, "is missing")) } else { Ok(None) };
        };
        if is_present {
            to.put_atomically(&key, &bytes)?;
        } else {
            create(from, to, seq, &bytes)?;
        }
        let flaw = documents::parse::<Record>(from, &key, &bytes).err().filter(|_| is_needed);
        flaw.map(|error| Damage::of(None, error.advise(REPAIR))).transpose()
    };
    // The first new one goes alone: if a writer has taken its number, no other may follow.
    let (first, rest) = new.split_at(new.len().min(1));
    let mut damage = Vec::new();
    for seqs in [&old, first, rest] {
        damage.extend(threads::map(to.profile().writers, seqs, copy_one)?.into_iter().flatten());
    }
    to.sync_directory(LOG)?;

    log.require_same_store()?;
    if chain::read_if_sound(to, last.seq)?.is_none_or(|copied| copied.hash != last.hash) {
        return Err(
            to.corrupt(&Record::key(last.seq), "is not as it was written; check that store")
        );
    }
    let checked_from = if is_quick { present.last().copied().unwrap_or(0) } else { 0 };
    chain::check_links(to, checked_from.max(last.whole_since)..last.seq, last)?;
    Ok(damage)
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

pub fn refusal(from: &Storage, to: &Storage, reason: impl fmt::Display) -> Error {
    Error::invalid(format_args!("{to} is not a copy of {from}: {reason}; copy to a new place"))
}
