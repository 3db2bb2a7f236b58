//! Finds the tensors whose bytes the head already holds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::ControlFlow,
};

use candle_core::DType;
use rekindle_runtime::warn;
use rekindle_state::Role;

use super::{Blob, Capture, Part};
use crate::{
    Result,
    base::threads,
    format::{
        Hash, Id, Manifest,
        manifest::{CHUNK_SIZE, File, Slice, Tensor},
    },
    storage::Storage,
};

/// One reused tensor keeps its whole shard alive, so a shard is reused only for at least one part
/// in this many. Below that, writing the tensors again adds under 7% to what changed.
const WORTHWHILE_SHARE: u64 = 16;

/// Thousands of tensors may start alike, as zeros do. A few are enough to try.
const LOOKALIKES: usize = 8;

/// Bytes that a checkpoint names, and that this job has written or verified.
pub struct Baseline {
    pub id: Id,
    files: BTreeMap<String, File>,
    slices: Vec<Slice>,
    /// The keys of the files that hold frozen tensors.
    frozen_files: BTreeSet<String>,
    /// Indices into `slices`, by component and tensor.
    by_name: HashMap<(String, String), Vec<usize>>,
    /// Likewise by dtype, size and the hash of the first chunk.
    by_start: HashMap<(DType, usize, Option<Hash>), Vec<usize>>,
}

impl Baseline {
    /// For a checkpoint that has been restored whole.
    pub fn of_manifest(manifest: &Manifest) -> Self {
        let mut baseline = Self::new(manifest.id, &manifest.files);
        if manifest.chunk_size == CHUNK_SIZE {
            for (component, name, tensor) in manifest.tensors() {
                baseline.add(component, name, tensor);
            }
        }
        baseline
    }

    /// For a checkpoint that this rank has written `part` of.
    pub fn of_part(id: Id, part: &Part) -> Self {
        let mut baseline = Self::new(id, &part.files);
        for held in &part.tensors {
            baseline.add(&held.component, &held.name, &held.tensor);
        }
        baseline
    }

    /// Those of `blobs` that need not be written, each with the slice that it can point to.
    pub(super) fn find(
        &self,
        storage: &Storage,
        capture: &Capture,
        blobs: &[usize],
        allow_non_finite: bool,
    ) -> Result<Vec<(usize, &Slice)>> {
        let found = threads::map(threads::cores(), blobs, |&blob, scratch| {
            let slice = self.search(capture, &capture.blobs[blob], allow_non_finite, scratch)?;
            Ok(slice.map(|slice| (blob, slice)))
        })?;
        let mut found = Vec::from_iter(found.into_iter().flatten());

        let mut reused_bytes: BTreeMap<&str, u64> = BTreeMap::new();
        for (_, slice) in &found {
            *reused_bytes.entry(&slice.file).or_default() += slice.size as u64;
        }
        reused_bytes.retain(|key, bytes| *bytes * WORTHWHILE_SHARE >= self.files[*key].size);
        let usable = self.still_stored(storage, &Vec::from_iter(reused_bytes.into_keys()))?;
        found.retain(|(_, slice)| usable.contains(slice.file.as_str()));
        Ok(found)
    }

    /// The slices that the checkpoint has taken over from older ones and, `with_frozen`, those that
    /// later ones would take over from it.
    pub fn shared_slices(&self, with_frozen: bool) -> impl Iterator<Item = &Slice> {
        let own_directory = self.id.key("");
        self.slices.iter().filter(move |slice| {
            let is_reused = !slice.file.starts_with(&own_directory);
            is_reused || (with_frozen && self.frozen_files.contains(&slice.file))
        })
    }

    pub(super) fn file_of(&self, slice: &Slice) -> &File {
        &self.files[&slice.file]
    }

    fn new(id: Id, files: &BTreeMap<String, File>) -> Self {
        Self {
            id,
            files: files.clone(),
            slices: Vec::new(),
            frozen_files: BTreeSet::new(),
            by_name: HashMap::new(),
            by_start: HashMap::new(),
        }
    }

    fn add(&mut self, component: &str, name: &str, tensor: &Tensor) {
        for slice in &tensor.slices {
            let index = self.slices.len();
            self.slices.push(slice.clone());
            if tensor.role == Role::Frozen && !self.frozen_files.contains(&slice.file) {
                self.frozen_files.insert(slice.file.clone());
            }
            self.by_name.entry((component.into(), name.into())).or_default().push(index);
            let start = (tensor.dtype.into(), slice.size, slice.chunks.first().copied());
            self.by_start.entry(start).or_default().push(index);
        }
    }

    /// A shard may lie in the directory of a checkpoint that was dropped long ago, which looks
    /// safe to delete by hand.
    fn still_stored<'a>(&self, storage: &Storage, keys: &[&'a str]) -> Result<BTreeSet<&'a str>> {
        let sizes = threads::map(storage.profile().readers, keys, |key, _| storage.size(key))?;
        let mut stored = BTreeSet::new();
        for (&key, size) in keys.iter().zip(sizes) {
            if size == Some(self.files[key].size) {
                stored.insert(key);
            } else {
                warn(format_args!(
                    "{} is missing or has changed in size, so its tensors are written again; older \
                     checkpoints that need it are damaged",
                    storage.locate(key)
                ));
            }
        }
        Ok(stored)
    }

    fn search(
        &self,
        capture: &Capture,
        blob: &Blob,
        allow_non_finite: bool,
        scratch: &mut Vec<u8>,
    ) -> Result<Option<&Slice>> {
        let mut candidates = Vec::new();
        let mut index = 0;
        // A tensor that has changed is nearly always found out by its first chunk.
        capture.chunks(blob, scratch, |chunk, hash| {
            if index == 0 {
                candidates = self.candidates(capture, blob, hash);
            }
            candidates.retain(|slice| slice.chunks.get(index) == Some(&hash));
            index += 1;
            if candidates.is_empty() {
                return Ok(ControlFlow::Break(()));
            }
            if !allow_non_finite {
                capture.require_finite(blob, chunk)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(candidates.first().copied())
    }

    /// The blob's own former slices come first, so that it stays in the shard that it was in.
    fn candidates(&self, capture: &Capture, blob: &Blob, first_chunk: Hash) -> Vec<&Slice> {
        let name = &capture.names[blob.name];
        let own = self.by_name.get(&(name.component.clone(), name.tensor.clone()));
        let alike = self.by_start.get(&(blob.dtype, blob.size, Some(first_chunk)));
        let indices = own.into_iter().flatten().chain(alike.into_iter().flatten().take(LOOKALIKES));
        indices.map(|index| &self.slices[*index]).filter(|slice| slice.size == blob.size).collect()
    }
}
