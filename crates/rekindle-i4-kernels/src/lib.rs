#![doc = include_str!("../README.md")]

mod activations;
mod kernel;
#[cfg(feature = "candle")]
mod linear;
mod prepacked;
mod product;
mod simd;
mod sink;
mod threads;
mod tile;

#[cfg(feature = "candle")]
pub use candle_core;
pub use kernel::Kernel;
#[cfg(feature = "candle")]
pub use linear::I4Linear;
pub use prepacked::Prepacked;
pub use rekindle_i4 as i4;
use rekindle_i4::{PackedMatmul, ShapeError};

/// [`rekindle_i4::reference::matmul`], on the best [`Kernel`]. It fails only if `out` has the wrong length.
pub fn matmul(view: &PackedMatmul<'_>, out: &mut [f32]) -> Result<(), ShapeError> {
    Kernel::best().matmul(view, out)
}

/// [`rekindle_i4::reference::top1`], on the best [`Kernel`]. The whole product is never stored.
pub fn top1(
    view: &PackedMatmul<'_>,
    scores: &mut [f32],
    indices: &mut [u32],
) -> Result<(), ShapeError> {
    Kernel::best().top1(view, scores, indices)
}
