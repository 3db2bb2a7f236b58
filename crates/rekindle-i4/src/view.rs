use crate::{
    PackedI4BatchedMatmulShape, ShapeError, pack::lane, validate_batched_packed_matmul_shape,
};

/// The inputs of `activations × weightsᵀ`, which are known to fit each other.
#[derive(Clone, Copy, Debug)]
pub struct PackedMatmul<'a> {
    weights: &'a [u32],
    activations: &'a [u32],
    row_scales: &'a [f32],
    batch_scales: &'a [f32],
    shape: PackedI4BatchedMatmulShape,
}

impl<'a> PackedMatmul<'a> {
    /// Checks the rules of [`validate_batched_packed_matmul_shape`].
    pub const fn new(
        weights: &'a [u32],
        activations: &'a [u32],
        row_scales: &'a [f32],
        batch_scales: &'a [f32],
        batch: u32,
        rows: u32,
        cols: u32,
    ) -> Result<Self, ShapeError> {
        match validate_batched_packed_matmul_shape(
            weights,
            activations,
            row_scales,
            batch_scales,
            batch,
            rows,
            cols,
            "packed i4 matmul",
        ) {
            Ok(shape) => Ok(Self { weights, activations, row_scales, batch_scales, shape }),
            Err(error) => Err(error),
        }
    }

    /// The dimensions, with the checks on outputs.
    pub const fn shape(&self) -> PackedI4BatchedMatmulShape {
        self.shape
    }

    /// All words of the weights.
    pub const fn weights(&self) -> &'a [u32] {
        self.weights
    }

    /// All words of the activations.
    pub const fn activations(&self) -> &'a [u32] {
        self.activations
    }

    /// The scale of each row of weights.
    pub const fn row_scales(&self) -> &'a [f32] {
        self.row_scales
    }

    /// The scale of each row of activations.
    pub const fn batch_scales(&self) -> &'a [f32] {
        self.batch_scales
    }

    /// The `rows` rows of weights.
    pub fn weight_rows(&self) -> impl ExactSizeIterator<Item = PackedRow<'a>> + Clone + use<'a> {
        self.rows_of(self.weights, self.row_scales)
    }

    /// The `batch` rows of activations.
    pub fn activation_rows(
        &self,
    ) -> impl ExactSizeIterator<Item = PackedRow<'a>> + Clone + use<'a> {
        self.rows_of(self.activations, self.batch_scales)
    }

    fn rows_of(
        &self,
        words: &'a [u32],
        scales: &'a [f32],
    ) -> impl ExactSizeIterator<Item = PackedRow<'a>> + Clone + use<'a> {
        let cols = self.shape.cols();
        let rows = words.chunks_exact(self.shape.words_per_row()).zip(scales);
        rows.map(move |(words, &scale)| PackedRow { words, scale, cols })
    }
}

/// One row of weights or activations.
#[derive(Clone, Copy, Debug)]
pub struct PackedRow<'a> {
    words: &'a [u32],
    scale: f32,
    cols: u32,
}

impl<'a> PackedRow<'a> {
    /// What its values are multiplied by.
    pub const fn scale(&self) -> f32 {
        self.scale
    }

    /// Its words as they are stored. The padding in the last may hold anything.
    pub const fn words(&self) -> &'a [u32] {
        self.words
    }

    /// Its words, with the padding set to zero.
    #[inline]
    pub fn masked_words(&self) -> impl Iterator<Item = u32> + Clone + use<'a> {
        let (whole, last) = self.words.split_at(self.cols as usize / 8);
        let mask = (1 << (4 * (self.cols % 8))) - 1;
        whole.iter().copied().chain(last.iter().map(move |word| word & mask))
    }

    /// Its `cols` values.
    #[inline]
    pub fn values(&self) -> impl ExactSizeIterator<Item = i8> + Clone + use<'a> {
        let words = self.words;
        (0..self.cols as usize).map(move |index| lane(words, index))
    }
}
