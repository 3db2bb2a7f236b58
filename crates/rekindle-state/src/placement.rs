use serde::{Deserialize, Serialize};

/// How the ranks of a job share a tensor. In a single process it makes no difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Placement {
    /// Every rank has the same bits, which are stored once. If they differ, nothing is committed.
    /// This is the default, except for [buffers](crate::Role::Buffer).
    Replicated,
    /// Each rank has a tensor of its own, and each is stored.
    Private,
    /// This rank has one slice. Together the ranks' slices have to cover the whole exactly once,
    /// and a restore may slice it in any other way.
    Sliced {
        /// The dimension that is cut.
        dim: usize,
        /// Where along it this rank's tensor begins.
        start: usize,
        /// Its length in the whole.
        total: usize,
    },
}
