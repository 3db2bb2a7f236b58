//! Cross-entropy from each row's log-probabilities, for the settings that have no kernel.

use candle_core::{D, Result, Tensor};

use super::{CrossEntropy, NAME, labels::Labels};
use crate::{
    graph,
    loss::Reduction,
    ops::{log_softmax_last_dim, sum_all, sum_last_dim},
    path::widen,
};

pub fn of_probabilities(loss: &CrossEntropy, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let costs = weighted_costs(loss, logits)?;
    if costs.elem_count() == 0 {
        return loss.reduction.apply(&sum_last_dim(&costs)?);
    }
    let share_of_each = loss.smoothing / logits.dim(D::Minus1)? as f64;
    let targets = targets.to_dtype(costs.dtype())?.affine(1. - loss.smoothing, share_of_each)?;
    loss.reduction.apply(&sum_last_dim(&(costs * targets)?)?)
}

pub fn of_labels(loss: &CrossEntropy, logits: &Tensor, labels: &Labels) -> Result<Tensor> {
    let classes = logits.dim(D::Minus1)?;
    let shape = &logits.dims()[..logits.rank() - 1];
    if labels.targets.is_empty() {
        return match loss.reduction {
            Reduction::None => graph::zeros(NAME, &[&widen(logits)?], shape),
            _ => loss.of_nothing(&[logits]),
        };
    }
    let costs = weighted_costs(loss, logits)?.reshape((labels.rows, classes))?;
    let (class_of_row, is_counted) = labels.columns(logits.device())?;
    let counted = |column: Tensor| is_counted.where_cond(&column, &column.zeros_like()?);

    let mut losses = (costs.gather(&class_of_row, 1)? * (1. - loss.smoothing))?;
    // Without smoothing, a class at minus infinity must not turn the loss into NaN.
    if loss.smoothing > 0. {
        let spread = (sum_last_dim(&costs)? * (loss.smoothing / classes as f64))?;
        losses = (losses + spread.unsqueeze(1)?)?;
    }
    let losses = counted(losses)?.reshape(shape)?;
    match (&loss.class_weights, loss.reduction) {
        (Some(weights), Reduction::Mean) => {
            let weights = weights.to_dtype(losses.dtype())?.contiguous()?.unsqueeze(1)?;
            let weight_of_row = weights.index_select(&class_of_row.squeeze(1)?, 0)?;
            sum_all(&losses)? / sum_all(&counted(weight_of_row)?)?
        }
        (_, reduction) => reduction.apply(&losses),
    }
}

/// What each class would cost if it were the label.
fn weighted_costs(loss: &CrossEntropy, logits: &Tensor) -> Result<Tensor> {
    let log_probabilities = log_softmax_last_dim(&widen(logits)?)?;
    if logits.elem_count() == 0 {
        return Ok(log_probabilities);
    }
    let costs = log_probabilities.neg()?;
    match &loss.class_weights {
        Some(weights) => costs.broadcast_mul(&weights.to_dtype(costs.dtype())?),
        None => Ok(costs),
    }
}
