//! Cuts a product into blocks for the threads, and each block into tiles that fit the registers.

use std::{array::from_fn, ops::Range};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use rekindle_i4::PackedI4BatchedMatmulShape;

use crate::{
    activations::{Activations, TALLEST, Tile},
    simd::Simd,
    sink::Sink,
    threads::Threads,
    tile::accumulate,
};

/// The rows of weights in a block. With 4096 columns they take a quarter of a megabyte, and stay in L2.
const BLOCK_ROWS: usize = 128;
/// The tiles of activations in a block.
const BLOCK_TILES: usize = 8;
/// Widening a lane of the activations takes about as long as this many multiplications.
const WIDENING_COST: u64 = 128;

/// A layout of the weights.
pub trait Weights<S: Simd>: Sync {
    /// What one step takes of one row of activations.
    type Step: Pod + Send + Sync;
    /// The rows of weights in one stream of vectors.
    const ROWS_PER_STREAM: usize;
    /// The most rows of activations in a tile.
    const TALLEST: usize;

    /// The sums of `R` streams from `first` on. Past the last stream, that one is repeated.
    fn sums<const R: usize, const B: usize>(
        &self,
        simd: S,
        first: usize,
        activations: &[[[Self::Step; 2]; B]],
    ) -> [[S::Vector; R]; B];

    /// Turns the sums of some streams into one dot product for each of their rows.
    fn store(simd: S, sums: &[S::Vector], dots: &mut [i32]);
}

/// Row after row, as users hold them. A vector takes many words of one row, and is summed at the end.
pub struct AsGiven<'a> {
    pub words: &'a [u32],
    pub per_row: usize,
}

impl<S: Simd> Weights<S> for AsGiven<'_> {
    type Step = S::Vector;
    const ROWS_PER_STREAM: usize = 1;
    const TALLEST: usize = 4;

    #[inline(always)]
    fn sums<const R: usize, const B: usize>(
        &self,
        simd: S,
        first: usize,
        activations: &[[[S::Vector; 2]; B]],
    ) -> [[S::Vector; R]; B] {
        let rows: [_; R] = streams(self.words, self.per_row, first);
        let (whole, tail) = activations.split_at(self.per_row / S::WORDS);
        let rows = rows.map(|row| row.split_at(whole.len() * S::WORDS));
        let mut sums = Zeroable::zeroed();
        accumulate(simd, rows.map(|(whole, _)| cast_slice(whole)), whole, |a| a, &mut sums);
        if !tail.is_empty() {
            let padded = rows.map(|(_, rest)| {
                let mut padded = [S::Words::zeroed()];
                cast_slice_mut(&mut padded)[..rest.len()].copy_from_slice(rest);
                padded
            });
            accumulate(simd, padded.each_ref().map(|row| &row[..]), tail, |a| a, &mut sums);
        }
        sums
    }

    #[inline(always)]
    fn store(simd: S, sums: &[S::Vector], dots: &mut [i32]) {
        for (dot, sum) in dots.iter_mut().zip(sums) {
            *dot = simd.sum(*sum);
        }
    }
}

/// Panels of rows with their words interleaved. A vector takes one word of each of many rows.
pub struct Panels<'a> {
    pub words: &'a [u32],
}

impl<S: Simd> Weights<S> for Panels<'_> {
    type Step = u32;
    const ROWS_PER_STREAM: usize = S::WORDS;
    const TALLEST: usize = if S::ROOMY { TALLEST } else { 4 };

    #[inline(always)]
    fn sums<const R: usize, const B: usize>(
        &self,
        simd: S,
        first: usize,
        activations: &[[[u32; 2]; B]],
    ) -> [[S::Vector; R]; B] {
        let panels = streams(cast_slice(self.words), activations.len(), first);
        let mut sums = Zeroable::zeroed();
        accumulate(
            simd,
            panels,
            activations,
            #[inline(always)]
            |word| simd.splat(word),
            &mut sums,
        );
        sums
    }

    #[inline(always)]
    fn store(_: S, sums: &[S::Vector], dots: &mut [i32]) {
        dots.copy_from_slice(cast_slice(sums));
    }
}

#[inline(always)]
fn streams<T, const R: usize>(all: &[T], length: usize, first: usize) -> [&[T]; R] {
    from_fn(|r| &all[((first + r) * length).min(all.len() - length)..][..length])
}

/// A product whose lengths have been checked, and whose sums fit an `i32`.
pub struct Product<'a> {
    pub shape: PackedI4BatchedMatmulShape,
    pub activations: Activations<'a>,
    pub row_scales: &'a [f32],
    pub sink: &'a dyn Sink,
    pub threads: Threads,
}

impl Product<'_> {
    pub fn run<S: Simd, W: Weights<S>>(&self, simd: S, weights: &W) {
        let (batch, rows) = (self.shape.batch() as usize, self.shape.rows() as usize);
        let lanes = batch as u64 * u64::from(self.shape.cols());
        let mut tiles = Tile::cover(batch, W::TALLEST);
        self.threads.run(lanes * WIDENING_COST, tiles.iter_mut(), |tile| {
            tile.fill(simd, self.activations, self.shape);
        });

        let groups = Vec::from_iter(tiles.chunks(BLOCK_TILES));
        let blocks = 0..rows.div_ceil(BLOCK_ROWS) * groups.len();
        self.threads.run(lanes.saturating_mul(rows as u64), blocks, |block| {
            let start = block / groups.len() * BLOCK_ROWS;
            for tile in groups[block % groups.len()] {
                let run = match (tile.rows.len(), S::ROOMY) {
                    (1, _) => Self::block::<S, W, 4, 1>,
                    (2, true) => Self::block::<S, W, 4, 2>,
                    (2, false) => Self::block::<S, W, 2, 2>,
                    (4, true) => Self::block::<S, W, 4, 4>,
                    (4, false) => Self::block::<S, W, 2, 4>,
                    _ => Self::block::<S, W, 2, TALLEST>,
                };
                run(self, simd, weights, start..rows.min(start + BLOCK_ROWS), tile);
            }
        });
    }

    /// Multiplies a block of weights, `R` streams at a time, with a tile of `B` rows.
    fn block<S: Simd, W: Weights<S>, const R: usize, const B: usize>(
        &self,
        simd: S,
        weights: &W,
        rows: Range<usize>,
        tile: &Tile<W::Step>,
    ) {
        simd.enable(
            #[inline(always)]
            || {
                let mut dots = [[0; BLOCK_ROWS]; B];
                for offset in (0..rows.len()).step_by(R * W::ROWS_PER_STREAM) {
                    let first = (rows.start + offset) / W::ROWS_PER_STREAM;
                    let sums = weights.sums::<R, B>(simd, first, tile.steps.as_chunks().0);
                    for (dots, sums) in dots.iter_mut().zip(&sums) {
                        W::store(simd, sums, &mut dots[offset..][..R * W::ROWS_PER_STREAM]);
                    }
                }
                let (mut scores, row_scales) = ([0.; BLOCK_ROWS], &self.row_scales[rows.clone()]);
                for (b, dots) in dots.iter().enumerate() {
                    for ((score, dot), row_scale) in scores.iter_mut().zip(dots).zip(row_scales) {
                        // The biased sum may have wrapped, but the true one fits, so this undoes that.
                        *score =
                            dot.wrapping_sub(tile.excess[b]) as f32 * row_scale * tile.scales[b];
                    }
                    self.sink.take(tile.rows.start + b, rows.start, &scores[..rows.len()]);
                }
            },
        );
    }
}
