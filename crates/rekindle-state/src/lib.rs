#![doc = include_str!("../README.md")]

mod components;
mod error;
mod fingerprint;
mod inputs;
mod integrity;
mod json;
mod metrics;
mod placement;
mod report;
mod restore_options;
mod restored;
mod rng;
mod role;
mod state;
mod stateful;
mod value;

#[doc(hidden)]
pub mod raw;

pub use candle_core;
pub use candle_nn;
pub use rand;

pub use components::Components;
pub use error::{Error, Result};
pub use fingerprint::{Fingerprint, fingerprint};
pub use inputs::{InputRecords, Inputs};
pub use integrity::Integrity;
pub use metrics::{Change, Event, MetricHistory, Metrics};
pub use placement::Placement;
pub use report::{Difference, RestoreReport};
pub use restore_options::RestoreOptions;
pub use restored::Restored;
pub use rng::{Rng, Stream};
pub use role::Role;
pub use state::State;
pub use stateful::Stateful;
pub use value::{Settings, Value};

/// The component that holds the model's weights. Weights-only loads read it.
pub const MODEL: &str = "model";
