//! Finds the tensors whose bytes the head already holds.

use std::{collections::HashMap, ops::ControlFlow};

use super::{Blob, Capture, Rules};
use crate::{
    Result,
    format::{
        Manifest,
        manifest::{CHUNK_SIZE, Slice},
    },
    threads,
};

/// One reused tensor keeps its whole shard alive, so a shard is reused only for at least one part
/// in this many. Below that, writing the tensors again adds under 7% to what changed.
const WORTHWHILE_SHARE: u64 = 16;

/// For each blob, the slice of `head` that it can point to.
pub fn find(capture: &Capture, head: &Manifest, rules: Rules) -> Result<Vec<Option<Slice>>> {
    let mut by_start: HashMap<_, Vec<&Slice>> = HashMap::new();
    for (_, _, tensor) in head.tensors().filter(|_| head.chunk_size == CHUNK_SIZE) {
        for slice in &tensor.slices {
            by_start
                .entry((tensor.dtype, slice.size, slice.chunks.first().copied()))
                .or_default()
                .push(slice);
        }
    }
    let search = |blob: &Blob, scratch: &mut Vec<u8>| {
        let name = &capture.names[blob.name];
        let own =
            head.tensor(&name.component, &name.tensor).map_or(&[][..], |tensor| &tensor.slices);
        let (mut candidates, mut index) = (Vec::<&Slice>::new(), 0);
        // A tensor that has changed is nearly always found out by its first chunk.
        capture.chunks(blob, scratch, |chunk, hash| {
            if index == 0 {
                let alike =
                    by_start.get(&(blob.dtype, blob.size, Some(hash))).into_iter().flatten();
                // Thousands of tensors may start alike, as zeros do; a few are enough to try.
                candidates.extend(
                    own.iter()
                        .filter(|slice| slice.size == blob.size)
                        .chain(alike.copied().take(8)),
                );
            }
            candidates.retain(|slice| slice.chunks.get(index) == Some(&hash));
            index += 1;
            if candidates.is_empty() {
                return Ok(ControlFlow::Break(()));
            }
            rules.check(capture, blob, chunk).map(ControlFlow::Continue)
        })?;
        Ok(candidates.first().map(|&slice| slice.clone()))
    };
    let mut found = threads::map(threads::cores(), &capture.blobs, search)?;

    let mut reused: HashMap<String, u64> = HashMap::new();
    for slice in found.iter().flatten() {
        *reused.entry(slice.file.clone()).or_default() += slice.size as u64;
    }
    for slot in &mut found {
        slot.take_if(|slice| reused[&slice.file] * WORTHWHILE_SHARE < head.files[&slice.file].size);
    }
    Ok(found)
}
