#![doc = include_str!("../README.md")]

mod components;
mod error;
mod fingerprint;
mod integrity;
mod json;
mod placement;
mod report;
mod restore_options;
mod restored;
mod rng;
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
pub use integrity::Integrity;
pub use placement::Placement;
pub use report::{Difference, RestoreReport};
pub use restore_options::RestoreOptions;
pub use restored::Restored;
pub use rng::{Rng, Stream};
pub use state::{Role, State};
pub use stateful::Stateful;
pub use value::{Settings, Value};

/// The component that holds the model's weights. Weights-only loads read it.
pub const MODEL: &str = "model";
