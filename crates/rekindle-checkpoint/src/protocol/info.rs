use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::{format::Entry, protocol::log::Lineage};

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
    /// The finite values that were [recorded](rekindle_state::Metrics) at its step: up to 64, with
    /// those that the run's rules need first.
    pub recorded: BTreeMap<String, f64>,
    /// Whether it is kept whatever the rules say.
    pub pinned: bool,
    /// Whether a fallback, rollback or repair found it damaged.
    pub damaged: bool,
    /// Whether a rollback has left it behind, so that the head does not descend from it. No
    /// [rule](crate::Keep) keeps such a checkpoint.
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
            recorded: entry.recorded.clone(),
            pinned: entry.pinned,
            damaged: entry.damaged,
            abandoned: false,
        }
    }

    pub(crate) fn placed(entry: &Entry, lineage: &Lineage) -> Self {
        Self { abandoned: !lineage.contains(entry), ..Self::new(entry) }
    }
}
