#![doc = include_str!("../README.md")]

mod activation;
mod attention;
mod conv;
mod cpu;
mod dropout;
mod embedding;
mod graph;
mod linear;
mod lora;
pub mod loss;
mod norm;
mod path;
mod pool;
pub mod rotary_emb;
mod softmax;

pub use candle_core;
pub use candle_nn::{self, Conv2dConfig, LayerNormConfig};
pub use conv::{Conv2d, conv2d, conv2d_no_bias};
pub use dropout::Dropout;
pub use embedding::{Embedding, embedding};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use lora::{AdapterLog, Lora};
pub use norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use rekindle_state::Rng;

/// Operations that have no weights of their own.
pub mod ops {
    pub use crate::{
        activation::{gelu, gelu_erf, silu, silu_mul, swiglu},
        attention::sdpa,
        pool::{
            avg_pool2d, avg_pool2d_with_stride, max_pool2d, max_pool2d_with_stride,
            upsample_nearest2d,
        },
        softmax::{softmax, softmax_last_dim},
    };
}

/// What tests use to reach the path of other devices on the CPU. It may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::path::with_portable_path;
}
