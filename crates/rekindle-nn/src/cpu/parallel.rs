//! Spreads the rows of a matrix over threads.

use std::ops::Range;

pub use rekindle_device::parallel::{for_each, ranges, threads, vectorized};

/// Elements that a thread takes at a time. Fewer cost more to hand out than to compute.
const TASK_SIZE: usize = 1 << 14;

/// Has `work` fill each row of `out`, given its index. It is [`vectorized`].
pub fn for_each_row(out: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let rows_per_task = rows_per_task(width);
    for_each(out.chunks_mut(rows_per_task * width).enumerate(), |(task, rows)| {
        vectorized(
            #[inline(always)]
            || {
                for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                    work(task * rows_per_task + index, row);
                }
            },
        );
    });
}

/// [`for_each_row`], on a new matrix.
pub fn map_rows(rows: usize, width: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut out = vec![0.; rows * width];
    for_each_row(&mut out, width, work);
    out
}

/// Has `work` fill ranges of a new vector. It is [`vectorized`].
pub fn map_ranges(len: usize, work: impl Fn(Range<usize>, &mut [f32]) + Sync) -> Vec<f32> {
    let mut out = vec![0.; len];
    for_each(ranges(0..len, TASK_SIZE).zip(out.chunks_mut(TASK_SIZE)), |(range, out)| {
        vectorized(
            #[inline(always)]
            || work(range, out),
        );
    });
    out
}

/// Sums a vector of `width` over `rows`. `add` adds one row's to a partial sum, and is
/// [`vectorized`].
pub fn sum_rows(rows: usize, width: usize, add: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    const ROWS_PER_PART: usize = 64;
    let mut parts = vec![0.; rows.div_ceil(ROWS_PER_PART) * width];
    for_each(ranges(0..rows, ROWS_PER_PART).zip(parts.chunks_mut(width)), |(rows, part)| {
        vectorized(
            #[inline(always)]
            || {
                for row in rows {
                    add(row, part);
                }
            },
        );
    });
    let mut total = vec![0.; width];
    for part in parts.chunks(width) {
        super::math::add_to(&mut total, part);
    }
    total
}

fn rows_per_task(width: usize) -> usize {
    (TASK_SIZE / width).max(1)
}
