//! Activations are widened to bytes once, in the order in which the inner loop reads them.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use rekindle_i4::{PackedI4BatchedMatmulShape, quantize_row};

use crate::simd::{BIAS, NIBBLES, Simd};

/// Activations whose lengths have been checked against a shape.
#[derive(Clone, Copy)]
pub enum Activations<'a> {
    Packed { words: &'a [u32], scales: &'a [f32] },
    F32(&'a [f32]),
}

/// The most rows in a tile.
pub const TALLEST: usize = 8;

/// A few rows of activations. `A` holds the words that one step takes of one row.
pub struct Tile<A> {
    /// 1, 2, 4 or 8 rows of the batch.
    pub rows: Range<usize>,
    /// For each step and row, the even lanes and the odd ones. Padding is zero, which also cancels
    /// whatever the weights' padding holds.
    pub steps: Vec<[A; 2]>,
    /// What adding 8 to each weight adds to a row's dot products.
    pub excess: [i32; TALLEST],
    pub scales: [f32; TALLEST],
}

impl<A: Pod> Tile<A> {
    /// Empty tiles that cover the batch, each as tall as it can be.
    pub fn cover(batch: usize, tallest: usize) -> Vec<Self> {
        let (mut tiles, mut start) = (Vec::new(), 0);
        while start < batch {
            let rows = start..start + tallest.min(1 << (batch - start).ilog2());
            start = rows.end;
            tiles.push(Self {
                rows,
                steps: Vec::new(),
                excess: [0; TALLEST],
                scales: [0.; TALLEST],
            });
        }
        tiles
    }

    pub fn fill(&mut self, simd: impl Simd, from: Activations, shape: PackedI4BatchedMatmulShape) {
        let (cols, words, height) = (shape.cols() as usize, shape.words_per_row(), self.rows.len());
        let per_step = size_of::<A>() / 4;
        let mut row = vec![0; words.next_multiple_of(per_step)];
        let (mut even, mut odd) = (row.clone(), row.clone());
        self.steps = vec![[A::zeroed(); 2]; row.len() / per_step * height];
        simd.enable(
            #[inline(always)]
            || {
                for (place, index) in self.rows.clone().enumerate() {
                    self.scales[place] = from.read(index, cols, &mut row[..words]);
                    self.excess[place] = sum(&row).wrapping_mul(8);
                    // Widened in a loop of its own, this is vectorised with no slow gather or scatter.
                    for ((even, odd), word) in even.iter_mut().zip(&mut odd).zip(&row) {
                        (*even, *odd) = (sign_extend(*word), sign_extend(word >> 4));
                    }
                    let halves = even.chunks_exact(per_step).zip(odd.chunks_exact(per_step));
                    for (step, (even, odd)) in self.steps.chunks_exact_mut(height).zip(halves) {
                        step[place] = [even, odd].map(|half| pod_read_unaligned(cast_slice(half)));
                    }
                }
            },
        );
    }
}

impl Activations<'_> {
    /// Packs a row with its padding zero, and returns its scale.
    #[inline(always)]
    fn read(self, index: usize, cols: usize, row: &mut [u32]) -> f32 {
        match self {
            Self::F32(values) => quantize_row(&values[index * cols..][..cols], row)
                .expect("the row has the words for its columns"),
            Self::Packed { words, scales } => {
                row.copy_from_slice(&words[index * row.len()..][..row.len()]);
                if let Some(last) = row.get_mut(cols / 8) {
                    *last &= (1 << (4 * (cols % 8))) - 1;
                }
                scales[index]
            }
        }
    }
}

/// Makes an `i8` of the low four bits of each byte.
#[inline(always)]
fn sign_extend(word: u32) -> u32 {
    let nibbles = word & NIBBLES;
    nibbles | ((nibbles & BIAS) * (0xf0 / 0x08))
}

#[inline(always)]
fn sum(words: &[u32]) -> i32 {
    words.iter().fold(0, |sum: i32, word| {
        let pairs = ((word ^ BIAS) & NIBBLES) + (((word ^ BIAS) >> 4) & NIBBLES);
        // This multiplication gathers the sum of all four bytes in the highest.
        sum.wrapping_add((pairs.wrapping_mul(0x0101_0101) >> 24).cast_signed() - 8 * 8)
    })
}
