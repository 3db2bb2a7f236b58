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
use rekindle_state::Role;

use crate::{
    Result,
    format::{
        Hash, Id, Manifest,
        manifest::{Component, File, Slice, Tensor},
        shard,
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
    /// The head, if its bytes are known to be sound and may be pointed to.
    pub reuse: Option<&'a Manifest>,
}

impl Rules<'_> {
    fn check(self, capture: &Capture, blob: &Blob, chunk: &[u8]) -> Result<()> {
        if self.allow_non_finite { Ok(()) } else { capture.require_finite(blob, chunk) }
    }
}

/// The files that hold a capture's tensors, and its components with their tensors.
pub struct Written {
    pub files: BTreeMap<String, File>,
    pub components: BTreeMap<String, Component>,
}

struct Shard {
    key: String,
    blobs: Vec<usize>,
}

/// Writes the shards of attempt `id`. They are durable once their directory is.
pub fn write(storage: &Storage, id: Id, capture: &Capture, rules: Rules) -> Result<Written> {
    let mut slices = vec![None; capture.blobs.len()];
    let mut files = BTreeMap::new();
    if let Some(head) = rules.reuse {
        slices = reuse::find(capture, head, rules)?;
        files.extend(
            slices
                .iter()
                .flatten()
                .map(|slice| (slice.file.clone(), head.files[&slice.file].clone())),
        );
    }
    let new: Vec<usize> = (0..slices.len()).filter(|blob| slices[*blob].is_none()).collect();
    let meter = storage.meter(true, new.iter().map(|blob| capture.blobs[*blob].size as u64).sum());
    let shards = lay_out(id, capture, new);
    let writers = if capture.is_lazy() { 1 } else { storage.profile().writers };
    let written = threads::map(writers, &shards, |shard, scratch| {
        write_shard(storage, shard, capture, rules, &meter, scratch)
    })?;
    for (shard, (file, placed)) in shards.into_iter().zip(written) {
        files.insert(shard.key, file);
        shard.blobs.into_iter().zip(placed).for_each(|(blob, slice)| slices[blob] = Some(slice));
    }

    let mut components = capture.components.clone();
    for name in &capture.names {
        let Blob { dtype, ref shape, .. } = capture.blobs[name.blob];
        let slices = slices[name.blob].iter().cloned().collect();
        let tensor = Tensor { dtype, shape: shape.clone(), role: name.role, slices };
        components
            .entry(name.component.clone())
            .or_default()
            .tensors
            .insert(name.tensor.clone(), tensor);
    }
    Ok(Written { files, components })
}

/// A shard holds one component, and keeps frozen tensors apart so that later saves can reuse it.
fn lay_out(id: Id, capture: &Capture, blobs: Vec<usize>) -> Vec<Shard> {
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
            let key = id.key(&shard::name(component, 0, shards.len()));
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
