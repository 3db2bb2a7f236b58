//! The names and headers of shards, which are plain safetensors files.

use std::collections::HashMap;

use candle_core::DType;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result};

const SUFFIX: &str = ".safetensors";
/// The most that safetensors readers accept.
pub const HEADER_LIMIT: u64 = 100_000_000;

/// `index` counts across components, so names differ even where case does not count.
pub fn name(component: &str, rank: usize, index: usize) -> String {
    let component: String = component.replace(['/', '@'], ".").chars().take(100).collect();
    format!("{component}-r{rank:04}-{index:02}{SUFFIX}")
}

pub fn is_name(name: &str) -> bool {
    let is_number = |digits: &str| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit());
    let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
    let numbers =
        name.strip_suffix(SUFFIX).and_then(|stem| stem.rsplit_once("-r")?.1.split_once('-'));
    is_plain && numbers.is_some_and(|(rank, index)| is_number(rank) && is_number(index))
}

/// A tensor in a header.
pub struct Listed<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub size: usize,
}

/// Everything that comes before the data, for tensors that follow one another in this order.
pub fn header<'a>(tensors: impl IntoIterator<Item = Listed<'a>>) -> Result<Vec<u8>> {
    let invalid = |error: &dyn std::fmt::Display| {
        Error::invalid(format_args!("cannot write a safetensors header: {error}"))
    };
    let mut end = 0;
    let infos = tensors.into_iter().map(|Listed { name, dtype, shape, size }| {
        end += size;
        let data_offsets = (end - size, end);
        (name.to_owned(), TensorInfo { dtype: dtype.into(), shape: shape.to_vec(), data_offsets })
    });
    // transformers asks for this key. A second would be written in hash order.
    let about = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let metadata = Metadata::new(Some(about), infos.collect()).map_err(|error| invalid(&error))?;
    let mut json = serde_json::to_vec(&metadata).map_err(|error| invalid(&error))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > HEADER_LIMIT {
        return Err(invalid(&format_args!("it is over {HEADER_LIMIT} bytes; use shorter names")));
    }
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
