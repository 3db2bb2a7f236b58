//! The settings of the component `model`: what its tensors alone do not say.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::json::Json;

/// What PEFT puts before the names of the model that it wraps.
pub const PEFT_PREFIX: &str = "base_model.model.";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ModelSettings {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<BaseSettings>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora: Option<LoraSettings>,
    /// For each parameter that was read from a base under another name, that name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_names: BTreeMap<String, String>,
}

impl ModelSettings {
    /// The name that a parameter has in the base.
    pub fn name_in_base<'a>(&'a self, name: &'a str) -> &'a str {
        let name = without_peft_prefix(name);
        self.base_names.get(name).map_or(name, String::as_str)
    }
}

/// The frozen weights that are not stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BaseSettings {
    pub source: String,
    pub hash: String,
    /// What the model holds them as, which need not be what their files do.
    pub dtypes: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoraSettings {
    pub alpha: f64,
    pub dropout: f32,
    /// The layers that have another alpha.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub alphas: BTreeMap<String, f64>,
    /// As `Lora` was given them. An import has none.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub targets: BTreeSet<String>,
    /// The settings of an imported adapter that `Lora` lacks. No program has any, so none resumes it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unsupported: BTreeSet<String>,
}

/// A name as the bare model has it.
pub fn without_peft_prefix(name: &str) -> &str {
    name.strip_prefix(PEFT_PREFIX).unwrap_or(name)
}

/// The stored settings as they are compared. A base may move, so its source only serves to name one
/// that has other content.
pub(crate) fn with_moved_base(stored: &Json, live: &Json) -> Option<Json> {
    let hash = stored.pointer("/base/hash")?;
    if live.pointer("/base/hash") != Some(hash) {
        return None;
    }
    let mut moved = stored.clone();
    *moved.pointer_mut("/base/source")? = live.pointer("/base/source")?.clone();
    Some(moved)
}
