use std::{num::NonZeroUsize, sync::LazyLock};

use rekindle_i4::{PackedMatmul, ShapeError, reference};

use crate::{
    activations::Activations,
    product::{AsGiven, Product},
    simd::{Path, with_simd},
    sink::{Best, Matrix, Sink},
    threads::Threads,
};

/// An instruction set that this processor has, and a number of threads. All give the same bits.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    name: &'static str,
    pub(crate) path: Path,
    pub(crate) threads: Threads,
}

impl Kernel {
    /// The fastest one.
    pub fn best() -> Self {
        static BEST: LazyLock<Kernel> =
            LazyLock::new(|| Kernel::available().next().expect("portable code runs anywhere"));
        *BEST
    }

    /// All that run here, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Path::available().map(|(name, path)| Self { name, path, threads: Threads(None) })
    }

    /// Such as `avx512-vnni`, `avx512`, `avx2`, `neon-dotprod`, `neon` or `portable`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Shares the work among this many threads, however little it is: the caller's, and rayon's.
    ///
    /// By default, small products stay on the caller's thread, and large ones get as many as rayon has.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Threads(Some(threads)), ..self }
    }

    /// [`matmul`](crate::matmul), on this kernel.
    pub fn matmul(&self, view: &PackedMatmul<'_>, out: &mut [f32]) -> Result<(), ShapeError> {
        if view.shape().check_sum_fits_i32().is_err() {
            return reference::matmul(view, out);
        }
        view.shape().check_output(out.len())?;
        self.run(view, &Matrix::new(out, view.shape().rows()));
        Ok(())
    }

    /// [`top1`](crate::top1), on this kernel.
    pub fn top1(
        &self,
        view: &PackedMatmul<'_>,
        scores: &mut [f32],
        indices: &mut [u32],
    ) -> Result<(), ShapeError> {
        if view.shape().check_sum_fits_i32().is_err() {
            return reference::top1(view, scores, indices);
        }
        view.shape().check_top1_outputs(scores.len(), indices.len())?;
        self.run(view, &Best::new(scores, indices));
        Ok(())
    }

    fn run(&self, view: &PackedMatmul<'_>, sink: &dyn Sink) {
        let (shape, row_scales) = (view.shape(), view.row_scales());
        let activations =
            Activations::Packed { words: view.activations(), scales: view.batch_scales() };
        let product = Product { shape, activations, row_scales, sink, threads: self.threads };
        let weights = AsGiven { words: view.weights(), per_row: shape.words_per_row() };
        with_simd!(self.path, |simd| product.run(simd, &weights));
    }
}
