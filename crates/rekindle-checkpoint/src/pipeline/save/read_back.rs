//! Reads back the shards that saves point to, so that damage is found while the right bytes are still
//! in memory.

use std::{collections::BTreeSet, io, ops::Range};

use rekindle_runtime::warn;

use super::{
    Baseline, Capture,
    shards::{Shard, ShardWriter},
};
use crate::{
    Result,
    base::{progress::Meter, threads},
    format::{
        Hash,
        manifest::{CHUNK_SIZE, Slice},
    },
    storage::Storage,
};

/// A save reads back as many bytes as it writes, and at least this many.
const SMALLEST_SHARE: u64 = 64 << 20;

/// How far the reading has come, and what it has found.
#[derive(Default)]
pub struct ReadBack {
    /// The file and the offset of the last piece that was read. The next save goes on after it.
    cursor: (String, u64),
    /// The shards that nothing may point to.
    damaged: BTreeSet<String>,
}

/// Bytes of a shard that have a hash of their own.
struct Piece<'a> {
    file: &'a str,
    range: Range<u64>,
    hash: Hash,
}

impl ReadBack {
    /// Reads the next share of `slices`, for a save that writes `bytes_written`.
    pub(super) fn check_share<'a>(
        &mut self,
        storage: &Storage,
        baseline: &'a Baseline,
        slices: impl Iterator<Item = &'a Slice>,
        bytes_written: u64,
    ) -> Result<()> {
        let mut pieces = pieces_of(baseline, slices);
        let cursor = (self.cursor.0.as_str(), self.cursor.1);
        let done_count = pieces.partition_point(|piece| piece.position() <= cursor);
        pieces.rotate_left(done_count);

        let shares =
            rekindle_device::batches(&pieces, bytes_written.max(SMALLEST_SHARE), Piece::size);
        let Some(share @ [.., last]) = shares.first().copied() else { return Ok(()) };
        self.check(storage, share)?;
        self.cursor = (last.file.to_owned(), last.range.start);
        Ok(())
    }

    /// Reads all of `slices`, unless `should_give_up`, and mends what it can. Returns whether all that
    /// it has read is sound now.
    pub fn check_all<'a>(
        &mut self,
        storage: &Storage,
        baseline: &'a Baseline,
        slices: impl Iterator<Item = &'a Slice>,
        capture: &Capture,
        should_give_up: impl Fn() -> bool,
    ) -> Result<bool> {
        let pieces = pieces_of(baseline, slices);
        for share in rekindle_device::batches(&pieces, 4 * SMALLEST_SHARE, Piece::size) {
            if should_give_up() {
                break;
            }
            self.check(storage, share)?;
        }
        let is_sound =
            |damaged: &BTreeSet<String>| pieces.iter().all(|piece| !damaged.contains(piece.file));
        if !is_sound(&self.damaged) {
            let blobs = Vec::from_iter(0..capture.blobs.len());
            self.mend(storage, baseline, capture, &baseline.find(storage, capture, &blobs, true)?);
        }
        Ok(is_sound(&self.damaged))
    }

    /// Writes each damaged shard anew, in its place, if memory still holds all its tensors. That also
    /// mends the older checkpoints. `found` are the blobs that have not changed, with their slices.
    pub(super) fn mend(
        &mut self,
        storage: &Storage,
        baseline: &Baseline,
        capture: &Capture,
        found: &[(usize, &Slice)],
    ) {
        // These bytes have been saved before, whatever they are.
        let writer =
            ShardWriter { storage, capture, allow_non_finite: true, meter: Meter::silent() };
        self.damaged.retain(|key| {
            let mut held = Vec::from_iter(found.iter().filter(|(_, slice)| slice.file == *key));
            held.sort_by_key(|(_, slice)| slice.offset);
            held.dedup_by_key(|(_, slice)| slice.offset);
            let Some((_, first)) = held.first() else { return true };

            let blobs = held.iter().map(|(blob, _)| *blob).collect();
            let rewritten = writer.rewrite(&Shard { key: key.clone(), blobs }, baseline.file_of(first));
            let shard = storage.locate(key);
            match &rewritten {
                Ok(()) => warn(format_args!(
                    "{shard} was damaged, and has been written again from memory; check the disk"
                )),
                Err(error) => warn(format_args!(
                    "{shard} is damaged, so its tensors go into a new shard; older checkpoints that \
                     need it stay damaged, since it cannot be mended: {error}"
                )),
            }
            rewritten.is_err()
        });
    }

    pub(super) fn is_damaged(&self, key: &str) -> bool {
        self.damaged.contains(key)
    }

    fn check(&mut self, storage: &Storage, pieces: &[Piece]) -> Result<()> {
        let profile = storage.profile();
        let mut spans = Vec::new();
        for adjacent in pieces.chunk_by(Piece::is_followed_by) {
            spans.extend(rekindle_device::batches(adjacent, profile.read_size, Piece::size));
        }
        let verdicts = threads::map(profile.readers, &spans, |span, scratch| {
            is_sound(storage, span, scratch)
        })?;
        for (span, is_sound) in spans.into_iter().zip(verdicts) {
            if !is_sound {
                self.damaged.insert(span[0].file.to_owned());
            }
        }
        Ok(())
    }
}

impl<'a> Piece<'a> {
    fn position(&self) -> (&'a str, u64) {
        (self.file, self.range.start)
    }

    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        self.file == next.file && self.range.end == next.range.start
    }
}

/// The chunks of `slices` and the headers of their files, in the order of the files.
fn pieces_of<'a>(
    baseline: &'a Baseline,
    slices: impl Iterator<Item = &'a Slice>,
) -> Vec<Piece<'a>> {
    let mut pieces = Vec::new();
    for slice in slices {
        let file = baseline.file_of(slice);
        pieces.push(Piece { file: &slice.file, range: 0..file.header_size, hash: file.header });
        let end = slice.offset + slice.size as u64;
        for (start, &hash) in (slice.offset..end).step_by(CHUNK_SIZE).zip(&slice.chunks) {
            let range = start..end.min(start + CHUNK_SIZE as u64);
            pieces.push(Piece { file: &slice.file, range, hash });
        }
    }
    pieces.sort_by_key(Piece::position);
    pieces.dedup_by_key(|piece| piece.position());
    pieces
}

/// A span that fails twice while its store answers, as at a bad sector, counts as damaged.
fn is_sound(storage: &Storage, span: &[Piece], scratch: &mut Vec<u8>) -> Result<bool> {
    if let Ok(is_sound) = has_its_hashes(storage, span, scratch) {
        return Ok(is_sound);
    }
    storage.size(span[0].file)?;
    let second_try = has_its_hashes(storage, span, scratch);
    if second_try.is_err() {
        storage.size(span[0].file)?;
    }
    Ok(second_try.unwrap_or(false))
}

fn has_its_hashes(storage: &Storage, span: &[Piece], scratch: &mut Vec<u8>) -> io::Result<bool> {
    let range = span[0].range.start..span[span.len() - 1].range.end;
    let mut reader = storage.backend.read(span[0].file, range)?;
    for piece in span {
        if Hash::of_next(&mut reader, piece.size() as usize, scratch)? != piece.hash {
            return Ok(false);
        }
    }
    Ok(true)
}
