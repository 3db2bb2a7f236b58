#![doc = include_str!("../README.md")]

mod collate;
mod content;
mod dataset;
mod error;
mod files;
mod identity;
mod loader;
mod mixture;
mod order;
mod padding;
mod tokens;

pub use candle_core;
pub use rekindle_state::{Stream, rand};

pub use collate::Collate;
pub use dataset::{Dataset, FromFn, Map, from_fn};
pub use error::{BoxError, Error, Result};
pub use identity::Identity;
pub use loader::Loader;
pub use mixture::Mixture;
pub use padding::{Padded, pad};
pub use tokens::{Tokens, Width, Windows};

pub use order::{Position, shuffled_index};
