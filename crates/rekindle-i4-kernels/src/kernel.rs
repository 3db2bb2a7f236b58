//! The choice of instruction set and threads, and products on weights that are not prepacked.

use std::{num::NonZeroUsize, sync::LazyLock};

use rekindle_i4::{PackedMatmul, ShapeError, reference};

use crate::{
    activations::Activations,
    product::Product,
    simd::{InstructionSet, with_simd},
    sink::{Matrix, Sink, Top1},
    threads::Threads,
    weights::RowMajor,
};

/// An instruction set that this processor has, and a number of threads. All give the same bits.
///
/// # Examples
///
/// ```
/// use std::num::NonZeroUsize;
///
/// use rekindle_i4_kernels::{Kernel, i4::PackedMatmul};
///
/// let weights = [0x321, 0x708]; // [1, 2, 3] and [-8, 0, 7]
/// let activations = [0x211]; // [1, 1, 2]
/// let view = PackedMatmul::new(&weights, &activations, &[1.0, 0.5], &[2.0], 1, 2, 3)?;
///
/// for kernel in Kernel::available() {
///     let mut out = [0.0; 2];
///     kernel.with_threads(NonZeroUsize::MIN).matmul(&view, &mut out)?;
///     assert_eq!(out, [18.0, 6.0], "{}", kernel.name());
/// }
/// # Ok::<(), rekindle_i4_kernels::i4::ShapeError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    name: &'static str,
    pub(crate) path: InstructionSet,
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
        InstructionSet::available().map(|(name, path)| Self { name, path, threads: Threads(None) })
    }

    /// Such as `avx512-vnni`, `avx512`, `avx2`, `neon-dotprod`, `neon` or `portable`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Shares the work among up to this many threads, however little it is: the caller's, and those
    /// of candle's pool with the feature `candle`, or else of rayon's.
    ///
    /// By default, small products stay on the caller's thread, and large ones get the whole pool.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Threads(Some(threads)), ..self }
    }

    /// [`matmul`](crate::matmul), on this kernel.
    ///
    /// # Errors
    ///
    /// Fails if the length of `out` is not `batch × rows`.
    pub fn matmul(&self, view: &PackedMatmul<'_>, out: &mut [f32]) -> Result<(), ShapeError> {
        if view.shape().check_sum_fits_i32().is_err() {
            // The kernels sum in an `i32`, and the reference in an `i64`.
            return reference::matmul(view, out);
        }
        view.shape().check_output(out.len())?;
        self.run(view, &Matrix::new(out, view.shape().rows()));
        Ok(())
    }

    /// [`top1`](crate::top1), on this kernel.
    ///
    /// # Errors
    ///
    /// Fails if the length of `scores` or of `indices` is not `batch`.
    pub fn top1(
        &self,
        view: &PackedMatmul<'_>,
        scores: &mut [f32],
        indices: &mut [u32],
    ) -> Result<(), ShapeError> {
        if view.shape().check_sum_fits_i32().is_err() {
            // The kernels sum in an `i32`, and the reference in an `i64`.
            return reference::top1(view, scores, indices);
        }
        view.shape().check_top1_outputs(scores.len(), indices.len())?;
        self.run(view, &Top1::new(scores, indices));
        Ok(())
    }

    fn run(&self, view: &PackedMatmul<'_>, sink: &dyn Sink) {
        let shape = view.shape();
        let activations =
            Activations::Packed { words: view.activations(), scales: view.batch_scales() };
        let product = Product {
            shape,
            activations,
            row_scales: view.row_scales(),
            sink,
            threads: self.threads,
        };
        let weights = RowMajor { words: view.weights(), words_per_row: shape.words_per_row() };
        with_simd!(self.path, |simd| product.run(simd, &weights));
    }
}
