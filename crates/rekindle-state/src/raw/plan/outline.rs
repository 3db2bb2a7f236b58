//! The stored side of a restore.

use std::collections::BTreeMap;

use candle_core::DType;

use crate::{
    InputRecords, Role,
    json::{Json, JsonText},
    raw::PairImported,
};

/// A checkpoint without its bytes.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    /// Its id and its step, if it is in a store.
    pub saved_as: Option<(String, u64)>,
    pub components: BTreeMap<String, StoredComponent>,
    /// Whether it was imported with only part of a state. The program supplies the rest.
    pub partial: bool,
    /// How the settings of such an import map to the program's, if not field by field.
    pub pair_imported: Option<PairImported>,
}

#[derive(Clone, Debug, Default)]
pub struct StoredComponent {
    pub kind: Option<String>,
    pub settings: Option<Json>,
    pub value: Option<JsonText>,
    pub inputs: InputRecords,
    pub tensors: BTreeMap<String, StoredTensor>,
}

#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub role: Role,
    /// Equal for two tensors that hold the same bytes.
    pub content: u128,
}
