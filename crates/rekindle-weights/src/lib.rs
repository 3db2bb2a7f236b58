#![doc = include_str!("../README.md")]

mod base;
mod error;
mod export;
pub mod file_name;
mod header;
#[cfg(feature = "hub")]
mod hub;
mod index;
pub mod peft;
mod provenance;
mod settings;
mod stamp;
pub mod text;
mod transformers;

pub use candle_core;

pub use base::{Base, BaseRecord, BaseTensor};
pub use error::{Error, Result};
pub use export::{ExportOptions, Exported, TensorSource, TensorSpec, TrainedModel};
#[cfg(feature = "hub")]
pub use hub::{Download, Hub, Pretrained};
pub use index::ShardIndex;
pub use provenance::Provenance;
pub use settings::{BaseSettings, LoraSettings, ModelSettings};
pub use transformers::Task;
