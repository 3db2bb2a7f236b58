//! The header of a safetensors file: its size as a `u64`, and then JSON that lists the tensors.

use std::{collections::BTreeMap, fmt::Display, fs::File, io::Read, path::Path};

use candle_core::DType;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::{Error, Result};

const JSON_START: u64 = 8;
/// The most that safetensors readers accept.
const MAX_JSON_SIZE: u64 = 100_000_000;

pub struct Header {
    pub listing: Metadata,
    /// Where in the file the tensors' bytes begin.
    pub data_start: u64,
}

/// Reads a file's header, and checks that the file has the size which that implies.
pub fn read(path: &Path) -> Result<Header> {
    let failed = |error| Error::unreadable(path, error);
    let damaged = || {
        let problem =
            "is cut short, or is not a safetensors file; download it again, or run `git lfs pull`";
        Error::invalid_file(path, problem)
    };
    let mut file = File::open(path).map_err(failed)?;
    let file_size = file.metadata().map_err(failed)?.len();
    let mut size_bytes = [0; JSON_START as usize];
    file.read_exact(&mut size_bytes).map_err(|_| damaged())?;
    let json_size = u64::from_le_bytes(size_bytes);
    if json_size > MAX_JSON_SIZE {
        return Err(damaged());
    }

    let mut json = Vec::new();
    file.take(json_size).read_to_end(&mut json).map_err(failed)?;
    let listing: Metadata = serde_json::from_slice(&json).map_err(|_| damaged())?;
    let data_start = JSON_START + json_size;
    if data_start.checked_add(listing.data_len() as u64) != Some(file_size) {
        return Err(damaged());
    }
    Ok(Header { listing, data_start })
}

/// The header for tensors that follow one another in this order.
pub fn encode<'a>(
    tensors: impl IntoIterator<Item = (&'a str, DType, &'a [usize])>,
    metadata: &BTreeMap<&str, String>,
) -> Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut start = 0;
    for (name, dtype, shape) in tensors {
        let end = start + rekindle_device::checked_size(dtype, shape).unwrap_or_default();
        let data_offsets = (start, end);
        let info = TensorInfo { dtype: dtype.into(), shape: shape.to_vec(), data_offsets };
        infos.push((name.to_owned(), info));
        start = end;
    }
    // safetensors would write the metadata in hash order, and two exports would then differ.
    let listing = Metadata::new(None, infos).map_err(unwritable)?;
    let mut listing = serde_json::to_value(listing).map_err(unwritable)?;
    listing["__metadata__"] = json!(metadata);

    let mut json = listing.to_string().into_bytes();
    // The padding aligns the data that follows.
    json.resize(json.len().next_multiple_of(8), b' ');
    let json_size = json.len() as u64;
    if json_size > MAX_JSON_SIZE {
        return Err(unwritable(format_args!(
            "it is over {MAX_JSON_SIZE} bytes; use shorter names"
        )));
    }
    let mut header = json_size.to_le_bytes().to_vec();
    header.extend(json);
    Ok(header)
}

fn unwritable(problem: impl Display) -> Error {
    Error::invalid(format_args!("cannot write a safetensors header: {problem}"))
}
