//! The names and headers of shards, which are plain safetensors files.

use std::{collections::HashMap, fmt};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::{Error, Result};

const SUFFIX: &str = ".safetensors";
/// The most that safetensors readers accept.
pub const HEADER_LIMIT: u64 = 100_000_000;

/// `index` counts across components, so names differ even where case does not count.
pub fn name(component: &str, rank: usize, index: usize) -> String {
    let component: String = component.replace(['/', '@'], ".").chars().take(100).collect();
    format!("{component}-r{rank:04}-{index:02}{SUFFIX}")
}

/// Whether [`name`] could have made this. Nothing else is ever read or deleted as a shard.
pub fn is_name(name: &str) -> bool {
    let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
    let Some(stem) = name.strip_suffix(SUFFIX) else { return false };
    let Some((_component, numbers)) = stem.rsplit_once("-r") else { return false };
    let Some((rank, index)) = numbers.split_once('-') else { return false };
    is_plain && is_number(rank) && is_number(index)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// A tensor in a header.
pub struct Listed<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub size: usize,
}

/// Everything that comes before the data, for tensors that follow one another in this order.
pub fn header<'a>(tensors: impl IntoIterator<Item = Listed<'a>>) -> Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut start = 0;
    for Listed { name, dtype, shape, size } in tensors {
        let data_offsets = (start, start + size);
        let info = TensorInfo { dtype, shape: shape.to_vec(), data_offsets };
        infos.push((name.to_owned(), info));
        start += size;
    }
    // transformers asks for this key. A second would be written in hash order.
    let about = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let metadata = Metadata::new(Some(about), infos).map_err(invalid_header)?;
    let mut json = serde_json::to_vec(&metadata).map_err(invalid_header)?;
    // The padding aligns the data that follows.
    json.resize(json.len().next_multiple_of(8), b' ');
    let json_size = json.len() as u64;
    if json_size > HEADER_LIMIT {
        let problem = format_args!("it is over {HEADER_LIMIT} bytes; use shorter names");
        return Err(invalid_header(problem));
    }
    let mut header = json_size.to_le_bytes().to_vec();
    header.extend(json);
    Ok(header)
}

/// Where each chunk of a file starts and ends, in order. `None` if `header` does not describe a file
/// of that size.
pub fn chunk_ranges(header: &[u8], file_size: u64, chunk_size: usize) -> Option<Vec<(u64, u64)>> {
    // The first eight bytes give the length of the JSON that follows.
    let metadata: Metadata = serde_json::from_slice(header.get(8..)?).ok()?;
    let data_start = header.len() as u64;
    if file_size.checked_sub(data_start) != Some(metadata.data_len() as u64) {
        return None;
    }
    let mut ranges = Vec::new();
    for tensor in metadata.tensors().values() {
        let (tensor_start, tensor_end) = tensor.data_offsets;
        for start in (tensor_start..tensor_end).step_by(chunk_size) {
            let end = tensor_end.min(start + chunk_size);
            ranges.push((data_start + start as u64, data_start + end as u64));
        }
    }
    ranges.sort_unstable();
    Some(ranges)
}

fn invalid_header(problem: impl fmt::Display) -> Error {
    Error::invalid(format_args!("cannot write a safetensors header: {problem}"))
}
