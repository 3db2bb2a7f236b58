#![doc = include_str!("../README.md")]

mod dropout;
mod error;
mod exactness;
mod gradients;
mod norm;
mod optim;
mod params;
mod sampler;
mod schedule;
mod training_state;

pub use candle_core;
pub use candle_nn;
pub use rekindle_state as state;
pub use rekindle_state::Rng;

pub use dropout::Dropout;
pub use error::{Error, Result};
pub use exactness::{ExactnessError, check_exact_resume};
pub use gradients::{Clipping, Gradients};
pub use norm::{LayerNorm, RmsNorm, layer_norm, rms_norm};
pub use optim::{Adam, AdamConfig, AdamW, Group, Optimizer, Sgd, SgdConfig, StateNotSaved};
pub use params::{Params, ParamsReport};
pub use sampler::Sampler;
pub use schedule::{OneCycle, Plateau, Rates, Schedule, Scheduler};
pub use training_state::TrainingState;
