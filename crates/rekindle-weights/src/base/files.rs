//! Finds a base's safetensors files, and lists their tensors.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use candle_core::DType;
use safetensors::Dtype;

use super::tensor::BaseTensor;
use crate::{
    Error, Result, ShardIndex,
    file_name::{INDEX, WEIGHTS},
    header::{self, Header},
    text,
};

/// The tensors of a file or a folder. Their hashes are not set yet.
pub fn list_tensors(path: &Path) -> Result<BTreeMap<String, BaseTensor>> {
    if !path.is_dir() {
        return list_file(path);
    }
    // In the order in which transformers looks.
    if path.join(WEIGHTS).exists() {
        return list_file(&path.join(WEIGHTS));
    }
    if path.join(INDEX).exists() {
        return list_shards(&path.join(INDEX));
    }
    let problem =
        format_args!("has neither {WEIGHTS} nor {INDEX}; give the folder of a model's weights");
    Err(Error::invalid_file(path, problem))
}

fn list_shards(index_path: &Path) -> Result<BTreeMap<String, BaseTensor>> {
    let index = ShardIndex::parse(&text::read(index_path)?, format_args!("{index_path:?}"))?;
    let mut tensors = BTreeMap::new();
    for (shard, names) in index.shards() {
        let mut listed = list_file(&index_path.with_file_name(shard))?;
        for name in names {
            let Some(tensor) = listed.remove(name) else {
                let problem = format_args!("puts {name:?} in {shard:?}, which lacks it");
                return Err(Error::invalid_file(index_path, problem));
            };
            tensors.insert(name.clone(), tensor);
        }
    }
    Ok(tensors)
}

fn list_file(path: &Path) -> Result<BTreeMap<String, BaseTensor>> {
    let Header { listing, data_start } = header::read(path)?;
    let file: Arc<Path> = path.into();
    let mut tensors = BTreeMap::new();
    for (name, info) in listing.tensors() {
        // candle has no bool, and older models keep their masks among the weights.
        let stored_as = if info.dtype == Dtype::BOOL { Dtype::U8 } else { info.dtype };
        let dtype =
            DType::try_from(stored_as).ok().filter(|dtype| !rekindle_device::is_opaque(*dtype));
        let Some(dtype) = dtype else {
            let problem =
                format_args!("has {name:?} as {}, which candle cannot compute with", info.dtype);
            return Err(Error::invalid_file(path, problem));
        };
        let (start, end) = info.data_offsets;
        let tensor = BaseTensor {
            dtype,
            shape: info.shape.clone(),
            file: Arc::clone(&file),
            offset: data_start + start as u64,
            size: end - start,
            hash: 0,
        };
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}
