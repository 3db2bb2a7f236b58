//! The checkpoint that a run has started from.

use rekindle_state::RestoreReport;

use crate::{Error, pipeline::restore::Stored, protocol::info::CheckpointInfo};

/// What a run was resumed from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resumed {
    /// The checkpoint.
    pub checkpoint: CheckpointInfo,
    /// What was restored, and which settings have changed.
    pub report: RestoreReport,
    /// The newer checkpoints that were [passed over](crate::Checkpointer::fall_back_on_damage),
    /// newest first, each with its damage.
    pub skipped: Vec<(CheckpointInfo, Error)>,
}

#[derive(Clone)]
pub struct Restored {
    /// With only what this rank sees.
    pub stored: Stored,
    pub resumed: Resumed,
}
