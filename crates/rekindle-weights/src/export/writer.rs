//! Writes a list of tensors as safetensors files, laid out as transformers does.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use candle_core::{DType, Tensor};
use rekindle_device::all_finite;
use rekindle_state::Role;

use super::{
    Exported, TensorSource,
    adapter::Adapter,
    destination::Destination,
    staged::{Put, Staged},
};
use crate::{BaseTensor, Error, Result, header};

/// Enough tensors at once to keep a source's readers busy.
const BATCH_SIZE: u64 = 64 << 20;
const CHUNK_SIZE: usize = 4 << 20;

/// One tensor of an export.
pub struct Entry<'a> {
    pub name: String,
    /// After any cast.
    pub dtype: DType,
    pub shape: &'a [usize],
    pub role: Role,
    pub origin: Origin<'a>,
    /// What is to be merged into it.
    pub adapter: Option<Adapter<'a>>,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Stored(&'a str),
    Base(&'a BaseTensor),
}

impl<'a> Entry<'a> {
    fn size(&self) -> u64 {
        rekindle_device::checked_size(self.dtype, self.shape).unwrap_or_default() as u64
    }

    /// The checkpoint's tensors that it is made of.
    fn stored_names(&self) -> impl Iterator<Item = &'a str> {
        let own = match self.origin {
            Origin::Stored(name) => Some(name),
            Origin::Base(_) => None,
        };
        own.into_iter().chain(self.adapter.iter().flat_map(|adapter| [adapter.down, adapter.up]))
    }

    /// Its values, not yet cast. `loaded` has its stored tensors.
    fn values(&self, loaded: &HashMap<&str, Tensor>) -> Result<Tensor> {
        let own = match self.origin {
            Origin::Stored(name) => loaded[&name].clone(),
            Origin::Base(tensor) => tensor.read(tensor.dtype())?,
        };
        let Some(adapter) = &self.adapter else { return Ok(own) };
        let widen = |tensor: &Tensor| rekindle_device::cast(tensor, DType::F32);
        let product = widen(&loaded[&adapter.up])?.matmul(&widen(&loaded[&adapter.down])?)?;
        Ok((widen(&own)? + (product * adapter.scale)?)?)
    }
}

/// Writes the tensors to `out`, or to shards beside it, and `companions` into the same folder.
pub fn write(
    source: &dyn TensorSource,
    mut entries: Vec<Entry>,
    companions: Vec<(&str, Vec<u8>)>,
    out: &Path,
    max_shard_size: Option<u64>,
) -> Result<Exported> {
    // Widest first aligns each tensor to its element.
    entries.sort_by_key(|entry| Reverse(entry.dtype.size_in_bytes()));
    let shards =
        rekindle_device::batches(&entries, max_shard_size.unwrap_or(u64::MAX), Entry::size);
    let destination = Destination::new(out)?;
    let paths = destination.shard_paths(shards.len())?;
    let notes = destination.check_rivals()?;
    let names: Vec<&str> = entries.iter().flat_map(Entry::stored_names).collect();
    source.expect(&names);

    let mut staged = Vec::new();
    for (shard, path) in shards.iter().zip(&paths) {
        staged.push(Staged::write(path.clone(), |put| write_shard(source, shard, put))?);
    }
    for (name, bytes) in companions {
        staged.push(Staged::write(out.with_file_name(name), |put| put(&bytes))?);
    }
    let size = entries.iter().map(Entry::size).sum();
    let is_sharded = shards.len() > 1;
    let mut removed = Vec::new();
    if is_sharded {
        let index = index_json(&shards, &paths, size);
        staged.push(Staged::write(destination.index_path(), |put| put(index.as_bytes()))?);
        // A crash must not leave an index over a mixture of old shards and new ones.
        removed = destination.remove_indexes()?;
    }

    let mut files = Vec::new();
    for file in staged {
        files.push(file.publish()?);
    }
    if !is_sharded {
        removed = destination.remove_indexes()?;
    }
    removed.extend(destination.remove_shards_but(&files)?);
    removed.retain(|path| !files.contains(path));
    Ok(Exported { files, tensors: entries.len(), size, removed, notes })
}

/// Writes one safetensors file: its header, and then its tensors, read a batch at a time.
fn write_shard(source: &dyn TensorSource, entries: &[Entry], put: Put) -> Result<()> {
    let listed = entries.iter().map(|entry| (entry.name.as_str(), entry.dtype, entry.shape));
    put(&header::encode(listed, &BTreeMap::from([("format", "pt".to_owned())]))?)?;
    let mut scratch = Vec::new();
    for batch in rekindle_device::batches(entries, BATCH_SIZE, Entry::size) {
        let names: Vec<&str> = batch.iter().flat_map(Entry::stored_names).collect();
        let tensors = source.load(&names).map_err(Error::Source)?;
        let loaded = names.into_iter().zip(tensors).collect();
        for entry in batch {
            write_tensor(entry, &entry.values(&loaded)?, &mut scratch, put)?;
        }
    }
    Ok(())
}

fn write_tensor(entry: &Entry, tensor: &Tensor, scratch: &mut Vec<u8>, put: Put) -> Result<()> {
    let Entry { name, dtype, .. } = entry;
    // A cast may overflow. Buffers are exempt, since a mask holds infinities on purpose.
    let must_be_finite = *dtype != tensor.dtype() && entry.role != Role::Buffer;
    let cast = rekindle_device::cast(tensor, *dtype)?;
    rekindle_device::for_each_chunk(&cast, CHUNK_SIZE, scratch, |chunk| {
        if must_be_finite && !all_finite(*dtype, chunk) {
            let dtype = dtype.as_str();
            let message =
                format_args!("`{name}` is not finite as {dtype}; export it uncast, or as bf16");
            return Err(Error::NonFinite(message.to_string()));
        }
        put(chunk)
    })
}

/// The index by which transformers finds each tensor's shard.
fn index_json(shards: &[&[Entry]], paths: &[PathBuf], total_size: u64) -> String {
    let mut weight_map = BTreeMap::new();
    for (shard, path) in shards.iter().zip(paths) {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        for entry in *shard {
            weight_map.insert(&entry.name, file_name.clone());
        }
    }
    let index =
        serde_json::json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    format!("{index:#}\n")
}
