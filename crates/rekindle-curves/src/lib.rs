#![doc = include_str!("../README.md")]

mod chart;
mod error;
mod tensorboard;
pub mod text;

pub use chart::Chart;
pub use error::{Error, Result};
pub use rekindle_state::{Event, MetricHistory, Metrics};
pub use tensorboard::TensorBoard;
