//! The settings of the component `model`: what its tensors alone do not say.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Base, peft};

/// The settings that a checkpoint holds for a model with a [`Base`] or with adapters.
///
/// Read them with `checkpoint.settings::<ModelSettings>("model")`. A resume compares them with the
/// program's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelSettings {
    /// The frozen weights that the checkpoint does not store, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<BaseSettings>,
    /// How the adapters are applied, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora: Option<LoraSettings>,
    /// For each parameter that was read from the base under another name, that name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_names: BTreeMap<String, String>,
}

impl ModelSettings {
    /// The name that a parameter has in the base.
    pub(crate) fn name_in_base<'a>(&'a self, name: &'a str) -> &'a str {
        let name = peft::without_prefix(name);
        self.base_names.get(name).map_or(name, String::as_str)
    }
}

/// Identifies the frozen weights that a checkpoint does not store.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BaseSettings {
    /// The base's [source](Base::source).
    pub source: String,
    /// The base's [hash](Base::hash).
    pub hash: String,
    /// The dtypes that the model holds those weights in, which may differ from their files'.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub dtypes: BTreeSet<String>,
}

impl BaseSettings {
    /// For a model that holds weights of `base` in these dtypes, by candle's names for them.
    pub fn new(base: &Base, dtypes: BTreeSet<String>) -> Self {
        Self { source: base.source().into(), hash: base.hash().into(), dtypes }
    }
}

/// How a model's LoRA adapters are applied. Their ranks are those of their tensors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LoraSettings {
    /// An adapter's output is scaled by `alpha / rank`.
    pub alpha: f64,
    /// The probability of dropout on an adapter's input.
    pub dropout: f32,
    /// The layers that have another alpha.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub alphas: BTreeMap<String, f64>,
    /// The targets that `Lora` was given. An imported adapter has none.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub targets: BTreeSet<String>,
    /// The settings of an imported adapter that `Lora` lacks. Such an adapter cannot be resumed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unsupported: BTreeSet<String>,
}

impl LoraSettings {
    /// With one alpha for all layers, and no targets yet.
    pub fn new(alpha: f64, dropout: f32) -> Self {
        Self { alpha, dropout, ..Self::default() }
    }

    /// `Lora` always has a target, so settings with none are those of an adapter as PEFT saved it.
    pub(crate) fn is_imported(&self) -> bool {
        self.targets.is_empty()
    }
}
