#![doc = include_str!("../README.md")]

// The layers, from the top. Each knows only those below it.
mod api;

mod session;

mod pipeline;

mod protocol;

mod format;

mod storage;

mod base;

pub use candle_core;
pub use object_store;
pub use rekindle_runtime as runtime;
pub use rekindle_state as state;
pub use rekindle_state::{
    Components, MetricHistory, Metrics, RestoreOptions, RestoreReport, Rng, Settings, Stateful,
    Value, candle_nn,
};
pub use rekindle_weights as weights;
pub use rekindle_weights::{ExportOptions, Exported};

pub use api::{
    checkpoint::Checkpoint,
    checkpointer::Checkpointer,
    copy::{Copied, CopyOptions},
    import::{ImportOptions, Imported},
    inspect::{
        ComponentInfo, Damage, Description, Diff, Origin, SettingChange, TensorDiff, TensorInfo,
        ValueDiff, Verification,
    },
    manage::{PruneOptions, Pruned, Repaired, Spared},
    pick::Pick,
    run::{RankedRun, Run},
    store::Store,
    syvain::{
        CheckpointManifest, ResumeCheckpoint, TrainingLoopState,
        load_training_checkpoint_if_available, save_model_checkpoint,
    },
};
pub use base::{
    error::{Error, ErrorKind, Result},
    progress::Progress,
};
pub use protocol::{info::CheckpointInfo, retention::Keep};
pub use session::{Processes, Ranks, Resumed, SaveOptions, Solo};

/// What `rekindle-torch` imports through. It is public only because that is a separate crate, and
/// may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::api::import::{Folder, Foreign, error};
}
