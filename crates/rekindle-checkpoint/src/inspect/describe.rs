use std::collections::BTreeMap;

use candle_core::DType;
use rekindle_state::Role;
use serde::{Serialize, Serializer};

use crate::{
    Checkpoint, CheckpointInfo,
    format::manifest::{Component, Tensor},
};

/// All that a checkpoint says about itself.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// Its id, step, label and so on.
    #[serde(flatten)]
    pub info: CheckpointInfo,
    /// The experiment that it belongs to. Empty for an import that was given none.
    pub experiment: String,
    /// The process that saved it.
    pub run_id: String,
    /// How many ranks saved it. What is private to a rank after the first is in components named
    /// like `rng@3`.
    pub world_size: usize,
    /// The releases of candle and rekindle that saved it.
    pub versions: BTreeMap<String, String>,
    /// The settings that were changed since the checkpoint that its run resumed from.
    pub changed: Vec<SettingChange>,
    /// Where it came from, if it was imported.
    pub origin: Option<Origin>,
    /// What it holds, by name.
    pub components: BTreeMap<String, ComponentInfo>,
}

/// A setting that a run was [allowed to change](crate::Checkpointer::allow_change), and did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SettingChange {
    /// Such as `optimizer.lr`.
    pub name: String,
    /// What it was.
    pub from: String,
    /// What it became.
    pub to: String,
}

/// Where an imported checkpoint came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Origin {
    /// The file, folder or store.
    pub source: String,
    /// The id that it has in that store, if it is a [fork](Checkpoint::fork).
    pub parent: Option<String>,
    /// The source's plain values that no component holds, such as its epoch.
    pub extras: BTreeMap<String, serde_json::Value>,
}

/// One component of a checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ComponentInfo {
    /// Its [kind](rekindle_state::State::kind).
    pub kind: Option<String>,
    /// Its settings, as they are stored.
    pub settings: Option<serde_json::Value>,
    /// Its value, as it is stored.
    pub value: Option<serde_json::Value>,
    /// Its tensors, by name.
    pub tensors: BTreeMap<String, TensorInfo>,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its dtype. In JSON it has candle's name, such as `bf16`.
    #[serde(serialize_with = "dtype_name")]
    pub dtype: DType,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// What it is to the run.
    pub role: Role,
    /// Its size in bytes.
    pub size: u64,
}

impl Checkpoint {
    /// Its components, settings and tensors. Nothing more is read.
    pub fn describe(&self) -> Description {
        let manifest = &self.stored.manifest;
        let changed = manifest.changed.iter().cloned();
        let components = manifest.components.iter();
        Description {
            info: self.info().clone(),
            experiment: manifest.experiment.clone(),
            run_id: manifest.run_id.clone(),
            world_size: manifest.world_size,
            versions: manifest.versions.clone(),
            changed: changed
                .map(|c| SettingChange { name: c.name, from: c.from, to: c.to })
                .collect(),
            origin: manifest.origin.clone().map(|origin| Origin {
                source: origin.source,
                parent: origin.parent.map(|id| id.to_string()),
                extras: origin.extras,
            }),
            components: components.map(|(name, c)| (name.clone(), ComponentInfo::new(c))).collect(),
        }
    }
}

impl ComponentInfo {
    fn new(component: &Component) -> Self {
        let tensors = component.tensors.iter();
        Self {
            kind: component.kind.clone(),
            settings: component.settings.clone(),
            value: component.value.clone(),
            tensors: tensors
                .map(|(name, tensor)| (name.clone(), TensorInfo::new(tensor)))
                .collect(),
        }
    }
}

impl TensorInfo {
    pub(super) fn new(tensor: &Tensor) -> Self {
        let Tensor { dtype, ref shape, role, .. } = *tensor;
        Self { dtype, shape: shape.clone(), role, size: tensor.size() }
    }
}

fn dtype_name<S: Serializer>(dtype: &DType, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(dtype.as_str())
}
