//! Checks that a log's records are those of one run.
//!
//! Every store numbers its records from 1. So if a tool copies one store over another, the result has
//! no gap, and only the hash that each record holds of the one before shows the seam.

use std::ops::Range;

use crate::{
    Error, ErrorKind, Result,
    base::threads,
    format::{Pointer, Record},
    protocol::documents::read_record,
    storage::Storage,
};

/// How many records are held in memory at a time.
const BATCH_SIZE: usize = 256;

/// Looks for a seam where copying leaves one, which takes a few requests.
///
/// A copy overwrites the first records, and leaves the rest if the other log was longer; or it keeps
/// the records that are there, and adds to them. Either way, the last record is from another log than
/// the first. Between two copies of one store that have both gone on, the pointer marks the seam.
pub fn check_ends(storage: &Storage, last: &Record, pointer: Option<&Pointer>) -> Result<()> {
    if last.whole_since < last.seq
        && let Some(first) = read_if_sound(storage, last.whole_since)?
        && first.first_nonce != last.first_nonce
    {
        return Err(mixed(storage, first.seq, last.seq));
    }
    let pointed_at = match pointer.filter(|pointer| pointer.seq >= last.whole_since) {
        Some(pointer) if is_pointed_at(storage, pointer, last)? => pointer.seq,
        // The pointer is only a hint, so a wrong one proves nothing by itself.
        _ => last.whole_since,
    };
    check_links(storage, pointed_at..last.seq, last)
}

/// Checks each record in `seqs` against the next. `last` is the one that follows them all. Records
/// that are damaged or missing are passed over.
pub fn check_links(storage: &Storage, seqs: Range<u64>, last: &Record) -> Result<()> {
    let mut before = None;
    for batch in Vec::from_iter(seqs).chunks(BATCH_SIZE) {
        let read = |seq: &u64, _: &mut _| read_if_sound(storage, *seq);
        for record in threads::map(storage.profile().readers, batch, read)? {
            if let (Some(before), Some(record)) = (&before, &record) {
                check_link(storage, before, record)?;
            }
            before = record;
        }
    }
    before.map_or(Ok(()), |before| check_link(storage, &before, last))
}

pub fn check_link(storage: &Storage, before: &Record, record: &Record) -> Result<()> {
    if record.follows(before) { Ok(()) } else { Err(mixed(storage, before.seq, record.seq)) }
}

fn is_pointed_at(storage: &Storage, pointer: &Pointer, last: &Record) -> Result<bool> {
    let names_head_of =
        |record: &Record| Pointer::to(record).checkpoint_key == pointer.checkpoint_key;
    if pointer.seq == last.seq {
        return Ok(names_head_of(last));
    }
    Ok(read_if_sound(storage, pointer.seq)?.as_ref().is_some_and(names_head_of))
}

/// `None` if the record is missing or damaged.
pub fn read_if_sound(storage: &Storage, seq: u64) -> Result<Option<Record>> {
    match read_record(storage, seq) {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(None),
        read => read,
    }
}

fn mixed(storage: &Storage, earlier: u64, later: u64) -> Error {
    let message = format_args!(
        "{storage} mixes two runs: {} and {} are from different logs, as when one store is copied \
         over another; copy the run that you want to a new place with `rekindle copy`, or keep both \
         here with `rekindle rollback --repair`",
        Record::key(earlier),
        Record::key(later)
    );
    Error::new(ErrorKind::Corrupt, message)
}
