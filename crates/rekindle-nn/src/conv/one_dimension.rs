use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Conv1dConfig, Conv2dConfig, VarBuilder};

use super::{Conv2d, check_config};
use crate::probing;

/// A convolution over `(batch, channels, length)`. On the CPU, the gradient of candle's is wrong for a
/// batch of more than one.
///
/// ```
/// use rekindle_nn::candle_core::{Device, Module, Tensor};
/// use rekindle_nn::{Conv1d, Conv1dConfig};
///
/// let conv = Conv1d::new(Tensor::new(&[[[1f32, 1.]]], &Device::Cpu)?, None, Conv1dConfig::default());
/// let signal = Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?;
/// assert_eq!(conv.forward(&signal)?.flatten_all()?.to_vec1::<f32>()?, [3., 5.]);
/// # Ok::<(), rekindle_nn::candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Conv1d {
    weight: Tensor,
    bias: Option<Tensor>,
    config: Conv1dConfig,
}

/// A convolution with a `weight` and a `bias`.
///
/// # Errors
///
/// If `config` has no group, or `builder` cannot give weights of these sizes.
pub fn conv1d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv1dConfig,
    builder: VarBuilder<'_>,
) -> Result<Conv1d> {
    check_config(without_padding(config))?;
    let stock = candle_nn::conv1d(in_channels, out_channels, kernel_size, config, builder)?;
    Ok(Conv1d::new(stock.weight().clone(), stock.bias().cloned(), config))
}

/// [`conv1d`], with a `weight` alone.
///
/// # Errors
///
/// As [`conv1d`].
pub fn conv1d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    config: Conv1dConfig,
    builder: VarBuilder<'_>,
) -> Result<Conv1d> {
    check_config(without_padding(config))?;
    let stock = candle_nn::conv1d_no_bias(in_channels, out_channels, kernel_size, config, builder)?;
    Ok(Conv1d::new(stock.weight().clone(), None, config))
}

impl Conv1d {
    /// From a weight of `(out_channels, in_channels / groups, kernel_size)`.
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: Conv1dConfig) -> Self {
        Self { weight, bias, config }
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The padding, stride, dilation and groups.
    pub fn config(&self) -> &Conv1dConfig {
        &self.config
    }
}

impl Module for Conv1d {
    /// It is a convolution over an image of one row.
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        if xs.rank() != 3 || self.weight.rank() != 3 {
            bail!(
                "conv1d got {:?} and has a weight of {:?}; both need three dimensions",
                xs.shape(),
                self.weight.shape()
            );
        }
        let padding = self.config.padding;
        let row = xs.pad_with_zeros(2, padding, padding)?.unsqueeze(2)?;
        let weight = probing::weight(&self.weight).unsqueeze(2)?;
        Conv2d::new(weight, self.bias.clone(), without_padding(self.config))
            .forward(&row)?
            .squeeze(2)
    }
}

/// A padding of the image would add rows too.
fn without_padding(config: Conv1dConfig) -> Conv2dConfig {
    let Conv1dConfig { stride, dilation, groups, .. } = config;
    Conv2dConfig { stride, dilation, groups, ..Conv2dConfig::default() }
}
