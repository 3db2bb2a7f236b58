//! Between one row of values and its words.

use crate::PackError;

const LANES: usize = 8;

/// The number of `u32` words that hold a row of `lanes` values.
pub const fn i4_packed_words(lanes: u32) -> u32 {
    lanes.div_ceil(LANES as u32)
}

/// Packs one row, and refuses any value outside −8 to 7.
pub fn pack<T: Copy + Into<i32>>(values: &[T], words: &mut [u32]) -> Result<(), PackError> {
    let mut numbered = values.iter().map(|&value| value.into()).enumerate();
    match numbered.find(|(_, value)| !(-8..=7).contains(value)) {
        Some((index, value)) => Err(PackError::OutOfRange { index, value }),
        None => pack_saturating(values, words),
    }
}

/// Packs one row, and clamps its values to −8 to 7.
pub fn pack_saturating<T: Copy + Into<i32>>(
    values: &[T],
    words: &mut [u32],
) -> Result<(), PackError> {
    check(values.len(), words.len())?;
    pack_with(values, words, |value| value.into().clamp(-8, 7).cast_unsigned());
    Ok(())
}

/// Unpacks one row.
pub fn unpack(words: &[u32], values: &mut [i8]) -> Result<(), PackError> {
    check(values.len(), words.len())?;
    values.iter_mut().enumerate().for_each(|(index, value)| *value = lane(words, index));
    Ok(())
}

/// Rounds one row to −7 to 7, with ties to even, and returns its scale: its largest magnitude over 7.
///
/// A row with a NaN or an infinity gets zeros and a scale of NaN, so that its products are NaN.
#[inline(always)] // It then takes on the vector instructions of the kernel that calls it.
pub fn quantize_row(values: &[f32], words: &mut [u32]) -> Result<f32, PackError> {
    /// Adding 1.5 × 2²³ rounds a small number, and leaves it in the low bits in two's complement.
    const ROUNDER: f32 = 12_582_912.0;
    check(values.len(), words.len())?;
    // As integers, magnitudes keep their order, and NaN is the largest.
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let scale = f32::from_bits(largest) / 7.0;
    if scale == 0.0 || !scale.is_finite() {
        words.fill(0);
        return Ok(if scale == 0.0 { 0.0 } else { f32::NAN });
    }
    // A subnormal scale is so coarse that a quotient can pass 7.
    pack_with(values, words, |value| ((value / scale).clamp(-7.0, 7.0) + ROUNDER).to_bits());
    Ok(scale)
}

/// The value at `index`, which `words` has to hold.
#[inline]
pub(crate) fn lane(words: &[u32], index: usize) -> i8 {
    let at_the_top = words[index / LANES] << (28 - 4 * (index % LANES));
    (at_the_top.cast_signed() >> 28) as i8
}

/// Only the low four bits of what `bits` returns count.
#[inline(always)]
fn pack_with<T: Copy>(values: &[T], words: &mut [u32], bits: impl Fn(T) -> u32) {
    let word = |lanes: &[T]| {
        let numbered = lanes.iter().enumerate();
        numbered.fold(0, |word, (place, &value)| word | (bits(value) & 0xf) << (4 * place))
    };
    let (whole, rest) = values.as_chunks::<LANES>();
    for (packed, lanes) in words.iter_mut().zip(whole) {
        *packed = word(lanes);
    }
    if let Some(last) = words.get_mut(whole.len()) {
        *last = word(rest);
    }
}

#[inline]
fn check(values: usize, words: usize) -> Result<(), PackError> {
    if values.div_ceil(LANES) == words { Ok(()) } else { Err(PackError::Length { values, words }) }
}
