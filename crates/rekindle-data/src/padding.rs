use candle_core::{Device, Tensor, WithDType};

use crate::BoxError;

/// A batch of sequences, each padded at its end to the length of the longest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Padded {
    /// Of shape `(sequences, longest)`.
    pub values: Tensor,
    /// Of the same shape, in `u8`: 1 for a sequence's own value, and 0 for padding.
    pub mask: Tensor,
}

/// Pads sequences with `padding`, as PyTorch's `pad_sequence` does. Call it in
/// [`Loader::with_collate`](crate::Loader::with_collate).
///
/// # Example
///
/// ```
/// use rekindle_data::{Loader, from_fn, pad};
///
/// let sentences = from_fn(100, |index, _| Ok(vec![7_u32; index + 1]));
/// let batch = Loader::with_collate(sentences, |items| pad(items, 0)).batch(2).next_batch()?;
/// assert_eq!(batch.values.to_vec2::<u32>()?, [[7, 0], [7, 7]]);
/// assert_eq!(batch.mask.to_vec2::<u8>()?, [[1, 0], [1, 1]]);
/// # Ok::<(), rekindle_data::candle_core::Error>(())
/// ```
///
/// # Errors
///
/// If candle cannot make the tensors.
pub fn pad<T: WithDType>(sequences: Vec<Vec<T>>, padding: T) -> Result<Padded, BoxError> {
    let longest = sequences.iter().map(Vec::len).max().unwrap_or(0);
    let shape = (sequences.len(), longest);
    let mut values = Vec::new();
    let mut mask = Vec::new();
    for mut sequence in sequences {
        mask.extend((0..longest).map(|position| u8::from(position < sequence.len())));
        sequence.resize(longest, padding);
        values.append(&mut sequence);
    }
    Ok(Padded {
        values: Tensor::from_vec(values, shape, &Device::Cpu)?,
        mask: Tensor::from_vec(mask, shape, &Device::Cpu)?,
    })
}
