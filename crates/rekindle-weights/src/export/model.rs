//! The model that an export is made from.

use std::{collections::BTreeMap, error::Error as StdError, fmt};

use candle_core::{DType, Tensor};
use rekindle_state::Role;

use crate::ModelSettings;

/// Supplies the values of a [`TrainedModel`]'s tensors, a few at a time.
pub trait TensorSource {
    /// Called before the bulk of the reading, with each tensor that will be loaded then.
    fn expect(&self, _names: &[&str]) {}

    /// These tensors, in this order, on the CPU.
    ///
    /// # Errors
    ///
    /// The export passes any error on as [`Error::Source`](crate::Error::Source).
    fn load(&self, names: &[&str]) -> Result<Vec<Tensor>, Box<dyn StdError + Send + Sync>>;
}

/// What is known of a tensor before it is loaded.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) role: Role,
}

impl TensorSpec {
    /// The [`TensorSource`] has to give a tensor of this dtype and shape.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>, role: Role) -> Self {
        Self { dtype, shape: shape.into(), role }
    }
}

/// A model to export: the tensors that training has stored, and what else it has recorded.
///
/// `rekindle-checkpoint` makes one of a checkpoint, so most programs call `Checkpoint::export`,
/// `export_adapter` or `export_merged` instead.
pub struct TrainedModel<'a> {
    pub(super) tensors: BTreeMap<String, TensorSpec>,
    pub(super) settings: ModelSettings,
    pub(super) source: &'a dyn TensorSource,
}

impl<'a> TrainedModel<'a> {
    /// A model of these tensors, whose values come from `source`.
    pub fn new(
        tensors: BTreeMap<String, TensorSpec>,
        settings: ModelSettings,
        source: &'a dyn TensorSource,
    ) -> Self {
        Self { tensors, settings, source }
    }
}

impl fmt::Debug for TrainedModel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrainedModel").field("settings", &self.settings).finish_non_exhaustive()
    }
}
