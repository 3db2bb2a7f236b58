use candle_core::{Device, Tensor, WithDType};

use crate::BoxError;

/// Items that [`Loader::new`](crate::Loader::new) knows how to join into a batch. For others, and
/// for padding, use [`Loader::with_collate`](crate::Loader::with_collate).
///
/// | `n` items of | Become |
/// |---|---|
/// | a number | a tensor of shape `(n,)` |
/// | a `Vec` of `len` numbers | a tensor of shape `(n, len)` |
/// | a tensor | their stack, with `n` as the first dimension |
/// | a pair or a triple of these | a pair or a triple of batches |
pub trait Collate: Sized {
    /// What the loop gets.
    type Batch;

    /// Joins the items, in their order.
    ///
    /// # Errors
    ///
    /// If they differ in shape.
    fn collate(items: Vec<Self>) -> Result<Self::Batch, BoxError>;
}

macro_rules! collate_numbers {
    ($($number:ty),*) => {$(
        impl Collate for $number {
            type Batch = Tensor;

            fn collate(items: Vec<Self>) -> Result<Tensor, BoxError> {
                Ok(Tensor::new(items, &Device::Cpu)?)
            }
        }
    )*};
}

collate_numbers!(u8, u32, i16, i32, i64, f32, f64);

impl<T: WithDType> Collate for Vec<T> {
    type Batch = Tensor;

    fn collate(items: Vec<Self>) -> Result<Tensor, BoxError> {
        let len = items.first().map_or(0, Vec::len);
        if let Some(other) = items.iter().find(|item| item.len() != len) {
            let message = format!(
                "one item has {len} values and another has {}; pad them in `Loader::with_collate`, with `pad`",
                other.len()
            );
            return Err(message.into());
        }
        Ok(Tensor::from_vec(items.concat(), (items.len(), len), &Device::Cpu)?)
    }
}

impl Collate for Tensor {
    type Batch = Tensor;

    fn collate(items: Vec<Self>) -> Result<Tensor, BoxError> {
        Ok(Tensor::stack(&items, 0)?)
    }
}

impl<A: Collate, B: Collate> Collate for (A, B) {
    type Batch = (A::Batch, B::Batch);

    fn collate(items: Vec<Self>) -> Result<Self::Batch, BoxError> {
        let (firsts, seconds) = items.into_iter().unzip();
        Ok((A::collate(firsts)?, B::collate(seconds)?))
    }
}

impl<A: Collate, B: Collate, C: Collate> Collate for (A, B, C) {
    type Batch = (A::Batch, B::Batch, C::Batch);

    fn collate(items: Vec<Self>) -> Result<Self::Batch, BoxError> {
        let (firsts, seconds, thirds): (Vec<A>, Vec<B>, Vec<C>) = items.into_iter().collect();
        Ok((A::collate(firsts)?, B::collate(seconds)?, C::collate(thirds)?))
    }
}
