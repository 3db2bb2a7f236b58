use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::log::Entry;

/// What the log records of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Unique in its store, and the name of its directory under `checkpoints/`.
    pub id: String,
    /// The step at which it was saved.
    pub step: u64,
    /// Its [label](crate::SaveOptions::label).
    pub label: Option<String>,
    /// When it was written, by its writer's clock. Nothing is decided by this.
    pub created: Timestamp,
    /// The bytes in all the shards that it needs, shared ones included.
    pub size: u64,
    /// Its [metrics](crate::SaveOptions::metric).
    pub metrics: BTreeMap<String, f64>,
    /// Whether it is kept whatever the rules say.
    pub pinned: bool,
    /// Whether a fallback, rollback or repair found it damaged.
    pub damaged: bool,
}

impl CheckpointInfo {
    pub(crate) fn new(entry: &Entry) -> Self {
        let Entry { id, created, size, label, metrics, pinned, damaged, .. } = entry.clone();
        Self { id: id.to_string(), step: id.step, label, created, size, metrics, pinned, damaged }
    }
}
