//! What every layer uses: errors, threads and a few small helpers.

pub mod error;
pub mod gate;
pub mod name;
pub mod nonce;
pub mod progress;
pub mod threads;
