#![doc = include_str!("../README.md")]

mod collectives;
mod compiler;
mod device;
mod error;
mod rank;
mod run_id;
mod stop;
mod warning;

pub use candle_core;

pub use collectives::Collectives;
pub use compiler::{require_compile_toolchain, runtime_c_compiler};
pub use device::{DeviceChoice, DeviceSelection, PassedOver, select_device};
pub use error::{Error, Result};
pub use rank::Rank;
pub use run_id::generate_run_id;
pub use stop::StopSignal;
pub use warning::warn;

/// The series of candle that this release is built on. candle has no such constant of its own.
pub const CANDLE_VERSION: &str = "0.11";
