//! Losses. That of 16-bit inputs is an `f32`.

mod binary;
mod cross_entropy;

pub use binary::{BinaryCrossEntropy, binary_cross_entropy_with_logit};
use candle_core::{Result, Tensor, bail};
pub use cross_entropy::{CrossEntropy, cross_entropy};

use crate::{
    ops::{mean_all, sum_all},
    path::widen,
};

/// How the losses of a batch's elements become its loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Each stays by itself.
    None,
}

impl Reduction {
    fn apply(self, losses: &Tensor) -> Result<Tensor> {
        match self {
            Self::Mean => mean_all(losses),
            Self::Sum => sum_all(losses),
            Self::None => Ok(losses.clone()),
        }
    }
}

/// The mean squared error. Unlike candle's, it gives the same bits on every processor.
///
/// # Errors
///
/// Unless both are floats of one shape.
pub fn mse(output: &Tensor, target: &Tensor) -> Result<Tensor> {
    if output.shape() != target.shape() {
        bail!("mse got {:?} and {:?}, and takes one shape", output.shape(), target.shape());
    }
    mean_all(&(widen(output)? - widen(target)?)?.sqr()?)
}
