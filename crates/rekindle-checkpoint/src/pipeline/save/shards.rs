//! Lays blobs out in safetensors files, and writes those.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
    ops::ControlFlow,
};

use rekindle_state::Role;

use super::{Blob, Capture};
use crate::{
    Error, ErrorKind, Result,
    base::progress::Meter,
    format::{
        Hash, Id,
        manifest::{File, Slice},
        shard,
    },
    storage::Storage,
};

/// Small enough to spread over threads and to send again, large enough to keep files few.
const SHARD_SIZE: u64 = 256 << 20;
const SHARD_TENSORS: usize = 8192;

pub struct Shard {
    pub key: String,
    /// Indices into the capture's blobs, in the order of the file.
    pub blobs: Vec<usize>,
}

/// A shard holds one component, and keeps frozen tensors apart so that later saves can reuse it.
pub fn lay_out(id: Id, rank: usize, capture: &Capture, blobs: &[usize]) -> Vec<Shard> {
    let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for &index in blobs {
        let blob = &capture.blobs[index];
        let component = &capture.names[blob.name].component;
        groups.entry((component, blob.role == Role::Frozen)).or_default().push(index);
    }
    let mut shards = Vec::new();
    for ((component, _), mut group) in groups {
        // Widest first aligns each tensor to its element.
        group.sort_by_key(|index| Reverse(capture.blobs[*index].dtype.size_in_bytes()));
        let by_size =
            rekindle_device::batches(&group, SHARD_SIZE, |index| capture.blobs[*index].size as u64);
        for blobs in by_size.into_iter().flat_map(|batch| batch.chunks(SHARD_TENSORS)) {
            let key = id.key(&shard::name(component, rank, shards.len()));
            shards.push(Shard { key, blobs: blobs.to_vec() });
        }
    }
    shards
}

/// What the shards of one save have in common.
pub struct ShardWriter<'a> {
    pub storage: &'a Storage,
    pub capture: &'a Capture,
    pub allow_non_finite: bool,
    pub meter: Meter,
}

impl ShardWriter<'_> {
    /// Returns the file, and the slice of it that each blob has become.
    pub fn write(&self, shard: &Shard, scratch: &mut Vec<u8>) -> Result<(File, Vec<Slice>)> {
        let (header, size) = self.header_and_size(shard)?;
        let mut slices = Vec::new();
        // The backend starts over if the server has forgotten the upload.
        let mut produce = |out: &mut dyn Write| {
            slices = self.produce(shard, &header, out, scratch)?;
            Ok(())
        };
        let uploaded = self.storage.backend.upload(&shard.key, size, &mut produce);
        uploaded.map_err(|error| self.storage.failed("write", &shard.key, error))?;
        let header_size = header.len() as u64;
        Ok((
            File { size, header_size, header: Hash::of(&header), data: data_hash(&slices) },
            slices,
        ))
    }

    /// Replaces a shard that checkpoints name already, and only with the very bytes of `file`.
    pub fn rewrite(&self, shard: &Shard, file: &File) -> Result<()> {
        let differs =
            || Error::new(ErrorKind::Corrupt, "this process does not hold all its tensors");
        let (header, size) = self.header_and_size(shard)?;
        if Hash::of(&header) != file.header {
            return Err(differs());
        }
        // Then this may no longer be the store that it was saved to.
        if self.storage.size(&shard.key)?.is_none() {
            return Err(self.storage.corrupt(&shard.key, "is missing"));
        }
        let mut produce = |out: &mut dyn Write| {
            let slices = self.produce(shard, &header, out, &mut Vec::new())?;
            if data_hash(&slices) == file.data { Ok(()) } else { Err(io::Error::other(differs())) }
        };
        let uploaded = self.storage.backend.upload_atomically(&shard.key, size, &mut produce);
        uploaded.map_err(|error| self.storage.failed("write", &shard.key, error))
    }

    fn header_and_size(&self, shard: &Shard) -> Result<(Vec<u8>, u64)> {
        let blobs = shard.blobs.iter().map(|index| &self.capture.blobs[*index]);
        let header = shard::header(blobs.clone().map(|blob| shard::Listed {
            name: &self.capture.names[blob.name].tensor,
            dtype: blob.dtype.into(),
            shape: &blob.shape,
            size: blob.size,
        }))?;
        let size = header.len() as u64 + blobs.map(|blob| blob.size as u64).sum::<u64>();
        Ok((header, size))
    }

    /// Writes the whole file to `out`.
    fn produce(
        &self,
        shard: &Shard,
        header: &[u8],
        out: &mut dyn Write,
        scratch: &mut Vec<u8>,
    ) -> io::Result<Vec<Slice>> {
        out.write_all(header)?;
        let mut offset = header.len() as u64;
        let mut slices = Vec::new();
        for &index in &shard.blobs {
            let blob = &self.capture.blobs[index];
            let chunks = self.write_blob(blob, out, scratch)?;
            slices.push(Slice { file: shard.key.clone(), offset, size: blob.size, chunks });
            offset += blob.size as u64;
        }
        Ok(slices)
    }

    /// Returns the hash of each chunk.
    fn write_blob(
        &self,
        blob: &Blob,
        out: &mut dyn Write,
        scratch: &mut Vec<u8>,
    ) -> io::Result<Vec<Hash>> {
        let mut hashes = Vec::new();
        let mut written = Ok(());
        let read = self.capture.chunks(blob, scratch, |chunk, hash| {
            if !self.allow_non_finite {
                self.capture.require_finite(blob, chunk)?;
            }
            written = out.write_all(chunk);
            if written.is_err() {
                return Ok(ControlFlow::Break(()));
            }
            hashes.push(hash);
            self.meter.advance(chunk.len() as u64);
            Ok(ControlFlow::Continue(()))
        });
        // `Storage::failed` unwraps this again, so that it is not taken for the store's failure.
        read.map_err(io::Error::other)?;
        written?;
        Ok(hashes)
    }
}

fn data_hash(slices: &[Slice]) -> Hash {
    Hash::of_hashes(slices.iter().flat_map(|slice| &slice.chunks))
}
