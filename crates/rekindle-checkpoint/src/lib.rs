#![doc = include_str!("../README.md")]

mod background;
mod band;
mod checkpoint;
mod checkpointer;
mod compat;
mod due;
mod error;
mod fit;
mod format;
mod import;
mod info;
mod inspect;
mod load;
mod log;
mod mailbox;
mod manage;
mod pick;
mod progress;
mod ranks;
mod resume;
mod retention;
mod run;
mod runs;
mod save;
mod save_options;
mod storage;
mod store;
mod sweep;
mod threads;
mod writer;

pub use candle_core;
pub use jiff;
pub use object_store;
pub use rekindle_runtime as runtime;
pub use rekindle_state as state;
pub use rekindle_state::{
    Components, RestoreOptions, RestoreReport, Rng, Settings, Stateful, Value, candle_nn,
};
pub use serde_json;

pub use checkpoint::Checkpoint;
pub use checkpointer::Checkpointer;
pub use compat::{
    CheckpointManifest, ResumeCheckpoint, TrainingLoopState, load_training_checkpoint_if_available,
    save_model_checkpoint,
};
pub use error::{Error, ErrorKind, Result};
pub use import::{ImportOptions, Imported};
pub use info::CheckpointInfo;
pub use inspect::{
    ComponentInfo, Damage, Description, Diff, ExportOptions, Exported, Origin, SettingChange,
    TensorDiff, TensorInfo, ValueDiff, Verification,
};
pub use manage::Repaired;
pub use pick::Pick;
pub use progress::Progress;
pub use ranks::{RankedRun, Ranks};
pub use resume::Resumed;
pub use retention::Keep;
pub use run::Run;
pub use save_options::SaveOptions;
pub use store::Store;

/// What `rekindle-torch` imports through. It is public only because that is a separate crate, and
/// may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::import::{Folder, Foreign, error};
}
