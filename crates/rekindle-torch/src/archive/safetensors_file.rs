//! Reads a safetensors file: the size of a JSON header, that header, and then the tensors' bytes.

use std::sync::Arc;

use candle_core::DType;
use rekindle_checkpoint::Result;
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::Content;
use crate::{
    file::File,
    item::{Item, Text},
    storage::Storage,
    tensor::View,
};

/// The header follows its size, which is a `u64`.
const HEADER_START: u64 = 8;
/// The most that safetensors readers accept.
const MAX_HEADER_SIZE: u64 = 100_000_000;

/// The size of the header, if these first bytes of a file look like safetensors.
pub fn header_size(prefix: &[u8]) -> Option<u64> {
    let (size, header) = prefix.split_first_chunk::<8>()?;
    let size = u64::from_le_bytes(*size);
    // The format has no magic number, so a plausible size before a JSON object has to do.
    if size > u64::from(u32::MAX) || !header.starts_with(b"{") {
        return None;
    }
    Some(size)
}

pub fn read_header(file: &File, header_size: u64) -> Result<Metadata> {
    if header_size > MAX_HEADER_SIZE {
        return Err(file.unsupported("has a header of over 100,000,000 bytes"));
    }
    let bytes = file.read(HEADER_START, header_size as usize)?;
    serde_json::from_slice(&bytes).map_err(|error| {
        file.corrupt(format_args!("is cut short or damaged in its header ({error}); copy it again"))
    })
}

pub fn read(file: &File, header_size: u64) -> Result<Content> {
    let header = read_header(file, header_size)?;
    let data_start = HEADER_START + header_size;
    let mut entries: Vec<(Text, Item)> = Vec::new();
    for (name, info) in header.tensors() {
        let (begin, end) = info.data_offsets;
        let start = data_start.saturating_add(begin as u64);
        let size = (end - begin) as u64;
        let storage = Storage::new(file, &name, start, size, None)?;
        entries.push((name.into(), tensor(storage, info)));
    }
    // The header lists its tensors in a hash map, whose order differs from run to run.
    entries.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(Content { root: Item::Dict(entries), has_checksums: false })
}

fn tensor(storage: Storage, info: &TensorInfo) -> Item {
    // candle has no bool.
    let was_bool = info.dtype == Dtype::BOOL;
    let stored_as = if was_bool { Dtype::U8 } else { info.dtype };
    let Ok(dtype) = DType::try_from(stored_as) else {
        let reason = format!("is of {}, which candle has no dtype for", info.dtype);
        return Item::UnsupportedTensor(reason.into());
    };
    let mut view = View::whole(storage, dtype, info.shape.clone());
    view.was_bool = was_bool;
    Item::Tensor(Arc::new(view))
}
