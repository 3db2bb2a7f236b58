//! One rank's share of a save.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use rekindle_runtime::Rank;
use rekindle_state::Placement;
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    format::{
        Hash, Id,
        manifest::{Component, File, Tensor},
    },
    save::{self, Blob, Capture, Reusable, Rules, Written},
    storage::Storage,
    threads,
};

/// What a rank holds, and where it has written the part that fell to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub files: BTreeMap<String, File>,
    /// Without their tensors.
    pub components: BTreeMap<String, Component>,
    pub tensors: Vec<Held>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    pub component: String,
    pub name: String,
    pub placement: Placement,
    pub content: Hash,
    /// As this rank has it. It has no slice if another rank writes it.
    pub tensor: Tensor,
}

impl Part {
    /// The files are durable on return.
    pub fn write(
        storage: &Storage,
        id: Id,
        rank: Rank,
        capture: &Capture,
        rules: Rules,
    ) -> Result<Self> {
        let Written { files, slices } =
            save::write(storage, id, capture, share(capture, rank), rules)?;
        // On a network file system, rank 0's sync would not reach what another machine has written.
        if files.keys().any(|key| key.starts_with(&id.key(""))) {
            storage.sync_directory(&id.directory())?;
        }
        let blobs = Vec::from_iter(capture.blobs.iter().zip(&slices));
        let contents =
            threads::map(threads::cores(), &blobs, |(blob, slice), scratch| match slice {
                Some(slice) => Ok(Hash::of_hashes(&slice.chunks)),
                None => Ok(Hash::of_hashes(&capture.hashes(blob, scratch)?)),
            })?;
        let tensors = capture.names.iter().map(|name| {
            let (Blob { dtype, shape, .. }, slices) =
                (&capture.blobs[name.blob], Vec::from_iter(slices[name.blob].clone()));
            Held {
                component: name.component.clone(),
                name: name.tensor.clone(),
                placement: name.placement,
                content: contents[name.blob],
                tensor: Tensor {
                    dtype: *dtype,
                    shape: shape.clone(),
                    role: name.role,
                    private: false,
                    dim: 0,
                    slices,
                },
            }
        });
        Ok(Self { files, components: capture.components.clone(), tensors: tensors.collect() })
    }

    pub fn reusable(&self) -> Reusable<'_> {
        let slices = self.tensors.iter().flat_map(|Held { component, name, tensor, .. }| {
            tensor.slices.iter().map(move |slice| ((&**component, &**name), tensor.dtype, slice))
        });
        Reusable::new(&self.files, slices)
    }
}

/// The blobs that `rank` writes: all that only it has, and its turn of the replicas. Every rank
/// deals those out alike, the largest first, each to the rank that has the least.
fn share(capture: &Capture, rank: Rank) -> Vec<usize> {
    let is_replica =
        |blob: &usize| capture.names[capture.blobs[*blob].name].placement == Placement::Replicated;
    let (mut replicas, mut own): (Vec<_>, Vec<_>) = (0..capture.blobs.len()).partition(is_replica);
    replicas.sort_by_key(|blob| Reverse(capture.blobs[*blob].size));
    let mut loads = BinaryHeap::from_iter((0..rank.world_size()).map(|rank| Reverse((0, rank))));
    for blob in replicas {
        let mut least = loads.peek_mut().expect("a job has a rank");
        let Reverse((load, writer)) = &mut *least;
        *load += capture.blobs[blob].size;
        own.extend((*writer == rank.index()).then_some(blob));
    }
    own.sort_unstable();
    own
}
