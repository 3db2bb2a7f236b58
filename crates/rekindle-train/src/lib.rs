#![doc = include_str!("../README.md")]

mod buffers;
mod ema;
mod error;
mod exactness;
mod gradient_check;
mod gradients;
mod job;
mod optim;
mod params;
mod sampler;
mod schedule;
mod training_state;

pub use candle_core;
pub use candle_nn;
pub use rekindle_data as data;
pub use rekindle_nn as nn;
pub use rekindle_state as state;
pub use rekindle_state::Rng;
pub use rekindle_weights as weights;

pub use ema::Ema;
pub use error::{Error, Result};
pub use exactness::{ExactnessError, check_exact_resume};
pub use gradient_check::{WrongGradient, check_gradients};
pub use gradients::{Clipping, Gradients};
pub use optim::{
    Adam, AdamConfig, AdamW, Group, Muon, MuonConfig, Optimizer, Sgd, SgdConfig, StateNotSaved,
};
pub use params::{Params, ParamsReport};
pub use sampler::Sampler;
pub use schedule::{OneCycle, Plateau, Rates, Schedule, Scheduler};
pub use training_state::{NonFinite, TrainingState};
