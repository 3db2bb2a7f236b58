//! From live tensors to shards, and to the part of a manifest that describes them.

mod capture;
mod finite;
mod reuse;
mod snapshot;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
    ops::ControlFlow,
};

pub use capture::{Blob, Capture, Loader, Name, Source};
pub use finite::all_finite;
use rekindle_state::{Placement, Role, raw::whole_dims};
pub use reuse::Reusable;

use crate::{
    Error, Result,
    format::{
        Hash, Id,
        manifest::{Component, File, Slice, Tensor},
        private, shard,
    },
    progress::Meter,
    runs::runs,
    storage::Storage,
    threads,
};

/// Small enough to spread over threads and to send again, large enough to keep files few.
const SHARD_SIZE: u64 = 256 << 20;
const SHARD_TENSORS: usize = 8192;

/// What a save may do.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub allow_non_finite: bool,
    pub reuse: Option<&'a Reusable<'a>>,
    /// The rank whose number the files get.
    pub rank: usize,
}

impl Rules<'_> {
    fn check(self, capture: &Capture, blob: &Blob, chunk: &[u8]) -> Result<()> {
        if self.allow_non_finite { Ok(()) } else { capture.require_finite(blob, chunk) }
    }
}

/// The part of a manifest that says what is stored, and where.
pub struct Contents {
    pub world_size: usize,
    pub files: BTreeMap<String, File>,
    pub components: BTreeMap<String, Component>,
}

impl Contents {
    pub fn new(
        world_size: usize,
        files: BTreeMap<String, File>,
        mut components: BTreeMap<String, Component>,
    ) -> Self {
        if world_size <= 1 {
            private::unmark(&mut components);
        }
        Self { world_size: world_size.max(1), files, components }
    }
}

pub struct Written {
    pub files: BTreeMap<String, File>,
    /// For each blob of the capture, if it was asked for.
    pub slices: Vec<Option<Slice>>,
}

struct Shard {
    key: String,
    blobs: Vec<usize>,
}

/// Writes all of a capture, as a process that is alone does.
pub fn write_all(storage: &Storage, id: Id, capture: &Capture, rules: Rules) -> Result<Contents> {
    let is_part = |name: &&Name| {
        let shape = &capture.blobs[name.blob].shape;
        whole_dims(name.placement, shape) != *shape
    };
    if let Some(Name { component, tensor, .. }) = capture.names.iter().find(is_part) {
        return Err(Error::invalid(format_args!(
            "`{component}:{tensor}` is one rank's slice, which alone is no checkpoint; start the run \
             with `resume_with_ranks`"
        )));
    }
    let Written { files, slices } =
        write(storage, id, capture, (0..capture.blobs.len()).collect(), rules)?;
    let mut components = capture.components.clone();
    for name in &capture.names {
        let Blob { dtype, ref shape, .. } = capture.blobs[name.blob];
        let (private, slices) =
            (name.placement == Placement::Private, Vec::from_iter(slices[name.blob].clone()));
        let tensor =
            Tensor { dtype, shape: shape.clone(), role: name.role, private, dim: 0, slices };
        components
            .entry(name.component.clone())
            .or_default()
            .tensors
            .insert(name.tensor.clone(), tensor);
    }
    Ok(Contents::new(capture.world_size, files, components))
}

/// Writes these blobs into the shards of attempt `id`. They are durable once their directory is.
pub fn write(
    storage: &Storage,
    id: Id,
    capture: &Capture,
    mut new: Vec<usize>,
    rules: Rules,
) -> Result<Written> {
    let (mut files, mut slices) = (BTreeMap::new(), vec![None; capture.blobs.len()]);
    if let Some(head) = rules.reuse {
        for (blob, found) in new.iter().zip(head.find(capture, &new, rules)?) {
            files.extend(
                found.iter().map(|slice| (slice.file.clone(), head.files[&slice.file].clone())),
            );
            slices[*blob] = found;
        }
        new.retain(|blob| slices[*blob].is_none());
    }
    let meter = storage.meter(true, new.iter().map(|blob| capture.blobs[*blob].size as u64).sum());
    let shards = lay_out(id, rules.rank, capture, new);
    let writers = if capture.is_lazy() { 1 } else { storage.profile().writers };
    let written = threads::map(writers, &shards, |shard, scratch| {
        write_shard(storage, shard, capture, rules, &meter, scratch)
    })?;
    for (shard, (file, placed)) in shards.into_iter().zip(written) {
        files.insert(shard.key, file);
        shard.blobs.into_iter().zip(placed).for_each(|(blob, slice)| slices[blob] = Some(slice));
    }
    Ok(Written { files, slices })
}

/// A shard holds one component, and keeps frozen tensors apart so that later saves can reuse it.
fn lay_out(id: Id, rank: usize, capture: &Capture, blobs: Vec<usize>) -> Vec<Shard> {
    let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for index in blobs {
        let blob = &capture.blobs[index];
        let component = &capture.names[blob.name].component;
        groups.entry((component, blob.role == Role::Frozen)).or_default().push(index);
    }
    let mut shards = Vec::new();
    for ((component, _), mut group) in groups {
        // Widest first aligns each tensor to its element.
        group.sort_by_key(|index| Reverse(capture.blobs[*index].dtype.size_in_bytes()));
        let by_size = runs(&group, SHARD_SIZE, |index| capture.blobs[*index].size as u64);
        for blobs in by_size.into_iter().flat_map(|run| run.chunks(SHARD_TENSORS)) {
            let key = id.key(&shard::name(component, rank, shards.len()));
            shards.push(Shard { key, blobs: blobs.to_vec() });
        }
    }
    shards
}

fn write_shard(
    storage: &Storage,
    shard: &Shard,
    capture: &Capture,
    rules: Rules,
    meter: &Meter,
    scratch: &mut Vec<u8>,
) -> Result<(File, Vec<Slice>)> {
    let blobs = || shard.blobs.iter().map(|index| &capture.blobs[*index]);
    let header = shard::header(blobs().map(|blob| {
        let name = &capture.names[blob.name].tensor;
        shard::Listed { name, dtype: blob.dtype, shape: &blob.shape, size: blob.size }
    }))?;
    let header_size = header.len() as u64;
    let size = header_size + blobs().map(|blob| blob.size as u64).sum::<u64>();

    let mut slices = Vec::new();
    let mut produce = |out: &mut dyn Write| {
        slices.clear();
        out.write_all(&header)?;
        let mut offset = header_size;
        for blob in blobs() {
            let (mut chunks, mut written) = (Vec::new(), Ok(()));
            let read = capture.chunks(blob, scratch, |chunk, hash| {
                rules.check(capture, blob, chunk)?;
                chunks.push(hash);
                written = out.write_all(chunk);
                meter.advance(chunk.len() as u64);
                Ok(if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            });
            read.map_err(io::Error::other).and(written)?;
            slices.push(Slice { file: shard.key.clone(), offset, size: blob.size, chunks });
            offset += blob.size as u64;
        }
        Ok(())
    };
    let uploaded = storage.backend.upload(&shard.key, size, &mut produce);
    uploaded.map_err(|error| storage.failed("write", &shard.key, &error))?;
    let data = Hash::of_hashes(slices.iter().flat_map(|slice| &slice.chunks));
    Ok((File { size, header_size, header: Hash::of(&header), data }, slices))
}
