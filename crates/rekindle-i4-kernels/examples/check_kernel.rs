//! Checks the kernel that this machine selects against the reference.

use rekindle_i4::{PackedMatmul, ShapeError, i4_packed_words, reference};
use rekindle_i4_kernels::{Kernel, Prepacked, matmul};

fn main() -> Result<(), ShapeError> {
    let (batch, rows, cols) = (15, 301, 2001);
    let mut rng = fastrand::Rng::with_seed(0);
    let mut words = |rows| Vec::from_iter((0..rows * i4_packed_words(cols)).map(|_| rng.u32(..)));
    let (weights, activations) = (words(rows), words(batch));
    let mut scales = |rows| Vec::from_iter((0..rows).map(|_| rng.f32()));
    let (row_scales, batch_scales) = (scales(rows), scales(batch));
    let view =
        PackedMatmul::new(&weights, &activations, &row_scales, &batch_scales, batch, rows, cols)?;

    let [mut expected, mut as_given, mut prepacked] =
        [(); 3].map(|()| vec![0.; view.shape().output_words()]);
    reference::matmul(&view, &mut expected)?;
    matmul(&view, &mut as_given)?;
    let weights = Prepacked::new(&weights, &row_scales, rows, cols)?;
    weights.matmul(&activations, &batch_scales, batch, &mut prepacked)?;

    let name = Kernel::best().name();
    assert!(as_given == expected && prepacked == expected, "{name} differs from the reference");
    println!("{name} equals the reference on {} outputs", expected.len());
    Ok(())
}
