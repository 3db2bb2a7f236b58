//! What one checkpoint holds, and where each byte of it is.

use std::{collections::BTreeMap, mem};

use candle_core::DType;
use jiff::Timestamp;
use rekindle_state::{
    Role,
    raw::{Json, Outline, StoredComponent, StoredTensor, memory},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Hash, Id, sealed, shard};
use crate::{Result, storage::Storage};

/// A 70 B model with its optimizer on 256 ranks takes about 100 MB.
const SIZE_LIMIT: u64 = 512 << 20;
pub const CHUNK_SIZE: usize = 4 << 20;
const MAX_CHUNK_SIZE: usize = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u64,
    pub id: Id,
    pub experiment: String,
    pub run_id: String,
    pub step: u64,
    pub created: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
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
    pub value: Option<Json>,
    /// Whether the value is rank 0's alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_value: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", serialize_with = "one_line_each")]
    pub tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensor {
    #[serde(serialize_with = "write_dtype", deserialize_with = "read_dtype")]
    pub dtype: DType,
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

impl Manifest {
    pub fn seal(&self) -> Result<(Hash, Vec<u8>)> {
        sealed::seal("the manifest", serde_json::to_vec_pretty(self), SIZE_LIMIT)
    }

    /// Reads a manifest, if it is there, and checks all that later code relies on.
    pub fn read(storage: &Storage, id: Id) -> Result<Option<(Hash, Self)>> {
        let key = id.manifest_key();
        let found = sealed::read::<Self>(storage, &key, SIZE_LIMIT)?;
        if let Some((_, manifest)) = &found {
            let invalid = |why| storage.corrupt(&key, format_args!("is not valid: {why}"));
            manifest.validate(id).map_err(invalid)?;
        }
        Ok(found)
    }

    pub fn tensor(&self, component: &str, name: &str) -> Option<&Tensor> {
        self.components.get(component)?.tensors.get(name)
    }

    /// Each tensor, after its component and its name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &str, &Tensor)> {
        self.components.iter().flat_map(|(component, content)| {
            content.tensors.iter().map(|(name, tensor)| (component.as_str(), name.as_str(), tensor))
        })
    }

    pub fn outline(&self) -> Outline {
        let outline = |component: &Component| StoredComponent {
            kind: component.kind.clone(),
            settings: component.settings.clone(),
            value: component.value.clone(),
            tensors: component
                .tensors
                .iter()
                .map(|(name, t)| (name.clone(), t.outline()))
                .collect(),
        };
        let components = self.components.iter().map(|(name, c)| (name.clone(), outline(c)));
        Outline { components: components.collect(), partial: self.is_partial() }
    }

    pub fn is_partial(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.partial)
    }

    fn validate(&self, id: Id) -> Result<(), String> {
        if self.id != id {
            return Err(format!("it belongs to {}", self.id));
        }
        if self.world_size == 0 {
            return Err("it has no ranks".into());
        }
        if !(8..=MAX_CHUNK_SIZE).contains(&self.chunk_size) || !self.chunk_size.is_multiple_of(8) {
            return Err(format!("chunk_size must be a multiple of 8 up to {MAX_CHUNK_SIZE}"));
        }
        for (key, file) in &self.files {
            if !Id::split_key(key).is_some_and(|(_, name)| shard::is_name(name)) {
                return Err(format!("{key:?} is not a shard within the store"));
            }
            if !(8..=file.size.min(8 + shard::HEADER_LIMIT)).contains(&file.header_size) {
                return Err(format!("{key} cannot have a header of {} bytes", file.header_size));
            }
        }
        self.tensors().try_for_each(|(component, name, tensor)| {
            self.validate_tensor(tensor).map_err(|why| format!("tensor `{component}:{name}` {why}"))
        })
    }

    fn validate_tensor(&self, tensor: &Tensor) -> Result<(), &'static str> {
        let mut left = memory::checked_size(tensor.dtype, &tensor.shape).ok_or("is too large")?;
        if tensor.dim > 0 || tensor.slices.len() > 1 {
            let step = tensor.bytes_per_index().ok_or("cannot be sliced along that dimension")?;
            if !tensor.slices.iter().all(|slice| slice.size.is_multiple_of(step)) {
                return Err("has a slice that is not a range of that dimension");
            }
        }
        for slice in &tensor.slices {
            let file = self.files.get(&slice.file).ok_or("names a file that is not listed")?;
            let end = slice.offset.checked_add(slice.size as u64);
            if slice.offset < file.header_size || end.is_none_or(|end| end > file.size) {
                return Err("lies outside its file's data");
            }
            if slice.chunks.len() != slice.size.div_ceil(self.chunk_size) {
                return Err("does not have one hash for each chunk");
            }
            left = left.checked_sub(slice.size).ok_or("has more bytes than its shape")?;
        }
        if left == 0 { Ok(()) } else { Err("has fewer bytes than its shape") }
    }
}

impl Tensor {
    pub fn size(&self) -> u64 {
        self.slices.iter().map(|slice| slice.size as u64).sum()
    }

    /// Two that are sliced differently may still be equal.
    pub fn is_known_to_equal(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.content()) == (other.dtype, &other.shape, other.content())
    }

    /// Equal for two tensors that have the same bytes and are sliced alike.
    pub fn content(&self) -> Hash {
        let chunks = Hash::of_hashes(self.slices.iter().flat_map(|slice| &slice.chunks));
        if self.dim == 0 {
            return chunks;
        }
        let layout = self.slices.iter().map(|slice| slice.size).chain([self.dim]);
        Hash::of_hashes(&Vec::from_iter(layout.map(|size| Hash(size as u128)).chain([chunks])))
    }

    /// How many bytes one index along `dim` stands for, if each of their runs is whole bytes.
    pub fn bytes_per_index(&self) -> Option<usize> {
        let (outer, rest) = self.shape.split_at_checked(self.dim)?;
        let run = memory::checked_size(self.dtype, rest.get(1..)?)?;
        outer.iter().try_fold(run, |size, len| size.checked_mul(*len))
    }

    /// Each slice, after the bytes in those before it.
    pub fn placed_slices(&self) -> impl Iterator<Item = (usize, &Slice)> {
        self.slices.iter().scan(0, |end, slice| Some((mem::replace(end, *end + slice.size), slice)))
    }

    fn outline(&self) -> StoredTensor {
        let Self { dtype, ref shape, role, .. } = *self;
        StoredTensor { dtype, shape: shape.clone(), role, content: self.content().0 }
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
fn null_counts<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(from).map(Some)
}

fn write_dtype<S: Serializer>(dtype: &DType, to: S) -> Result<S::Ok, S::Error> {
    safetensors::Dtype::from(*dtype).serialize(to)
}

fn read_dtype<'de, D: Deserializer<'de>>(from: D) -> Result<DType, D::Error> {
    let dtype = safetensors::Dtype::deserialize(from)?;
    dtype.try_into().map_err(|_| de::Error::custom(format_args!("candle has no dtype {dtype}")))
}
