//! The view of a state that rekindle's own crates save and restore through.
//!
//! It is public only because they are separate crates, and may change in any release.

mod inputs;
mod live;
mod model;
mod plan;
mod settings;

pub use inputs::{InputRecords, Inputs, with_inputs};
pub use live::{Live, LiveComponent, LiveTensor, LiveValue};
pub use model::{BaseSettings, LoraSettings, ModelSettings, PEFT_PREFIX, without_peft_prefix};
pub use plan::{Cut, Outline, Plan, StoredComponent, StoredTensor, Target};
pub use settings::{PairImported, SettingPair, compare};

use crate::{Placement, Role};
pub use crate::{
    base::{BaseTensor, base_folder, base_tensors},
    fingerprint::fingerprint_as,
    json::{Json, JsonText, canonical, decode, encode},
    metrics::{Delta, Feed, Listener, Restore, Unsaved},
    restored::brings_value,
    rng::{set_stream_positions, stream_positions},
};

/// The path of the component `name` within the state at `parent`. The outermost path is empty.
pub(crate) fn child_path(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}/{name}") }
}

/// The name under which the state at `path` is stored.
pub(crate) fn component_name(path: &str) -> &str {
    if path.is_empty() { crate::MODEL } else { path }
}

/// Whether `name` is `ancestor` or lies below it.
fn is_within(name: &str, ancestor: &str, separator: char) -> bool {
    match name.strip_prefix(ancestor) {
        Some(rest) => rest.is_empty() || rest.starts_with(separator),
        None => false,
    }
}

/// Tells the buffers of candle's layers by their names, since a `VarBuilder` does not.
pub fn usual_role(name: &str) -> Role {
    match name.rsplit('.').next() {
        Some("running_mean" | "running_var") => Role::Buffer,
        _ => Role::Trainable,
    }
}

/// The dimensions of the whole, for a rank whose tensor has these.
pub fn whole_dims(placement: Placement, dims: &[usize]) -> Vec<usize> {
    let mut whole = dims.to_vec();
    if let Placement::Sliced { dim, total, .. } = placement
        && let Some(len) = whole.get_mut(dim)
    {
        *len = total;
    }
    whole
}
