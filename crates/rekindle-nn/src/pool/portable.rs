//! Pooling on any device, by picking rows and columns, whose gradient candle gets right.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{Axis, Pooling};

pub fn pool(pooling: &Pooling, xs: &Tensor) -> Result<Tensor> {
    // Along the rows first, so that of equal elements the first in reading order wins.
    let pool_along = if pooling.takes_max { max_along } else { mean_along };
    pool_along(&pool_along(xs, 3, &pooling.columns)?, 2, &pooling.rows)
}

fn max_along(xs: &Tensor, dim: usize, axis: &Axis) -> Result<Tensor> {
    // A short window repeats its last element, which cannot win a second time.
    let pick =
        |offset: usize| pick(xs, dim, axis, |window| (window.start + offset).min(window.end - 1));
    let mut largest = pick(0)?;
    for offset in 1..longest_window(axis) {
        let next = pick(offset)?;
        // `maximum` would share the gradient among equals. Only a NaN differs from itself.
        let wins = next.gt(&largest)?.maximum(&next.ne(&next)?)?;
        largest = wins.where_cond(&next, &largest)?;
    }
    Ok(largest)
}

fn mean_along(xs: &Tensor, dim: usize, axis: &Axis) -> Result<Tensor> {
    // A short window is filled up with this zero.
    let padded = xs.pad_with_zeros(dim, 0, 1)?;
    let pick = |offset| {
        pick(&padded, dim, axis, |window| window.clone().nth(offset).unwrap_or(axis.input_len))
    };
    let mut sum = pick(0)?;
    for offset in 1..longest_window(axis) {
        sum = (sum + pick(offset)?)?;
    }
    let divisors = axis.windows.iter().map(|window| axis.divisor(window) as f32);
    let mut shape = [1; 4];
    shape[dim] = axis.windows.len();
    sum.broadcast_div(
        &Tensor::from_iter(divisors, xs.device())?.to_dtype(xs.dtype())?.reshape(&shape)?,
    )
}

fn longest_window(axis: &Axis) -> usize {
    axis.windows.iter().map(Range::len).max().unwrap_or(1)
}

/// One element of each window.
fn pick(
    xs: &Tensor,
    dim: usize,
    axis: &Axis,
    index_in: impl Fn(&Range<usize>) -> usize,
) -> Result<Tensor> {
    let indices = axis.windows.iter().map(|window| index_in(window) as u32);
    xs.contiguous()?.index_select(&Tensor::from_iter(indices, xs.device())?, dim)
}
