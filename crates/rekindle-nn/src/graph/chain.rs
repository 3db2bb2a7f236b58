//! An operation with more operands than candle allows.
//!
//! Each operand after the second hangs on one link of a chain of scalars, whose end is the third
//! operand. candle comes to the links after the operation, and each hands over the gradient that the
//! operation has left for it.

use std::sync::Arc;

use candle_core::{DType, Result, Shape, Storage, Tensor, bail};
use parking_lot::Mutex;

use super::{
    node::{MAX_OPERANDS, Node, scalar_storage},
    operation::Operation,
};

pub fn apply(
    name: &'static str,
    operation: Operation,
    operands: &[Tensor],
    output: Storage,
    shape: Shape,
) -> Result<Tensor> {
    let (direct, linked) = operands.split_at(MAX_OPERANDS - 1);
    let left_over: Arc<Mutex<Vec<Option<Tensor>>>> = Arc::default();
    let zero = Tensor::zeros((), DType::F32, operands[0].device())?;

    let mut chain = zero.clone();
    for (index, operand) in linked.iter().enumerate() {
        let left_over = Arc::clone(&left_over);
        let link = Node::new(
            name,
            scalar_storage(zero.dtype(), zero.device())?,
            Shape::from(()),
            move |grad| match left_over.lock().get_mut(index).and_then(Option::take) {
                Some(gradient) => Ok(vec![grad.clone(), gradient]),
                None => bail!("the backward pass of {name} has come to its operands out of order"),
            },
        );
        chain = link.apply(&[chain, operand.clone()])?;
    }

    let node = Node::new(name, output, shape, move |grad| {
        let mut gradients = operation.gradients(grad)?;
        *left_over.lock() = gradients.drain(MAX_OPERANDS - 1..).map(Some).collect();
        gradients.push(zero.clone());
        Ok(gradients)
    });
    node.apply(&[direct, &[chain]].concat())
}
