//! A kernel of your own, which works a word at a time and needs nothing but `rekindle-i4`.

use rekindle_i4::{PackedMatmul, ShapeError, reference};

fn matmul(view: &PackedMatmul<'_>, out: &mut [f32]) -> Result<(), ShapeError> {
    view.shape().check_output(out.len())?;
    let lane = |word: u32, place: u32| (word << (4 * place)).cast_signed() >> 28;
    let dot = |(w, a): (u32, u32)| (0..8).map(|place| lane(w, place) * lane(a, place)).sum::<i32>();
    for (input, out) in view.activation_rows().zip(out.chunks_mut(view.shape().rows() as usize)) {
        for (row, out) in view.weight_rows().zip(out) {
            let sum: i64 =
                row.masked_words().zip(input.masked_words()).map(dot).map(i64::from).sum();
            *out = sum as f32 * row.scale() * input.scale();
        }
    }
    Ok(())
}

fn main() -> Result<(), ShapeError> {
    // Eleven columns take two words, and the padding in the second need not be zero.
    let weights = [0x89ab_cdef, 0xffff_f123, 0x7654_3210, 0x0000_0888];
    let view =
        PackedMatmul::new(&weights, &[0x1f2e_3d4c, 0xdead_0765], &[0.5, 2.], &[3.], 1, 2, 11)?;
    let (mut ours, mut expected) = ([0.; 2], [0.; 2]);
    matmul(&view, &mut ours)?;
    reference::matmul(&view, &mut expected)?;
    assert_eq!(ours, expected);
    println!("{ours:?}");
    Ok(())
}

#[test]
fn it_agrees_with_the_reference() -> Result<(), ShapeError> {
    main()
}
