use serde::{Deserialize, Serialize};

/// How the ranks of a job share a tensor. In a single process it makes no difference.
///
/// # Example
///
/// ```
/// use rekindle_state::candle_core::{DType, Device, Tensor};
/// use rekindle_state::{Placement, Restored, Result, Role, State, Stateful, fingerprint};
///
/// /// Some of the rows of an embedding table that has 100.
/// struct Shard { rows: Tensor, start: usize }
///
/// impl Stateful for Shard {
///     fn state(&self) -> Result<State> {
///         let placement = Placement::Sliced { dim: 0, start: self.start, total: 100 };
///         Ok(State::new().tensor("table", &self.rows, Role::Trainable).place("table", placement))
///     }
///
///     fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
///         Ok(())
///     }
/// }
///
/// let rows = Tensor::zeros((50, 8), DType::F32, &Device::Cpu)?;
/// assert!(fingerprint(&Shard { rows: rows.clone(), start: 50 }).is_ok());
/// assert!(fingerprint(&Shard { rows, start: 60 }).is_err()); // reaches past row 100
/// # Ok::<(), rekindle_state::Error>(())
/// ```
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

impl Placement {
    /// The dimensions of the whole tensor, for a rank whose own has `dims`.
    pub fn whole_dims(self, dims: &[usize]) -> Vec<usize> {
        let mut whole = dims.to_vec();
        if let Self::Sliced { dim, total, .. } = self
            && let Some(len) = whole.get_mut(dim)
        {
            *len = total;
        }
        whole
    }
}
