//! Runs an update rule over one parameter.

use std::array;

use candle_core::{CpuStorage, DType, Storage, Tensor, Var};
use rekindle_device::parallel;

use super::number::{Deferred, Number};
use crate::{Result, error::invalid};

/// Elements that a thread takes at a time. Smaller blocks cost more to hand out than to compute.
const BLOCK: usize = 1 << 15;

/// One step's update of a weight and its `K` state values.
pub trait Rule<const K: usize>: Copy + Sync {
    fn update<N: Number>(&self, weight: &mut N, gradient: N, state: &mut [N; K]);
}

/// Updates `weight` and `state` in place. `state` has at least `K` tensors, all like `weight`.
pub fn apply<const K: usize>(
    rule: impl Rule<K>,
    weight: &Var,
    gradient: &Tensor,
    state: &[Var],
) -> Result<()> {
    let state: [&Var; K] = array::from_fn(|index| &state[index]);
    // Locking one storage twice would hang.
    let is_aliased =
        shares_storage(weight, gradient) || state.iter().any(|var| shares_storage(var, gradient));
    let is_cpu_f32 = weight.device().is_cpu() && weight.dtype() == DType::F32;
    if is_cpu_f32 && is_contiguous_from_start(weight) && !is_aliased {
        apply_fused(rule, weight, &gradient.contiguous()?, state)
    } else {
        apply_with_tensor_ops(rule, weight, gradient, state)
    }
}

fn shares_storage(a: &Tensor, b: &Tensor) -> bool {
    rekindle_device::identity(a).storage == rekindle_device::identity(b).storage
}

fn is_contiguous_from_start(tensor: &Tensor) -> bool {
    tensor.layout().contiguous_offsets().is_some_and(|(start, _)| start == 0)
}

/// Works on any device and dtype, with a temporary tensor for each operation.
fn apply_with_tensor_ops<const K: usize>(
    rule: impl Rule<K>,
    weight: &Var,
    gradient: &Tensor,
    state: [&Var; K],
) -> Result<()> {
    let mut next_weight = Deferred::new(weight);
    let mut next_state = state.map(|var| Deferred::new(var));
    rule.update(&mut next_weight, Deferred::new(gradient), &mut next_state);
    weight.set(&next_weight.into_tensor()?)?;
    for (var, next) in state.into_iter().zip(next_state) {
        let next = next.into_tensor()?;
        // A rule may leave a value as it is, and candle refuses to set a variable to itself.
        if !shares_storage(&next, var) {
            var.set(&next)?;
        }
    }
    Ok(())
}

/// One pass over memory, with no temporary tensor.
fn apply_fused<const K: usize>(
    rule: impl Rule<K>,
    weight: &Var,
    gradient: &Tensor,
    state: [&Var; K],
) -> Result<()> {
    let (storage, layout) = gradient.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(values)) = &*storage else { return Err(not_f32()) };
    let start = layout.start_offset();
    let gradient = &values[start..start + weight.elem_count()];

    let mut vars = Vec::with_capacity(1 + K);
    vars.push(weight);
    vars.extend(state);
    lock_all(&vars, Vec::new(), &mut |locked| {
        // In the order of `vars`: the weight, and then the state.
        let mut chunks: Vec<_> =
            locked.into_iter().map(|values| values.chunks_mut(BLOCK)).collect();
        let blocks = gradient.chunks(BLOCK).map(|gradient| {
            let weight = chunks[0].next().unwrap_or_default();
            let state = array::from_fn(|k| chunks[1 + k].next().unwrap_or_default());
            (weight, gradient, state)
        });
        parallel::for_each(blocks, |(weight, gradient, state)| {
            // Wider registers round each operation alike, so the bits do not depend on them.
            parallel::vectorized(
                #[inline(always)]
                || update_block(rule, weight, gradient, state),
            );
        });
    })
}

#[inline(always)]
fn update_block<const K: usize>(
    rule: impl Rule<K>,
    weight: &mut [f32],
    gradient: &[f32],
    state: [&mut [f32]; K],
) {
    // With all lengths known to be equal, the loop has no bounds checks and is vectorised.
    let len = gradient.len();
    let weight = &mut weight[..len];
    let state = state.map(|values| &mut values[..len]);
    for index in 0..len {
        let mut values = array::from_fn(|k| state[k][index]);
        rule.update(&mut weight[index], gradient[index], &mut values);
        for k in 0..K {
            state[k][index] = values[k];
        }
    }
}

/// Runs `change` on the values of all `vars`, under their write locks.
///
/// candle lends a lock only to a closure, so this recurses, with the values so far in `held`.
fn lock_all(
    vars: &[&Var],
    held: Vec<&mut [f32]>,
    change: &mut dyn FnMut(Vec<&mut [f32]>),
) -> Result<()> {
    let Some((var, rest)) = vars.split_first() else {
        change(held);
        return Ok(());
    };
    rekindle_device::lock_mut(var, |storage| {
        let CpuStorage::F32(values) = storage else { return Err(not_f32()) };
        // A new binding, since this lock is held for less time than the earlier ones.
        let mut held: Vec<&mut [f32]> = held;
        held.push(values);
        lock_all(rest, held, change)
    })?
}

fn not_f32() -> crate::Error {
    invalid("a gradient or an optimizer's tensor is not like its parameter")
}
