#![doc = include_str!("../README.md")]

mod base;
mod error;
mod export;
pub mod file_name;
mod header;
mod index;
pub mod peft;
mod settings;
pub mod text;

pub use candle_core;

pub use base::{Base, BaseTensor};
pub use error::{Error, Result};
pub use export::{ExportOptions, Exported, TensorSource, TensorSpec, TrainedModel};
pub use index::ShardIndex;
pub use settings::{BaseSettings, LoraSettings, ModelSettings};
