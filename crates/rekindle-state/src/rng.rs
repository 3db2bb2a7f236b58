use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use candle_core::{DType, Device, Shape, Tensor};
use parking_lot::Mutex;
use rand::{Rng as _, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal, StandardUniform};
use serde::Serialize;
use twox_hash::XxHash3_128;

use crate::{Restored, Result, State, Stateful};

/// A seeded source of named, independent random streams, whose positions are saved.
///
/// A stream depends only on the seed and its name, so drawing from one never moves another. Give
/// evaluation and sampling streams of their own, and training's bits stay the same with or without
/// them. Clones of an `Rng` share its streams.
#[derive(Clone, Debug)]
pub struct Rng {
    seed: u64,
    rank: u32,
    streams: Arc<Mutex<BTreeMap<String, Stream>>>,
}

/// One stream of an [`Rng`]. Clones share their position.
///
/// It implements the generator traits of `rand` 0.9 and 0.10.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Mutex<ChaCha8Rng>>);

/// Keeps the keys of users' streams apart from those of the device's seeds.
#[derive(Clone, Copy)]
enum Purpose {
    Stream = 0,
    Device = 1,
}

impl Rng {
    /// A source whose streams are all at their start.
    pub fn seeded(seed: u64) -> Self {
        Self { seed, rank: 0, streams: Arc::default() }
    }

    /// The source for one rank of a job, at its start. No two ranks draw alike, and rank 0 draws
    /// as a single process does.
    #[must_use]
    pub fn for_rank(self, rank: usize) -> Self {
        Self { rank: rank as u32, ..Self::seeded(self.seed) }
    }

    /// The stream with this name. Asking again gives the same stream, where it now stands.
    pub fn stream(&self, name: &str) -> Stream {
        let start =
            || Stream(Arc::new(Mutex::new(self.generator(Purpose::Stream, name.as_bytes()))));
        self.streams.lock().entry(name.to_owned()).or_insert_with(start).clone()
    }

    /// Seeds the generator behind candle's own `rand` and `randn` from the seed and `step`.
    ///
    /// A GPU's generator does not tell its position, so call this before each step. It does
    /// nothing for the CPU, whose generator candle cannot seed: use a [`Stream`] there.
    pub fn reseed_device(&self, device: &Device, step: u64) -> Result<()> {
        if !device.is_cpu() {
            device.set_seed(self.generator(Purpose::Device, &step.to_le_bytes()).next_u64())?;
        }
        Ok(())
    }

    /// Stored positions mean something only under this key, so it is part of the format.
    fn generator(&self, purpose: Purpose, name: &[u8]) -> ChaCha8Rng {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&self.seed.to_le_bytes());
        key[8] = purpose as u8;
        key[12..16].copy_from_slice(&self.rank.to_le_bytes());
        key[16..].copy_from_slice(&XxHash3_128::oneshot(name).to_le_bytes());
        ChaCha8Rng::from_seed(key)
    }
}

impl Stateful for Rng {
    fn state(&self) -> Result<State> {
        #[derive(Serialize)]
        struct Settings {
            seed: u64,
        }
        let streams = self.streams.lock();
        let positions: BTreeMap<String, u128> = streams
            .iter()
            .map(|(name, stream)| (name.clone(), stream.0.lock().get_word_pos()))
            .filter(|(_, position)| *position > 0)
            .collect();
        Ok(State::new()
            .kind("chacha8")
            .settings(&Settings { seed: self.seed })
            .value(&positions)
            .private())
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        let positions: BTreeMap<String, u128> = restored.value()?;
        for stream in self.streams.lock().values() {
            stream.0.lock().set_word_pos(0);
        }
        for (name, position) in positions {
            self.stream(&name).0.lock().set_word_pos(position);
        }
        Ok(())
    }
}

impl Stream {
    /// A tensor of values drawn evenly from `[0, 1)`. They are drawn on the host as `f32`, so they
    /// are the same on every device; a 16-bit `dtype` can round one up to 1.
    pub fn rand(&self, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
        self.tensor(StandardUniform, shape.into(), dtype, device)
    }

    /// A tensor of standard normal values. They are drawn on the host as `f32`, so they are the
    /// same on every device.
    pub fn randn(&self, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
        self.tensor(StandardNormal, shape.into(), dtype, device)
    }

    /// [`rand`](Self::rand), with the shape, dtype and device of `like`.
    pub fn rand_like(&self, like: &Tensor) -> Result<Tensor> {
        self.rand(like.shape(), like.dtype(), like.device())
    }

    /// [`randn`](Self::randn), with the shape, dtype and device of `like`.
    pub fn randn_like(&self, like: &Tensor) -> Result<Tensor> {
        self.randn(like.shape(), like.dtype(), like.device())
    }

    fn tensor(
        &self,
        distribution: impl Distribution<f32>,
        shape: Shape,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let values: Vec<f32> =
            (&mut *self.0.lock()).sample_iter(distribution).take(shape.elem_count()).collect();
        Ok(Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)?)
    }
}

impl RngCore for Stream {
    fn next_u32(&mut self) -> u32 {
        self.0.lock().next_u32()
    }

    fn next_u64(&mut self) -> u64 {
        self.0.lock().next_u64()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        self.0.lock().fill_bytes(bytes);
    }
}

impl rand_core::TryRng for Stream {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(self.next_u32())
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(self.next_u64())
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.fill_bytes(bytes);
        Ok(())
    }
}
