//! What PEFT's LoRA adapters are made of: the names of their tensors, and their configuration.

mod names;

pub use names::{
    DOWN_MODULE, LayerKind, Matrix, PREFIX, UP_MODULE, is_adapter, selects, without_prefix,
};
