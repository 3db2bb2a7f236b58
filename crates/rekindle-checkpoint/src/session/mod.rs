//! One driver for resuming and saving. A single process is a job of one rank.
//!
//! The [`Driver`] runs on the training thread, and is the only part that talks to other ranks
//! through the user's transport. Each save runs on a [`background`] thread, in a [`Saver`].

mod background;
mod best;
mod driver;
mod due;
mod follower;
mod late;
mod leader;
mod messages;
mod outage;
mod peers;
mod ranks;
mod resume;
mod resumed;
mod save_options;
mod saver;

pub use driver::{Driver, ReadFrom};
pub use due::Triggers;
pub use leader::{Leader, RunInfo};
pub use outage::Tolerance;
pub use peers::{Processes, Solo};
pub use ranks::Ranks;
use rekindle_state::RestoreOptions;
pub use resumed::Resumed;
pub use save_options::SaveOptions;
pub use saver::{OnCommit, Saver};

use crate::{protocol::retention::Keep, storage::Storage};

/// The settings of a [`Checkpointer`](crate::Checkpointer).
pub struct Config {
    pub storage: Storage,
    pub experiment: String,
    pub restore: RestoreOptions,
    pub may_fall_back: bool,
    pub triggers: Triggers,
    pub keep: Vec<Keep>,
    pub allow_non_finite: bool,
    pub tolerance: Tolerance,
    pub snapshot_limits: rekindle_device::Limits,
}
