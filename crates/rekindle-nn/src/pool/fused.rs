//! Pooling on the CPU. A thread takes whole planes.

use std::ops::Range;

use candle_core::{Result, Shape, Tensor};

use super::Pooling;
use crate::{
    cpu::{Values, math::row, parallel::map_rows},
    graph::{self, gradient},
};

pub fn pool(pooling: Pooling, xs: &Tensor, shape: Shape) -> Result<Tensor> {
    let input_size = pooling.rows.input_len * pooling.columns.input_len;
    let output_size = pooling.rows.windows.len() * pooling.columns.windows.len();
    let planes = xs.elem_count() / input_size;
    let values = Values::of(xs)?;
    let output = map_rows(planes, output_size, |plane, out| {
        pooling.forward(row(&values, plane, input_size), out);
    });
    graph::fused(pooling.name, &[xs], output, shape, move |pass| {
        let values = Values::of(&pass.inputs[0])?;
        let grad = Values::of(&pass.grad)?;
        let sums = map_rows(planes, input_size, |plane, sums| {
            pooling.backward(row(&values, plane, input_size), row(&grad, plane, output_size), sums);
        });
        Ok(vec![gradient(sums)?])
    })
}

/// The rows and the columns of one output's inputs.
type Window<'a> = (&'a Range<usize>, &'a Range<usize>);

impl Pooling {
    fn forward(&self, plane: &[f32], out: &mut [f32]) {
        for (out, window) in out.iter_mut().zip(self.windows()) {
            *out = if self.takes_max {
                plane[self.position_of_max(plane, window)]
            } else {
                let sum: f32 = self.positions(window).map(|position| plane[position]).sum();
                sum / self.divisor(window)
            };
        }
    }

    fn backward(&self, plane: &[f32], grad: &[f32], sums: &mut [f32]) {
        for (grad, window) in grad.iter().zip(self.windows()) {
            if self.takes_max {
                sums[self.position_of_max(plane, window)] += grad;
                continue;
            }
            let share = grad / self.divisor(window);
            for position in self.positions(window) {
                sums[position] += share;
            }
        }
    }

    /// In the order of the outputs.
    fn windows(&self) -> impl Iterator<Item = Window<'_>> {
        let columns = &self.columns.windows;
        self.rows
            .windows
            .iter()
            .flat_map(move |rows| columns.iter().map(move |columns| (rows, columns)))
    }

    /// Where a window's elements lie in a plane.
    fn positions(&self, (rows, columns): Window<'_>) -> impl Iterator<Item = usize> {
        let width = self.columns.input_len;
        rows.clone().flat_map(move |row| row * width + columns.start..row * width + columns.end)
    }

    /// A NaN counts as the largest, so that it is not hidden.
    fn position_of_max(&self, plane: &[f32], window: Window<'_>) -> usize {
        let mut best = window.0.start * self.columns.input_len + window.1.start;
        for position in self.positions(window) {
            if plane[position] > plane[best] || plane[position].is_nan() {
                best = position;
            }
        }
        best
    }

    fn divisor(&self, (rows, columns): Window<'_>) -> f32 {
        (self.rows.divisor(rows) * self.columns.divisor(columns)) as f32
    }
}
