//! Where scores go. Threads deliver them a block at a time, in any order, under a lock for each batch row.

use parking_lot::Mutex;

pub trait Sink: Sync {
    /// Takes the scores of one row of activations with the rows of weights from `first_row` on.
    fn take(&self, batch_row: usize, first_row: usize, scores: &[f32]);
}

/// Keeps every score.
pub struct Matrix<'a>(Vec<Mutex<&'a mut [f32]>>);

impl<'a> Matrix<'a> {
    pub fn new(out: &'a mut [f32], rows: u32) -> Self {
        Self(out.chunks_mut(rows as usize).map(Mutex::new).collect())
    }
}

impl Sink for Matrix<'_> {
    fn take(&self, batch_row: usize, first_row: usize, scores: &[f32]) {
        self.0[batch_row].lock()[first_row..][..scores.len()].copy_from_slice(scores);
    }
}

/// Keeps the best score, and its row.
pub struct Best<'a>(Vec<Mutex<(&'a mut f32, &'a mut u32)>>);

impl<'a> Best<'a> {
    pub fn new(scores: &'a mut [f32], indices: &'a mut [u32]) -> Self {
        scores.fill(f32::MIN);
        indices.fill(0);
        Self(scores.iter_mut().zip(indices).map(Mutex::new).collect())
    }
}

impl Sink for Best<'_> {
    fn take(&self, batch_row: usize, first_row: usize, scores: &[f32]) {
        let (best, index) = &mut *self.0[batch_row].lock();
        for (&score, row) in scores.iter().zip(first_row as u32..) {
            if score > **best || (score == **best && row < **index) {
                (**best, **index) = (score, row);
            }
        }
    }
}
