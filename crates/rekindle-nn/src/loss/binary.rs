use candle_core::{Result, Tensor, bail};

use super::Reduction;
use crate::{ops::softplus, path::widen};

/// The binary cross-entropy between logits and targets from 0 to 1, as PyTorch's
/// `BCEWithLogitsLoss` has it. candle's is not finite from a logit of 17 on.
///
/// ```
/// use rekindle_nn::candle_core::{Device, Tensor};
/// use rekindle_nn::loss::{BinaryCrossEntropy, Reduction};
///
/// let logits = Tensor::new(&[100f32, 100.], &Device::Cpu)?;
/// let targets = Tensor::new(&[1u8, 0], &Device::Cpu)?;
/// let losses = BinaryCrossEntropy::new().reduction(Reduction::None).of_logits(&logits, &targets)?;
/// assert_eq!(losses.to_vec1::<f32>()?, [0., 100.]);
/// # Ok::<(), rekindle_nn::candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BinaryCrossEntropy {
    reduction: Reduction,
    positive_weights: Option<Tensor>,
}

/// Short for `BinaryCrossEntropy::new().of_logits(logits, targets)`, under candle's name.
///
/// # Errors
///
/// As [`BinaryCrossEntropy::of_logits`].
pub fn binary_cross_entropy_with_logit(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    BinaryCrossEntropy::new().of_logits(logits, targets)
}

impl BinaryCrossEntropy {
    /// The mean, with no weights.
    pub fn new() -> Self {
        Self::default()
    }

    /// By default it is the mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// How much a positive target counts, as PyTorch's `pos_weight`. It broadcasts to the logits.
    pub fn positive_weights(self, weights: &Tensor) -> Self {
        Self { positive_weights: Some(weights.clone()), ..self }
    }

    /// The loss. The targets may have any dtype.
    ///
    /// # Errors
    ///
    /// Unless the logits are floats, and the targets have their shape.
    pub fn of_logits(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        if logits.shape() != targets.shape() {
            bail!(
                "binary cross-entropy got logits of {:?} and targets of {:?}, and takes one shape",
                logits.shape(),
                targets.shape()
            );
        }
        let logits = widen(logits)?;
        let cost_if_negative = softplus(&logits)?;
        if logits.elem_count() == 0 {
            return self.reduction.apply(&cost_if_negative);
        }
        let mut cost_if_positive = softplus(&logits.neg()?)?;
        if let Some(weights) = &self.positive_weights {
            let weights = weights.to_dtype(logits.dtype())?.broadcast_as(logits.shape())?;
            cost_if_positive = (cost_if_positive * weights)?;
        }
        let targets = targets.to_dtype(logits.dtype())?;
        let losses = ((cost_if_positive * &targets)? + (cost_if_negative * (1. - targets)?)?)?;
        self.reduction.apply(&losses)
    }
}
