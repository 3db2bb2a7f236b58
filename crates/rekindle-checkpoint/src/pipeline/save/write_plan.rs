//! Decides which bytes one rank writes and which it points to, and writes them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use rekindle_runtime::Rank;
use rekindle_state::Placement;

use super::{
    Baseline, Capture, ReadBack,
    part::{Part, RankTensor},
    shards::{self, ShardWriter},
};
use crate::{
    Result,
    base::threads,
    format::{
        Hash, Id,
        manifest::{File, Slice, Tensor},
    },
    storage::Storage,
};

/// What a rank is going to write. It is settled first, so that a retry writes the same files.
pub struct WritePlan<'a> {
    capture: &'a Capture,
    rank: Rank,
    allow_non_finite: bool,
    /// The blobs that go into new shards.
    new: Vec<usize>,
    /// For each blob of the capture, the slice of an older shard that holds it already.
    reused: Vec<Option<Slice>>,
    reused_files: BTreeMap<String, File>,
}

impl<'a> WritePlan<'a> {
    pub fn new(
        storage: &Storage,
        capture: &'a Capture,
        rank: Rank,
        baseline: Option<&Baseline>,
        read_back: &mut ReadBack,
        allow_non_finite: bool,
    ) -> Result<Self> {
        let mut new = share_of(capture, rank);
        let mut reused = vec![None; capture.blobs.len()];
        let mut reused_files = BTreeMap::new();
        if let Some(baseline) = baseline {
            let mut found = baseline.find(storage, capture, &new, allow_non_finite)?;
            let found_size: u64 = found.iter().map(|(_, slice)| slice.size as u64).sum();
            let slices = found.iter().map(|(_, slice)| *slice);
            read_back.check_share(
                storage,
                baseline,
                slices,
                size_of(capture, &new) - found_size,
            )?;
            read_back.mend(storage, baseline, capture, &found);
            found.retain(|(_, slice)| !read_back.is_damaged(&slice.file));
            for (blob, slice) in found {
                reused_files.insert(slice.file.clone(), baseline.file_of(slice).clone());
                reused[blob] = Some(slice.clone());
            }
            new.retain(|blob| reused[*blob].is_none());
        }
        Ok(Self { capture, rank, allow_non_finite, new, reused, reused_files })
    }

    /// Writes the new shards into the directory of attempt `id`.
    pub fn execute(&self, storage: &Storage, id: Id) -> Result<Part> {
        let capture = self.capture;
        let meter = storage.write_meter(size_of(capture, &self.new));
        let writer =
            ShardWriter { storage, capture, allow_non_finite: self.allow_non_finite, meter };
        let shards = shards::lay_out(id, self.rank.index(), capture, &self.new);
        let workers = if capture.is_lazy() { 1 } else { storage.profile().writers };
        let written =
            threads::map(workers, &shards, |shard, scratch| writer.write(shard, scratch))?;
        // Rank 0 syncs the directory with the manifest. On a network file system, that would not
        // reach what another machine has written.
        if self.rank.index() > 0 && !shards.is_empty() {
            storage.sync_directory(&id.directory())?;
        }

        let mut files = self.reused_files.clone();
        let mut slices = self.reused.clone();
        for (shard, (file, placed)) in shards.into_iter().zip(written) {
            files.insert(shard.key, file);
            for (blob, slice) in shard.blobs.into_iter().zip(placed) {
                slices[blob] = Some(slice);
            }
        }
        Ok(Part {
            ranks: capture.world_size.max(1),
            files,
            components: capture.components.clone(),
            tensors: describe_tensors(capture, &slices)?,
        })
    }
}

fn size_of(capture: &Capture, blobs: &[usize]) -> u64 {
    blobs.iter().map(|blob| capture.blobs[*blob].size as u64).sum()
}

/// `slices` says where each blob is stored, unless that is left to another rank.
fn describe_tensors(capture: &Capture, slices: &[Option<Slice>]) -> Result<Vec<RankTensor>> {
    let blobs = Vec::from_iter(capture.blobs.iter().zip(slices));
    let workers = if slices.contains(&None) { threads::cores() } else { 1 };
    let contents = threads::map(workers, &blobs, |(blob, slice), scratch| match slice {
        Some(slice) => Ok(Hash::of_hashes(&slice.chunks)),
        None => Ok(Hash::of_hashes(&capture.hashes(blob, scratch)?)),
    })?;

    let mut tensors = Vec::new();
    for name in &capture.names {
        let blob = &capture.blobs[name.blob];
        let tensor = Tensor {
            dtype: blob.dtype.try_into()?,
            shape: blob.shape.clone(),
            role: name.role,
            private: false,
            dim: 0,
            slices: Vec::from_iter(slices[name.blob].clone()),
        };
        tensors.push(RankTensor {
            component: name.component.clone(),
            name: name.tensor.clone(),
            placement: name.placement,
            content: contents[name.blob],
            tensor,
        });
    }
    Ok(tensors)
}

/// The blobs that `rank` stores: all that only it has, and its share of the replicas. Every rank
/// deals those out alike, the largest first, each to the rank that has the least.
fn share_of(capture: &Capture, rank: Rank) -> Vec<usize> {
    let is_replica =
        |blob: &usize| capture.names[capture.blobs[*blob].name].placement == Placement::Replicated;
    let (mut replicas, mut own): (Vec<_>, Vec<_>) = (0..capture.blobs.len()).partition(is_replica);
    replicas.sort_by_key(|blob| Reverse(capture.blobs[*blob].size));
    let mut loads = BinaryHeap::from_iter((0..rank.world_size()).map(|rank| Reverse((0, rank))));
    for blob in replicas {
        let mut least = loads.peek_mut().expect("a job has a rank");
        let Reverse((load, writer)) = &mut *least;
        *load += capture.blobs[blob].size;
        if *writer == rank.index() {
            own.push(blob);
        }
    }
    own.sort_unstable();
    own
}
