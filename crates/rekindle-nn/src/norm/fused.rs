//! A norm on the CPU. `operands` are the input, the weight and perhaps a bias.

use candle_core::{Result, Tensor};

use super::Kind;
use crate::{
    cpu::{
        Values,
        math::{self, row},
        parallel::{map_rows, sum_rows},
    },
    graph::{self, Backward, Gradients, Label, gradient},
    linear::fused::{as_rows, column_sums},
};

/// What normalises one row.
#[derive(Clone, Copy)]
struct Statistics {
    mean: f32,
    inverse_deviation: f32,
}

impl Statistics {
    #[inline(always)]
    fn of(xs: &[f32], kind: Kind) -> Self {
        let len = xs.len() as f32;
        let mean = if kind.removes_mean { mean(xs) } else { 0. };
        // A second pass, since the mean of the squares cancels badly where the mean is large.
        let variance = math::sum_by(xs, xs, |x, _| (x - mean) * (x - mean)) / len;
        Self { mean, inverse_deviation: 1. / (variance + kind.eps as f32).sqrt() }
    }

    #[inline(always)]
    fn normalize(self, x: f32) -> f32 {
        (x - self.mean) * self.inverse_deviation
    }
}

/// The second sum takes out the first one's rounding, which a small epsilon would blow up to 1.
#[inline(always)]
fn mean(xs: &[f32]) -> f32 {
    let len = xs.len() as f32;
    let rough = math::sum(xs) / len;
    rough + math::sum_by(xs, xs, |x, _| x - rough) / len
}

pub fn norm(operands: &[&Tensor], kind: Kind) -> Result<Tensor> {
    let xs = Values::of(operands[0])?;
    let weight = Values::of(operands[1])?;
    let bias = Values::of_optional(operands.get(2).copied())?;
    let width = weight.len();
    let output = map_rows(
        xs.len() / width,
        width,
        #[inline(always)]
        |index, out| {
            let xs = row(&xs, index, width);
            let statistics = Statistics::of(xs, kind);
            for ((out, &x), weight) in out.iter_mut().zip(xs).zip(&*weight) {
                *out = statistics.normalize(x) * weight;
            }
            if let Some(bias) = &bias {
                math::add_to(out, bias);
            }
        },
    );
    graph::fused(Label::droppable("norm"), operands, output, operands[0].shape(), move |pass| {
        backward(&pass, kind)
    })
}

fn backward(pass: &Backward<'_>, kind: Kind) -> Result<Gradients> {
    let xs = Values::of(&pass.inputs[0])?;
    let weight = Values::of(&pass.inputs[1])?;
    let grad = Values::of(&pass.grad)?;
    let mut gradients = vec![None; 3];
    if pass.wants(0) {
        gradients[0] = gradient(input_gradient(&xs, &weight, &grad, kind))?;
    }
    if pass.wants(1) {
        gradients[1] = gradient(weight_gradient(&xs, weight.len(), &grad, kind))?;
    }
    if pass.wants(2) {
        gradients[2] = gradient(column_sums(as_rows(&grad, weight.len())))?;
    }
    Ok(gradients)
}

/// The gradient of the normalised row, less its parts that normalising takes out again: the one
/// along that row and, if the mean is removed, the constant one.
fn input_gradient(xs: &[f32], weight: &[f32], grad: &[f32], kind: Kind) -> Vec<f32> {
    let width = weight.len();
    map_rows(
        xs.len() / width,
        width,
        #[inline(always)]
        |index, out| {
            let xs = row(xs, index, width);
            let statistics = Statistics::of(xs, kind);
            for ((out, grad), weight) in out.iter_mut().zip(row(grad, index, width)).zip(weight) {
                *out = grad * weight;
            }
            let len = width as f32;
            let constant = if kind.removes_mean { math::sum(out) / len } else { 0. };
            let along = math::sum_by(out, xs, |grad, x| grad * statistics.normalize(x)) / len;
            for (out, &x) in out.iter_mut().zip(xs) {
                let rest = *out - constant - statistics.normalize(x) * along;
                *out = rest * statistics.inverse_deviation;
            }
        },
    )
}

fn weight_gradient(xs: &[f32], width: usize, grad: &[f32], kind: Kind) -> Vec<f32> {
    sum_rows(
        xs.len() / width,
        width,
        #[inline(always)]
        |index, sums| {
            let xs = row(xs, index, width);
            let statistics = Statistics::of(xs, kind);
            for ((sum, grad), &x) in sums.iter_mut().zip(row(grad, index, width)).zip(xs) {
                *sum += grad * statistics.normalize(x);
            }
        },
    )
}
