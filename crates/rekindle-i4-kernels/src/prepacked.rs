use std::fmt;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use rekindle_i4::{
    Buffer, BufferLengths, PackedI4BatchedMatmulShape as Shape, ShapeError, ShapeErrorKind,
    i4_packed_words, validate_batched_packed_matmul_lengths,
};

use crate::{
    Kernel,
    activations::Activations,
    product::{Panels, Product},
    simd::{Simd, with_simd},
    sink::{Best, Matrix, Sink},
};

const CONTEXT: &str = "prepacked i4 matmul";

/// A cache line, so that no vector straddles two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u32; 16]);

/// A copy of the weights in the order that a kernel reads fastest. The results are the same bits.
#[derive(Clone)]
pub struct Prepacked {
    kernel: Kernel,
    panels: Vec<Line>,
    panel_words: usize,
    row_scales: Vec<f32>,
    rows: u32,
    cols: u32,
}

impl Prepacked {
    /// Prepacks for the best kernel. `cols` has to be below 2²⁵.
    pub fn new(
        weights: &[u32],
        row_scales: &[f32],
        rows: u32,
        cols: u32,
    ) -> Result<Self, ShapeError> {
        Kernel::best().prepack(weights, row_scales, rows, cols)
    }

    /// The number of weight rows.
    pub fn rows(&self) -> u32 {
        self.rows
    }

    /// The number of lanes in each row.
    pub fn cols(&self) -> u32 {
        self.cols
    }

    /// Like [`matmul`](crate::matmul).
    pub fn matmul(
        &self,
        activations: &[u32],
        batch_scales: &[f32],
        batch: u32,
        out: &mut [f32],
    ) -> Result<(), ShapeError> {
        let shape = self.check(activations.len(), batch_scales.len(), batch)?;
        shape.check_output(out.len())?;
        let activations = Activations::Packed { words: activations, scales: batch_scales };
        self.run(shape, activations, &Matrix::new(out, self.rows));
        Ok(())
    }

    /// Like [`top1`](crate::top1).
    pub fn top1(
        &self,
        activations: &[u32],
        batch_scales: &[f32],
        batch: u32,
        scores: &mut [f32],
        indices: &mut [u32],
    ) -> Result<(), ShapeError> {
        let shape = self.check(activations.len(), batch_scales.len(), batch)?;
        shape.check_top1_outputs(scores.len(), indices.len())?;
        let activations = Activations::Packed { words: activations, scales: batch_scales };
        self.run(shape, activations, &Best::new(scores, indices));
        Ok(())
    }

    /// Rounds `batch × cols` activations to 4 bits with [`rekindle_i4::quantize_row`], and multiplies.
    pub fn matmul_f32(
        &self,
        activations: &[f32],
        batch: u32,
        out: &mut [f32],
    ) -> Result<(), ShapeError> {
        let (found, expected) = (activations.len(), u64::from(batch) * u64::from(self.cols));
        if found as u64 != expected {
            let kind = ShapeErrorKind::Length { buffer: Buffer::F32Activations, found, expected };
            return Err(ShapeError::new(CONTEXT, kind));
        }
        let shape = self.check(batch as usize * self.words_per_row(), batch as usize, batch)?;
        shape.check_output(out.len())?;
        self.run(shape, Activations::F32(activations), &Matrix::new(out, self.rows));
        Ok(())
    }

    fn words_per_row(&self) -> usize {
        i4_packed_words(self.cols) as usize
    }

    fn check(
        &self,
        activations: usize,
        batch_scales: usize,
        batch: u32,
    ) -> Result<Shape, ShapeError> {
        let row_scales = self.row_scales.len();
        let weights = row_scales * self.words_per_row();
        let lengths = BufferLengths { weights, activations, row_scales, batch_scales };
        validate_batched_packed_matmul_lengths(lengths, batch, self.rows, self.cols, CONTEXT)
    }

    fn run(&self, shape: Shape, activations: Activations, sink: &dyn Sink) {
        let (row_scales, threads) = (&self.row_scales, self.kernel.threads);
        let product = Product { shape, activations, row_scales, sink, threads };
        let weights = Panels { words: &cast_slice(&self.panels)[..self.panel_words] };
        with_simd!(self.kernel.path, |simd| product.run(simd, &weights));
    }
}

impl Kernel {
    /// [`Prepacked::new`], for this kernel.
    pub fn prepack(
        &self,
        weights: &[u32],
        row_scales: &[f32],
        rows: u32,
        cols: u32,
    ) -> Result<Prepacked, ShapeError> {
        let per_row = i4_packed_words(cols) as usize;
        let lengths = BufferLengths {
            weights: weights.len(),
            activations: per_row,
            row_scales: row_scales.len(),
            batch_scales: 1,
        };
        validate_batched_packed_matmul_lengths(lengths, 1, rows, cols, CONTEXT)?
            .check_sum_fits_i32()?;
        let (panels, panel_words) =
            with_simd!(self.path, |simd| interleave(simd, weights, per_row));
        Ok(Prepacked {
            kernel: *self,
            panels,
            panel_words,
            row_scales: row_scales.into(),
            rows,
            cols,
        })
    }
}

/// Returns the panels, and how many of their words are in use.
fn interleave<S: Simd>(_: S, weights: &[u32], per_row: usize) -> (Vec<Line>, usize) {
    let per_panel = per_row * S::WORDS;
    let words = weights.len().next_multiple_of(per_panel);
    let mut lines = vec![Line::zeroed(); words.div_ceil(size_of::<Line>() / 4)];
    let panels = cast_slice_mut::<_, u32>(&mut lines).chunks_mut(per_panel);
    for (panel, rows) in panels.zip(weights.chunks(per_panel)) {
        for (place, row) in rows.chunks(per_row).enumerate() {
            panel.chunks_mut(S::WORDS).zip(row).for_each(|(vector, word)| vector[place] = *word);
        }
    }
    (lines, words)
}

impl fmt::Debug for Prepacked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepacked")
            .field("kernel", &self.kernel.name())
            .field("rows", &self.rows)
            .field("cols", &self.cols)
            .finish_non_exhaustive()
    }
}
