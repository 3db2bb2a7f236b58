//! The rules and their order. The crate has no `alloc`, so none of this can allocate.

use rekindle_i4::{
    Buffer, BufferLengths, Dimension, PackedMatmul,
    ShapeErrorKind::{self, *},
    expect_one_output, expect_two_outputs, i4_packed_words, reference,
    validate_batched_packed_matmul_lengths, validate_batched_packed_matmul_shape,
};

fn broken(lengths: [usize; 4], [batch, rows, cols]: [u32; 3]) -> Option<ShapeErrorKind> {
    let [weights, activations, row_scales, batch_scales] = lengths;
    let lengths = BufferLengths { weights, activations, row_scales, batch_scales };
    let checked = validate_batched_packed_matmul_lengths(lengths, batch, rows, cols, "test");
    checked.err().map(|error| error.kind())
}

fn length(buffer: Buffer, found: usize, expected: u64) -> Option<ShapeErrorKind> {
    Some(Length { buffer, found, expected })
}

#[test]
fn the_first_broken_rule_is_the_error() {
    assert_eq!(broken([0; 4], [0, 0, 0]), Some(Zero(Dimension::Batch)));
    assert_eq!(broken([0; 4], [2, 0, 0]), Some(Zero(Dimension::Rows)));
    assert_eq!(broken([0; 4], [2, 3, 0]), Some(Zero(Dimension::Cols)));
    assert_eq!(broken([7, 0, 0, 0], [2, 3, 9]), length(Buffer::Weights, 7, 6));
    assert_eq!(broken([6, 3, 0, 0], [2, 3, 9]), length(Buffer::Activations, 3, 4));
    assert_eq!(broken([6, 4, 2, 0], [2, 3, 9]), length(Buffer::RowScales, 2, 3));
    assert_eq!(broken([6, 4, 3, 3], [2, 3, 9]), length(Buffer::BatchScales, 3, 2));
    assert_eq!(broken([6, 4, 3, 2], [2, 3, 9]), None);
    assert_eq!(
        broken([1 << 16; 4], [1 << 16, 1 << 16, 8]),
        Some(TooManyOutputs { found: 1 << 32 })
    );
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_largest_dimensions_do_not_wrap() {
    let (max, words) = (u32::MAX as usize, 1 << 29);
    assert_eq!(i4_packed_words(u32::MAX) as usize, words);
    assert_eq!(broken([0; 4], [u32::MAX; 3]), length(Buffer::Weights, 0, (max * words) as u64));
    // In 32 bits, 8 rows of 2²⁹ words would come to 0.
    assert_eq!(broken([0, words, 8, 1], [1, 8, u32::MAX]), length(Buffer::Weights, 0, 1 << 32));
    let all = [max * words, max * words, max, max];
    assert_eq!(broken(all, [u32::MAX; 3]), Some(TooManyOutputs { found: (max * max) as u64 }));
    assert_eq!(broken([max * words, words, max, 1], [1, u32::MAX, u32::MAX]), None);
}

#[test]
fn an_error_says_who_asked_what_was_found_and_what_to_pass() {
    let error =
        validate_batched_packed_matmul_shape(&[0; 3], &[0; 2], &[1.; 2], &[1.], 1, 2, 9, "head");
    assert_eq!(
        error.unwrap_err().to_string(),
        "head: the length of weights is 3, expected 4; pass rows × ceil(cols / 8) words, \
         each row starting a new word"
    );
}

#[test]
fn outputs_are_sized_and_checked() {
    let view = PackedMatmul::new(&[0; 6], &[0; 4], &[1.; 3], &[1.; 2], 2, 3, 9).unwrap();
    let shape = view.shape();
    assert_eq!((shape.total_outputs_u32(), shape.output_words()), (6, 6));
    assert_eq!((shape.output_bytes(), shape.top1_output_bytes()), (24, 8));
    let matmul = reference::matmul(&view, &mut [0.; 7]).err().map(|error| error.kind());
    assert_eq!(matmul, length(Buffer::Output, 7, 6));
    let top1 = |scores: &mut [f32], indices: &mut [u32]| {
        reference::top1(&view, scores, indices).err().map(|error| error.kind())
    };
    assert_eq!(top1(&mut [0.; 1], &mut [0; 2]), length(Buffer::Scores, 1, 2));
    assert_eq!(top1(&mut [0.; 2], &mut [0; 3]), length(Buffer::Indices, 3, 2));
}

#[test]
fn a_32_bit_sum_is_safe_below_2_to_the_25_columns() {
    let check = |cols| {
        let words = i4_packed_words(cols) as usize;
        let lengths =
            BufferLengths { weights: words, activations: words, row_scales: 1, batch_scales: 1 };
        validate_batched_packed_matmul_lengths(lengths, 1, 1, cols, "test")?.check_sum_fits_i32()
    };
    let limit = (1 << 25) - 1;
    assert_eq!(check(limit), Ok(()));
    assert_eq!(check(limit + 1).unwrap_err().kind(), SumMayOverflow { found: limit + 1, limit });
}

#[test]
fn a_backend_has_to_return_just_the_buffers_that_are_due() {
    assert_eq!(expect_one_output(vec!['a'], "test"), Ok('a'));
    assert_eq!(expect_two_outputs(['a', 'b'], "test"), Ok(('a', 'b')));
    for found in [0, 3] {
        let one = expect_one_output(0..found, "test").unwrap_err();
        let two = expect_two_outputs(0..found, "test").unwrap_err();
        assert_eq!(one.kind(), OutputCount { found, expected: 1 });
        assert_eq!(two.kind(), OutputCount { found, expected: 2 });
    }
}
