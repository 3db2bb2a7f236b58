//! Copies blocks of the operands into the order in which the kernel reads them.

use std::array;

use super::{Element, Matrix};
use crate::cpu::parallel::ranges;

/// How many rows of the left matrix the kernel multiplies at once.
pub const TILE_ROWS: usize = 6;
/// How many lines ahead to prefetch.
const AHEAD: usize = 12;

/// Lays `right` out as panels of `width` columns, each row-major. What lies past its last column
/// is left as it was: it reaches only results that are not stored.
#[inline(always)]
pub fn right<T: Element>(panels: &mut [f32], right: Matrix<'_, T>, width: usize) {
    let panel_size = right.rows * width;
    if right.is_column_major {
        let columns = ranges(0..right.columns, width);
        for (columns, panel) in columns.zip(panels.chunks_exact_mut(panel_size)) {
            transpose(panel, right.block(0..right.rows, columns), width);
        }
        return;
    }
    let whole_panels = right.columns / width;
    for k in 0..right.rows {
        right.prefetch_line(k + AHEAD);
        let line = right.line(k);
        for panel in 0..whole_panels {
            let out = &mut panels[panel * panel_size + k * width..][..width];
            T::widen_all(&line[panel * width..][..width], out);
        }
        let rest = &line[whole_panels * width..];
        if !rest.is_empty() {
            T::widen_all(rest, &mut panels[whole_panels * panel_size + k * width..]);
        }
    }
}

/// Writes a column-major matrix into `out`, whose rows are `width` apart.
#[inline(always)]
pub fn transpose<T: Element>(out: &mut [f32], matrix: Matrix<'_, T>, width: usize) {
    const SIDE: usize = 8;
    let out = &mut out[..matrix.rows * width];
    let mut column = 0;
    // Several columns at a time, so that each store fills a register.
    while column + SIDE <= matrix.columns {
        let lines: [&[T]; SIDE] = array::from_fn(|index| matrix.line(column + index));
        for (k, row) in out.chunks_exact_mut(width).enumerate().take(matrix.rows) {
            let values: [f32; SIDE] = array::from_fn(|index| lines[index][k].widen());
            row[column..column + SIDE].copy_from_slice(&values);
        }
        column += SIDE;
    }
    for column in column..matrix.columns {
        for (row, value) in out.chunks_exact_mut(width).zip(matrix.line(column)) {
            row[column] = value.widen();
        }
    }
}

/// Lays a column-major `left` out as strips of a tile's height, each column-major.
#[inline(always)]
pub fn left(strips: &mut [[f32; TILE_ROWS]], left: Matrix<'_>) {
    let depth = left.columns;
    for k in 0..depth {
        left.prefetch_line(k + AHEAD);
        let (whole, rest) = left.line(k).as_chunks::<TILE_ROWS>();
        for (strip, values) in whole.iter().enumerate() {
            strips[strip * depth + k] = *values;
        }
        if !rest.is_empty() {
            strips[whole.len() * depth + k][..rest.len()].copy_from_slice(rest);
        }
    }
}
