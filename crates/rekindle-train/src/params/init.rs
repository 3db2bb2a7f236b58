//! candle's initialisers, drawn from a seeded stream.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::init::{Init, NormalOrUniform};
use rekindle_state::Stream;

use crate::Result;

pub fn draw(init: Init, shape: &Shape, stream: &Stream) -> Result<Tensor> {
    let (dtype, device) = (DType::F32, &Device::Cpu);
    let normal =
        |mean, deviation| Ok(stream.randn(shape, dtype, device)?.affine(deviation, mean)?);
    let uniform =
        |low, high: f64| Ok(stream.rand(shape, dtype, device)?.affine(high - low, low)?);
    match init {
        Init::Const(value) => Ok(Tensor::new(value, device)?.broadcast_as(shape)?),
        Init::Randn { mean, stdev } => normal(mean, stdev),
        Init::Uniform { lo, up } => uniform(lo, up),
        Init::Kaiming { dist, fan, non_linearity } => {
            let deviation = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => normal(0., deviation),
                NormalOrUniform::Uniform => {
                    uniform(-3f64.sqrt() * deviation, 3f64.sqrt() * deviation)
                }
            }
        }
    }
}
