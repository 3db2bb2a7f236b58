//! What one checkpoint holds, and where each byte of it is.

use std::collections::BTreeMap;

use jiff::Timestamp;
use rekindle_state::{
    InputRecords, Role,
    raw::{Json, JsonText},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::{Ancestry, Dtype, Hash, Id, Rule, Segment, sealed::Document};

/// The bytes under one hash, in what this release writes.
pub const CHUNK_SIZE: usize = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u64,
    pub id: Id,
    pub experiment: String,
    pub run_id: String,
    pub step: u64,
    pub created: Timestamp,
    /// The `nonce` of log record `id.seq`, which tells whose log it was saved under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_nonce: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ancestry: Option<Ancestry>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
    /// The history's finite values at `step`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub recorded: BTreeMap<String, f64>,
    /// Whether the run has recorded values at a step after it had begun to save that step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub records_late: bool,
    /// Those that it was saved under.
    #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "one_line_per_item")]
    pub rules: Vec<Rule>,
    /// Whether its save pinned it. The log says whether it is pinned now.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub curriculum: Option<Curriculum>,
    /// The settings that were changed since the checkpoint that the run resumed from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changed: Vec<Change>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    pub versions: BTreeMap<String, String>,
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub world_size: usize,
    pub chunk_size: usize,
    #[serde(serialize_with = "one_line_each")]
    pub files: BTreeMap<String, File>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "one_line_per_item")]
    pub history: Vec<Segment>,
    pub components: BTreeMap<String, Component>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Curriculum {
    pub stage: u64,
    pub step: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub name: String,
    pub from: String,
    pub to: String,
}

/// Where an imported checkpoint came from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    pub source: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Id>,
    /// Whether it holds only part of a state, whose rest the program supplies.
    pub partial: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", serialize_with = "one_line_each")]
    pub extras: BTreeMap<String, Json>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub size: u64,
    /// With the eight bytes that give its length.
    pub header_size: u64,
    pub header: Hash,
    /// Of the hashes of all its chunks, so that those which no tensor here names can be checked.
    pub data: Hash,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Component {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "null_counts")]
    pub settings: Option<Json>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "null_counts")]
    pub value: Option<JsonText>,
    /// The times and hashes of the files that it reads, as rank 0 has them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", serialize_with = "one_line_each")]
    pub inputs: InputRecords,
    /// Whether the value is rank 0's alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_value: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", serialize_with = "one_line_each")]
    pub tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub role: Role,
    /// Whether it is rank 0's alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dim: usize,
    /// The tensor is these, joined along `dim`.
    pub slices: Vec<Slice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slice {
    pub file: String,
    /// From the start of the file.
    pub offset: u64,
    pub size: usize,
    pub chunks: Vec<Hash>,
}

impl Document for Manifest {
    const NAME: &str = "the manifest";
    const NEWEST_VERSION: u64 = 3;
    /// A 70 B model with its optimizer on 256 ranks takes about 100 MB.
    const SIZE_LIMIT: u64 = 512 << 20;
}

impl Manifest {
    pub fn tensor(&self, component: &str, name: &str) -> Option<&Tensor> {
        self.components.get(component)?.tensors.get(name)
    }

    /// Each tensor, after its component and its name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &str, &Tensor)> {
        self.components.iter().flat_map(|(component, content)| {
            content.tensors.iter().map(|(name, tensor)| (component.as_str(), name.as_str(), tensor))
        })
    }

    pub fn is_partial(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.partial)
    }
}

impl Tensor {
    pub fn size(&self) -> u64 {
        self.slices.iter().map(|slice| slice.size as u64).sum()
    }

    /// Two that are sliced differently may still be equal.
    pub fn is_known_to_equal(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.content() == other.content()
    }

    /// Equal for two tensors that have the same bytes and are sliced alike.
    pub fn content(&self) -> Hash {
        let chunks = Hash::of_hashes(self.slices.iter().flat_map(|slice| &slice.chunks));
        if self.dim == 0 {
            return chunks;
        }
        // Along a later dimension, the same chunks make another tensor if the slices are others.
        let mut parts = Vec::new();
        for slice in &self.slices {
            parts.push(Hash(slice.size as u128));
        }
        parts.push(Hash(self.dim as u128));
        parts.push(chunks);
        Hash::of_hashes(&parts)
    }

    /// How many bytes one index along `dim` stands for, if each of their runs is whole bytes.
    pub fn bytes_per_index(&self) -> Option<usize> {
        let outer = self.shape.get(..self.dim)?;
        let inner = self.shape.get(self.dim.checked_add(1)?..)?;
        let mut size = self.dtype.checked_size(inner)?;
        for &len in outer {
            size = size.checked_mul(len)?;
        }
        Some(size)
    }

    /// Each slice, after the bytes in those before it.
    pub fn placed_slices(&self) -> impl Iterator<Item = (usize, &Slice)> {
        let mut end = 0;
        self.slices.iter().map(move |slice| {
            let start = end;
            end += slice.size;
            (start, slice)
        })
    }
}

/// Keeps a pretty-printed manifest short enough to read, and easy to grep.
fn one_line_each<S: Serializer>(
    map: &BTreeMap<String, impl Serialize>,
    to: S,
) -> Result<S::Ok, S::Error> {
    use ser::SerializeMap;
    let mut lines = to.serialize_map(Some(map.len()))?;
    for (key, value) in map {
        let line = serde_json::value::to_raw_value(value).map_err(ser::Error::custom)?;
        lines.serialize_entry(key, &line)?;
    }
    lines.end()
}

fn one_line_per_item<S: Serializer>(items: &[impl Serialize], to: S) -> Result<S::Ok, S::Error> {
    let lines: Result<Vec<_>, _> = items.iter().map(serde_json::value::to_raw_value).collect();
    lines.map_err(ser::Error::custom)?.serialize(to)
}

fn one() -> usize {
    1
}

fn is_one(count: &usize) -> bool {
    *count == 1
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A value of `null` is not the same as no value.
fn null_counts<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}
