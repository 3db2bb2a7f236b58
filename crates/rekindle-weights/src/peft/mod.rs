//! What PEFT's LoRA adapters are made of: the names of their tensors, and their configuration.

mod config;
mod import;
mod names;
mod patterns;

pub(crate) use config::Config;
pub use import::ImportedAdapter;
pub(crate) use import::{CONFIG_EXTRA, TOKENIZER_EXTRA};
pub use names::{
    DOWN_MODULE, LayerKind, Matrix, PREFIX, UP_MODULE, is_adapter, selects, without_prefix,
};
