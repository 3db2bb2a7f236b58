//! What PEFT's LoRA adapters are made of: the names of their tensors, and their configuration.

mod config;
mod import;
mod names;

pub(crate) use config::Config;
pub use import::{CONFIG_EXTRA, ImportedAdapter};
pub use names::{
    DOWN_MODULE, LayerKind, Matrix, PREFIX, UP_MODULE, is_adapter, selects, without_prefix,
};
