//! Ways to read a checkpoint that need no model.

mod describe;
mod diff;
mod export;
mod verify;

pub use describe::{ComponentInfo, Description, Origin, SettingChange, TensorInfo};
pub use diff::{Diff, TensorDiff, ValueDiff};
pub(crate) use verify::Verifier;
pub use verify::{Damage, Verification};
