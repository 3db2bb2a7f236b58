//! Which bytes of a whole tensor a slice holds, and how two ways of slicing it meet.

use std::ops::Range;

use rekindle_state::raw::Cut;

use crate::format::manifest::Tensor;

/// Of every `period` bytes of the whole, in row-major order, `len` from `start` on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Band {
    period: usize,
    start: usize,
    len: usize,
}

/// Bytes that two bands both hold, and where they are in each.
#[derive(Debug, PartialEq, Eq)]
pub struct Overlap {
    pub from: Range<usize>,
    pub to: usize,
}

impl Band {
    /// A stored slice of `len` bytes, which has `before` bytes in the slices before it.
    pub fn stored(tensor: &Tensor, size: usize, before: usize, len: usize) -> Self {
        let repeats = repeats(tensor, tensor.dim);
        Self { period: size / repeats, start: before / repeats, len: len / repeats }
    }

    /// The part that a live tensor holds.
    pub fn live(tensor: &Tensor, size: usize, cut: Option<&Cut>) -> Self {
        let Some(Cut { dim, range }) = cut.filter(|_| size > 0) else {
            return Self { period: size, start: 0, len: size };
        };
        let period = size / repeats(tensor, *dim);
        let step = period / tensor.shape[*dim];
        Self { period, start: range.start * step, len: range.len() * step }
    }

    /// False only if the two have no byte in common.
    pub fn may_meet(self, other: Self) -> bool {
        let is_apart =
            self.start >= other.start + other.len || other.start >= self.start + self.len;
        self.len > 0 && other.len > 0 && !(self.period == other.period && is_apart)
    }

    /// Where the bytes in `range` of this band lie in `target`. Neither band is empty.
    pub fn overlaps(self, mut range: Range<usize>, target: Self) -> impl Iterator<Item = Overlap> {
        std::iter::from_fn(move || {
            while !range.is_empty() {
                let at = range.start;
                if self == target {
                    return Some(Overlap { from: std::mem::take(&mut range), to: at });
                }
                let whole = at / self.len * self.period + self.start + at % self.len;
                let run = range.len().min(self.len - at % self.len);
                // How far this byte is past the latest start of the target.
                let past = (whole + target.period - target.start) % target.period;
                if past < target.len {
                    range.start += run.min(target.len - past);
                    let to = whole / target.period * target.len + past;
                    return Some(Overlap { from: at..range.start, to });
                }
                range.start += run.min(target.period - past);
            }
            None
        })
    }
}

/// How many runs a slice along `dim` has.
fn repeats(tensor: &Tensor, dim: usize) -> usize {
    tensor.shape.iter().take(dim).fold(1, |count: usize, len| count.saturating_mul(*len)).max(1)
}
