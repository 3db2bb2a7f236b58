use candle_core::{Device, ModuleT, Tensor};
use rekindle_state::{
    Stream,
    rand::{Rng as _, RngCore},
};

use crate::{Result, error::require};

/// Dropout whose masks come from a seeded [`Stream`]. It takes the place of candle's, whose masks
/// cannot be repeated on the CPU.
#[derive(Clone, Debug)]
pub struct Dropout {
    probability: f32,
    stream: Stream,
}

impl Dropout {
    /// Zeroes each element with this probability while training, and scales up the rest.
    ///
    /// # Errors
    ///
    /// Unless `probability` is at least 0 and below 1.
    pub fn new(probability: f32, stream: Stream) -> Result<Self> {
        require(
            (0.0..1.).contains(&probability),
            "probability",
            probability,
            "at least 0 and below 1",
        )?;
        Ok(Self { probability, stream })
    }

    /// The same as [`ModuleT::forward_t`], under the name that candle's `Dropout` also has.
    pub fn forward(&self, xs: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        if !train || self.probability == 0. {
            return Ok(xs.clone());
        }
        let scale = 1. / (1. - f64::from(self.probability));
        xs * self.keep_mask(xs)?.to_dtype(xs.dtype())?.affine(scale, 0.)?
    }

    fn keep_mask(&self, xs: &Tensor) -> candle_core::Result<Tensor> {
        let mut stream = self.stream.clone();
        if let device @ Device::Cuda(_) = xs.device() {
            // Drawing on the host would take longer than the layers around it.
            device.set_seed(stream.next_u64())?;
            return Tensor::rand(0f32, 1., xs.shape(), device)?.ge(self.probability);
        }
        // Metal's generator may race, so its masks are made here too.
        let mut draws = vec![0_u32; xs.elem_count()];
        stream.fill(&mut draws[..]);
        let threshold = (f64::from(self.probability) * 2f64.powi(32)) as u32;
        Tensor::from_vec(draws, xs.shape(), &Device::Cpu)?.ge(threshold)?.to_device(xs.device())
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        self.forward(xs, train)
    }
}
