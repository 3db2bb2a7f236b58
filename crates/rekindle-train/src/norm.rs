//! candle's own norms take a fused path that has no backward pass, and raise no error.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder, ops};

/// Layer normalisation over the last dimension, with a backward pass.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f32,
}

/// Root-mean-square normalisation over the last dimension, with a backward pass.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
    eps: f32,
}

/// Takes the place of `candle_nn::layer_norm`, with the same `weight` and `bias`.
pub fn layer_norm(size: usize, eps: f64, builder: VarBuilder<'_>) -> Result<LayerNorm> {
    let RmsNorm { weight, eps } = rms_norm(size, eps, builder.clone())?;
    Ok(LayerNorm { weight, bias: builder.get_with_hints(size, "bias", Init::Const(0.))?, eps })
}

/// Takes the place of `candle_nn::rms_norm`, with the same `weight`.
pub fn rms_norm(size: usize, eps: f64, builder: VarBuilder<'_>) -> Result<RmsNorm> {
    Ok(RmsNorm {
        weight: builder.get_with_hints(size, "weight", Init::Const(1.))?,
        eps: eps as f32,
    })
}

impl Module for LayerNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        ops::layer_norm_slow(xs, &self.weight, &self.bias, self.eps)
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        ops::rms_norm_slow(xs, &self.weight, self.eps)
    }
}
