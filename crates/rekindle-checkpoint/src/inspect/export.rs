//! One component's tensors as safetensors files that stand alone, laid out as transformers does.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use candle_core::{DType, Device};
use rekindle_state::{MODEL, Role, raw::memory};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::{
    Checkpoint, Error, ErrorKind, Result,
    format::{
        manifest::{CHUNK_SIZE, Tensor},
        shard::{self, Listed},
    },
    load::Name,
    progress::Meter,
    runs::runs,
    save::all_finite,
};

/// What [`Checkpoint::export`] writes.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ExportOptions {
    component: Option<String>,
    dtype: Option<DType>,
    max_shard_size: Option<u64>,
}

impl ExportOptions {
    /// The model's tensors as they are stored, in one file.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the tensors of another component, such as a moving average of the weights.
    pub fn component(mut self, name: impl Into<String>) -> Self {
        self.component = Some(name.into());
        self
    }

    /// Casts floating-point tensors to `F16`, `BF16`, `F32` or `F64`. A weight that would overflow
    /// is an error.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Past this many bytes of tensors, `model.safetensors` becomes files such as
    /// `model-00001-of-00002.safetensors`, with `model.safetensors.index.json`.
    pub fn max_shard_size(mut self, bytes: u64) -> Self {
        self.max_shard_size = Some(bytes);
        self
    }

    fn listed<'a>(&self, name: &'a str, tensor: &'a Tensor) -> Listed<'a> {
        let is_cast = tensor.dtype.is_float() && !memory::is_opaque(tensor.dtype);
        let dtype = self.dtype.filter(|_| is_cast).unwrap_or(tensor.dtype);
        let size = memory::checked_size(dtype, &tensor.shape).unwrap_or_default();
        Listed { name, dtype, shape: &tensor.shape, size }
    }
}

/// What [`Checkpoint::export`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The files, with any index last.
    pub files: Vec<PathBuf>,
    /// How many tensors they hold.
    pub tensors: usize,
    /// The size of those tensors in bytes.
    pub size: u64,
}

impl Checkpoint {
    /// Writes the model's tensors under their own names to the safetensors file `out`. Tied names
    /// get a copy each. Memory is bounded by the largest tensor.
    ///
    /// No file is replaced until all have been written and synced.
    pub fn export(&self, out: impl AsRef<Path>, options: &ExportOptions) -> Result<Exported> {
        let (out, component) = (out.as_ref(), options.component.as_deref().unwrap_or(MODEL));
        if let Some(dtype) = options.dtype.filter(|d| !d.is_float() || d.size_in_bytes() < 2) {
            let name = dtype.as_str();
            return Err(Error::invalid(format_args!(
                "cannot export as {name}; give f16, bf16, f32 or f64"
            )));
        }
        let tensors = &self.component(component)?.tensors;
        if tensors.is_empty() {
            let message = format_args!("component {component:?} has no tensors; export another");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let listed = |(_, name): &Name| options.listed(name, &tensors[*name]).size as u64;
        let mut names = Vec::from_iter(tensors.keys().map(|name| (component, name.as_str())));
        // Widest first aligns each tensor to its element.
        let width = |(_, name): &Name| options.listed(name, &tensors[*name]).dtype.size_in_bytes();
        names.sort_by_key(|name| std::cmp::Reverse(width(name)));
        let shards = runs(&names, options.max_shard_size.unwrap_or(u64::MAX), listed);
        let paths = shard_paths(out, shards.len())?;
        self.stored.check_files(names.iter().copied())?;

        let meter = self.stored.storage.meter(false, self.stored.size_of(&names));
        let (mut staged, mut weight_map) = (Vec::new(), BTreeMap::new());
        for (shard, path) in shards.into_iter().zip(paths) {
            let file_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            weight_map.extend(shard.iter().map(|(_, name)| (*name, file_name.clone())));
            staged.push(stage(path, |put| self.write_shard(shard, options, &meter, put))?);
        }
        let size = names.iter().map(listed).sum();
        if staged.len() > 1 {
            let index =
                serde_json::json!({ "metadata": { "total_size": size }, "weight_map": weight_map });
            let path = out.with_added_extension("index.json");
            staged.push(stage(path, |put| put(format!("{index:#}\n").as_bytes()))?);
        }
        let publish = |(file, path): (NamedTempFile, PathBuf)| match file.persist(&path) {
            Ok(_) => Ok(path),
            Err(failed) => Err(unwritable(&path, &failed.error)),
        };
        let files = staged.into_iter().map(publish).collect::<Result<_>>()?;
        Ok(Exported { files, tensors: names.len(), size })
    }

    fn write_shard(
        &self,
        names: &[Name],
        options: &ExportOptions,
        meter: &Meter,
        put: Put,
    ) -> Result<()> {
        let stored =
            |(component, name): &Name| &self.stored.manifest.components[*component].tensors[*name];
        put(&shard::header(names.iter().map(|name| options.listed(name.1, stored(name))))?)?;
        let mut scratch = Vec::new();
        for batch in self.stored.batches(names) {
            for (name, tensor) in batch.iter().zip(self.stored.load(batch, &Device::Cpu, meter)?) {
                let dtype = options.listed(name.1, stored(name)).dtype;
                let must_fit = dtype != tensor.dtype() && stored(name).role != Role::Buffer;
                let tensor = memory::cast(&tensor, dtype)?;
                memory::for_each_chunk(&tensor, CHUNK_SIZE, &mut scratch, |chunk| {
                    if must_fit && !all_finite(dtype, chunk) {
                        let (name, dtype) = (name.1, dtype.as_str());
                        let message = format_args!(
                            "`{name}` is not finite as {dtype}; export it uncast, or as bf16"
                        );
                        return Err(Error::new(ErrorKind::NonFinite, message));
                    }
                    put(chunk)
                })?;
            }
        }
        Ok(())
    }
}

fn shard_paths(out: &Path, count: usize) -> Result<Vec<PathBuf>> {
    let is_directory = out.is_dir() || out.to_string_lossy().ends_with(std::path::is_separator);
    let stem = out.file_stem().filter(|_| !is_directory).ok_or_else(|| {
        let example = out.join("model.safetensors");
        Error::invalid(format_args!("{out:?} is a directory; give a file, such as {example:?}"))
    })?;
    if count == 1 {
        return Ok(vec![out.to_owned()]);
    }
    if out.exists() {
        return Err(Error::invalid(format_args!(
            "{out:?} exists, and loaders would take it in place of the new shards; remove it"
        )));
    }
    let name = |index| format!("{}-{index:05}-of-{count:05}.safetensors", stem.display());
    Ok((1..=count).map(|index| out.with_file_name(name(index))).collect())
}

type Put<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// Writes and syncs a file beside `path`. It is deleted unless it is persisted.
fn stage(path: PathBuf, write: impl FnOnce(Put) -> Result<()>) -> Result<(NamedTempFile, PathBuf)> {
    let failed = |error: io::Error| unwritable(&path, &error);
    let directory = path.parent().unwrap_or(Path::new(""));
    std::fs::create_dir_all(directory).map_err(failed)?;
    // tempfile's own files are readable by their owner alone.
    let file = tempfile::Builder::new().make_in(directory, |path| File::create_new(path));
    let file = file.map_err(failed)?;
    let mut writer = BufWriter::new(file.as_file());
    write(&mut |bytes| writer.write_all(bytes).map_err(failed))?;
    writer.into_inner().map_err(io::Error::from).and_then(File::sync_all).map_err(failed)?;
    Ok((file, path))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::System, format_args!("cannot write {}: {error}", path.display()))
}
