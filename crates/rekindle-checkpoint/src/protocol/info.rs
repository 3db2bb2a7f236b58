use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Result,
    base::threads,
    format::{Entry, Manifest},
    protocol::{expiry::committed_manifest, log::Lineage, retention::Keep},
    storage::Storage,
};

/// What the log records of a checkpoint.
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Components, SaveOptions, Store};
///
/// let mut step = 100;
/// let mut state = Components::new().with_step(&mut step);
/// let mut run = Checkpointer::new(&Store::memory(), "demo").resume(&mut state)?;
/// let info = run.save_with(&state, &SaveOptions::new().label("warmed up"))?;
/// assert_eq!(info.step, 100);
/// assert_eq!(info.label.as_deref(), Some("warmed up"));
/// assert!(!info.pinned);
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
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
    /// The finite values that were [recorded](rekindle_state::Metrics) at its step.
    pub recorded: BTreeMap<String, f64>,
    /// The rules that it was saved under. With none, only a prune or a drop removes it.
    pub rules: Vec<Keep>,
    /// Whether it is kept whatever the rules say.
    pub pinned: bool,
    /// Whether a fallback, rollback or repair found it damaged.
    pub damaged: bool,
    /// Whether the head does not descend from it, as after a rollback or an import that replaced its
    /// run. [`Keep`] says for how long such a checkpoint stays.
    pub abandoned: bool,
}

impl CheckpointInfo {
    /// For the head, or one of its ancestors.
    pub(crate) fn new(entry: &Entry) -> Self {
        Self {
            id: entry.id.to_string(),
            step: entry.id.step,
            label: entry.label.clone(),
            created: entry.created,
            size: entry.size,
            metrics: entry.metrics.clone(),
            recorded: entry.with_late_values(&entry.recorded),
            rules: entry.rules.iter().map(Keep::from_rule).collect(),
            pinned: entry.pinned,
            damaged: entry.damaged,
            abandoned: false,
        }
    }

    /// Likewise, with the recorded values that the log leaves out.
    pub(crate) fn with_manifest(entry: &Entry, manifest: &Manifest) -> Self {
        Self { recorded: entry.with_late_values(&manifest.recorded), ..Self::new(entry) }
    }

    /// Describes each entry. Only for one with many recorded values does it read the manifest.
    pub(crate) fn of_all(
        storage: &Storage,
        entries: &[Arc<Entry>],
        lineage: &Lineage,
    ) -> Result<Vec<Self>> {
        let describe = |entry: &Arc<Entry>, _: &mut _| {
            let manifest = entry.has_more_recorded.then(|| committed_manifest(storage, entry));
            let info = match manifest {
                Some(Ok(manifest)) => Self::with_manifest(entry, &manifest),
                // A listing must work on a damaged store, and beside a trainer.
                _ => Self::new(entry),
            };
            Ok(Self { abandoned: !lineage.contains(entry), ..info })
        };
        let must_read = entries.iter().any(|entry| entry.has_more_recorded);
        threads::map(if must_read { storage.profile().readers } else { 1 }, entries, describe)
    }
}
