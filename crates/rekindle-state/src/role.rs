use serde::{Deserialize, Serialize};

/// What a tensor is to the run. It decides how the tensor is checked and where it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Weights or optimizer state. A NaN or an infinity in it refuses the save.
    Trainable,
    /// Weights that do not change. They are stored apart from those that do.
    Frozen,
    /// Anything else, such as masks and running statistics, which may hold infinities. By default it
    /// is [private](crate::Placement::Private) to its rank.
    Buffer,
}

impl Role {
    /// The role that a parameter has by default: BatchNorm's `running_mean` and `running_var` are
    /// buffers, and all else is trainable. A `VarBuilder` tells only the name.
    pub fn of_name(name: &str) -> Self {
        match name.rsplit('.').next() {
            Some("running_mean" | "running_var") => Self::Buffer,
            _ => Self::Trainable,
        }
    }
}
