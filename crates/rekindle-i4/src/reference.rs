//! Plain, slow kernels that define the right answer, bit for bit.

use crate::{PackedMatmul, PackedRow, ShapeError};

/// Sets `out[b × rows + r]` to `(dot as f32 × row_scale) × batch_scale`. The dot product is exact.
pub fn matmul(view: &PackedMatmul<'_>, out: &mut [f32]) -> Result<(), ShapeError> {
    view.shape().check_output(out.len())?;
    let scores = view.activation_rows().flat_map(|activations| scores(view, activations));
    out.iter_mut().zip(scores).for_each(|(out, score)| *out = score);
    Ok(())
}

/// For each row of activations, finds the highest score of [`matmul`], and the row of weights that has it.
///
/// The lowest row wins a tie. Only a score above `f32::MIN` can win, so NaN never does; with no winner,
/// the result is `f32::MIN` and row 0.
pub fn top1(
    view: &PackedMatmul<'_>,
    best_scores: &mut [f32],
    indices: &mut [u32],
) -> Result<(), ShapeError> {
    view.shape().check_top1_outputs(best_scores.len(), indices.len())?;
    for ((best, index), activations) in
        best_scores.iter_mut().zip(indices).zip(view.activation_rows())
    {
        (*best, *index) = scores(view, activations)
            .zip(0..=u32::MAX)
            .fold((f32::MIN, 0), |best, next| if next.0 > best.0 { next } else { best });
    }
    Ok(())
}

fn scores(view: &PackedMatmul<'_>, activations: PackedRow<'_>) -> impl Iterator<Item = f32> {
    view.weight_rows().map(move |weights| {
        let products = weights.values().zip(activations.values()).map(|(w, a)| i64::from(w * a));
        products.sum::<i64>() as f32 * weights.scale() * activations.scale()
    })
}
