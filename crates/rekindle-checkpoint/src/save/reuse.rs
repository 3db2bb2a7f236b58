//! Finds the tensors whose bytes the head already holds.

use std::{
    collections::{BTreeMap, HashMap},
    ops::ControlFlow,
};

use candle_core::DType;

use super::{Blob, Capture, Rules};
use crate::{
    Result,
    format::{
        Hash, Manifest,
        manifest::{CHUNK_SIZE, File, Slice},
    },
    load::Name,
    threads,
};

/// One reused tensor keeps its whole shard alive, so a shard is reused only for at least one part
/// in this many. Below that, writing the tensors again adds under 7% to what changed.
const WORTHWHILE_SHARE: u64 = 16;

/// Bytes that the head names, and that this process has written or verified.
pub struct Reusable<'a> {
    pub(super) files: &'a BTreeMap<String, File>,
    by_name: HashMap<Name<'a>, &'a Slice>,
    by_start: HashMap<(DType, usize, Option<Hash>), Vec<&'a Slice>>,
}

impl<'a> Reusable<'a> {
    pub fn new(
        files: &'a BTreeMap<String, File>,
        slices: impl Iterator<Item = (Name<'a>, DType, &'a Slice)>,
    ) -> Self {
        let mut reusable = Self { files, by_name: HashMap::new(), by_start: HashMap::new() };
        for (name, dtype, slice) in slices {
            reusable.by_name.insert(name, slice);
            let start = (dtype, slice.size, slice.chunks.first().copied());
            reusable.by_start.entry(start).or_default().push(slice);
        }
        reusable
    }

    pub fn all_of(head: &'a Manifest) -> Self {
        let tensors = head.tensors().filter(|_| head.chunk_size == CHUNK_SIZE);
        let slices = tensors.flat_map(|(component, name, tensor)| {
            tensor.slices.iter().map(move |slice| ((component, name), tensor.dtype, slice))
        });
        Self::new(&head.files, slices)
    }

    /// For each of these blobs, the slice that it can point to.
    pub(super) fn find(
        &self,
        capture: &Capture,
        blobs: &[usize],
        rules: Rules,
    ) -> Result<Vec<Option<Slice>>> {
        let search = |blob: &usize, scratch: &mut _| {
            self.search(capture, &capture.blobs[*blob], rules, scratch)
        };
        let mut found = threads::map(threads::cores(), blobs, search)?;
        let mut reused: HashMap<String, u64> = HashMap::new();
        for slice in found.iter().flatten() {
            *reused.entry(slice.file.clone()).or_default() += slice.size as u64;
        }
        for slot in &mut found {
            slot.take_if(|slice| {
                reused[&slice.file] * WORTHWHILE_SHARE < self.files[&slice.file].size
            });
        }
        Ok(found)
    }

    fn search(
        &self,
        capture: &Capture,
        blob: &Blob,
        rules: Rules,
        scratch: &mut Vec<u8>,
    ) -> Result<Option<Slice>> {
        let name = &capture.names[blob.name];
        let own = self
            .by_name
            .get(&(&*name.component, &*name.tensor))
            .filter(|slice| slice.size == blob.size);
        let (mut candidates, mut index) = (Vec::<&Slice>::new(), 0);
        // A tensor that has changed is nearly always found out by its first chunk.
        capture.chunks(blob, scratch, |chunk, hash| {
            if index == 0 {
                let alike =
                    self.by_start.get(&(blob.dtype, blob.size, Some(hash))).into_iter().flatten();
                // Thousands of tensors may start alike, as zeros do; a few are enough to try.
                candidates.extend(own.into_iter().chain(alike.take(8)));
            }
            candidates.retain(|slice| slice.chunks.get(index) == Some(&hash));
            index += 1;
            if candidates.is_empty() {
                return Ok(ControlFlow::Break(()));
            }
            rules.check(capture, blob, chunk).map(ControlFlow::Continue)
        })?;
        Ok(candidates.first().map(|&slice| slice.clone()))
    }
}
