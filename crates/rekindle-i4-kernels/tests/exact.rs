//! Every kernel that this processor has, in both layouts, gives the reference's bits.

use std::num::NonZeroUsize;

use fastrand::Rng;
use rekindle_i4::{
    Buffer, PackedMatmul, ShapeError, ShapeErrorKind, i4_packed_words, quantize_row, reference,
};
use rekindle_i4_kernels::{Kernel, Prepacked, matmul, top1};
use serde::Deserialize;

#[derive(Deserialize)]
struct Inputs {
    batch: u32,
    rows: u32,
    cols: u32,
    weights_packed: Vec<u32>,
    activations_packed: Vec<u32>,
    row_scales_bits: Vec<u32>,
    batch_scales_bits: Vec<u32>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Outputs {
    matmul_bits: Vec<u32>,
    top1_scores_bits: Vec<u32>,
    top1_indices: Vec<u32>,
}

/// Which NaN an operation gives differs between processors.
fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() }).collect()
}

impl Inputs {
    fn random(rng: &mut Rng, batch: u32, rows: u32, cols: u32) -> Self {
        let mut words = |rows: u32| {
            // Rows that are all alike give ties, and the largest sums.
            let constant =
                rng.choice([None, None, None, Some(0x8888_8888), Some(0x7777_7777)]).flatten();
            let length = rows * i4_packed_words(cols);
            Vec::from_iter((0..length).map(|_| constant.unwrap_or_else(|| rng.u32(..))))
        };
        let (weights_packed, activations_packed) = (words(rows), words(batch));
        let mut scales = |rows: u32| {
            let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MIN, 0., -0., 1e-42];
            let pool = match rng.u8(..4) {
                0 => vec![1.],
                1 => vec![special[rng.usize(..special.len())], -1.],
                2 => special.into(),
                _ => Vec::from_iter((0..99).map(|_| rng.f32() - 0.5)),
            };
            Vec::from_iter((0..rows).map(|_| pool[rng.usize(..pool.len())].to_bits()))
        };
        let (row_scales_bits, batch_scales_bits) = (scales(rows), scales(batch));
        Self {
            batch,
            rows,
            cols,
            weights_packed,
            activations_packed,
            row_scales_bits,
            batch_scales_bits,
        }
    }

    fn view(&self) -> PackedMatmul<'_> {
        let (weights, activations) = (&self.weights_packed, &self.activations_packed);
        let row_scales = bytemuck::cast_slice(&self.row_scales_bits);
        let batch_scales = bytemuck::cast_slice(&self.batch_scales_bits);
        PackedMatmul::new(
            weights,
            activations,
            row_scales,
            batch_scales,
            self.batch,
            self.rows,
            self.cols,
        )
        .unwrap()
    }

    fn outputs(
        &self,
        matmul: impl Fn(&PackedMatmul, &mut [f32]) -> Result<(), ShapeError>,
        top1: impl Fn(&PackedMatmul, &mut [f32], &mut [u32]) -> Result<(), ShapeError>,
    ) -> Outputs {
        // What the outputs held before must not show.
        let (batch, outputs) = (self.batch as usize, self.view().shape().output_words());
        let (mut out, mut scores, mut top1_indices) =
            (vec![9e9; outputs], vec![9e9; batch], vec![9; batch]);
        matmul(&self.view(), &mut out).unwrap();
        top1(&self.view(), &mut scores, &mut top1_indices).unwrap();
        Outputs { matmul_bits: bits(&out), top1_scores_bits: bits(&scores), top1_indices }
    }

    fn prepack(&self, kernel: Kernel) -> Result<Prepacked, ShapeError> {
        kernel.prepack(&self.weights_packed, self.view().row_scales(), self.rows, self.cols)
    }

    fn check_every_kernel(&self, expected: &Outputs, threads: usize) {
        let Self { batch, rows, cols, .. } = *self;
        for kernel in Kernel::available() {
            let kernel = NonZeroUsize::new(threads).map_or(kernel, |n| kernel.with_threads(n));
            let case = format!("{} on {threads} threads, {batch} × {rows} × {cols}", kernel.name());
            let as_given =
                self.outputs(|v, out| kernel.matmul(v, out), |v, s, i| kernel.top1(v, s, i));
            assert!(as_given == *expected, "as given: {case}");
            let weights = self.prepack(kernel).unwrap();
            let prepacked = self.outputs(
                |v, out| weights.matmul(v.activations(), v.batch_scales(), batch, out),
                |v, s, i| weights.top1(v.activations(), v.batch_scales(), batch, s, i),
            );
            assert!(prepacked == *expected, "prepacked: {case}");
        }
    }
}

#[test]
fn the_recorded_vectors_match() {
    let vectors = include_str!("../../rekindle-i4/tests/fixtures/vectors.json");
    let vectors: serde_json::Value = serde_json::from_str(vectors).unwrap();
    let cases = vectors["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 14);
    for case in cases {
        let (inputs, expected) =
            (Inputs::deserialize(case).unwrap(), Outputs::deserialize(case).unwrap());
        assert_eq!(
            inputs.outputs(reference::matmul, reference::top1),
            expected,
            "{}",
            case["name"]
        );
        assert_eq!(inputs.outputs(matmul, top1), expected, "{}", case["name"]);
        inputs.check_every_kernel(&expected, 0);
    }
}

#[test]
fn any_shape_scale_and_number_of_threads_matches_the_reference() {
    let mut rng = Rng::with_seed(4);
    let tails = (1..=260).map(|cols| (9, 20, cols..cols + 1));
    let blocks = (0..40).map(|_| (80, 400, 1..20));
    let long = (0..20).map(|_| (9, 9, 2000..9000));
    for (batch, rows, cols) in tails.chain(blocks).chain(long) {
        let (batch, rows, cols) = (rng.u32(1..=batch), rng.u32(1..=rows), rng.u32(cols));
        let inputs = Inputs::random(&mut rng, batch, rows, cols);
        inputs.check_every_kernel(
            &inputs.outputs(reference::matmul, reference::top1),
            rng.usize(..6),
        );
    }
}

#[test]
fn f32_activations_are_quantised_as_the_reference_does_it() {
    let mut rng = Rng::with_seed(5);
    for cols in (1..200).step_by(7) {
        let mut inputs = Inputs::random(&mut rng, 11, 5, cols);
        let mut values = Vec::from_iter((0..11 * cols).map(|_| rng.f32() * 9. - 4.));
        values[0] = f32::NAN;
        let rows = inputs.activations_packed.chunks_mut(i4_packed_words(cols) as usize);
        let scales =
            values.chunks(cols as usize).zip(rows).map(|(row, words)| quantize_row(row, words));
        inputs.batch_scales_bits = scales.map(|scale| scale.unwrap().to_bits()).collect();
        let expected = inputs.outputs(reference::matmul, reference::top1).matmul_bits;
        for kernel in Kernel::available() {
            let mut out = [0.; 55];
            inputs.prepack(kernel).unwrap().matmul_f32(&values, 11, &mut out).unwrap();
            assert_eq!(bits(&out), expected, "{}, {cols} columns", kernel.name());
        }
    }
}

#[test]
fn the_longest_sums_do_not_overflow() {
    let filled = |cols: u32, weights: u32| Inputs {
        batch: 1,
        rows: 1,
        cols,
        weights_packed: vec![weights; i4_packed_words(cols) as usize],
        activations_packed: vec![0x8888_8888; i4_packed_words(cols) as usize],
        row_scales_bits: bits(&[1.]),
        batch_scales_bits: bits(&[1.]),
    };
    let outputs = |dot: f64| {
        let dot = bits(&[dot as f32]);
        Outputs { matmul_bits: dot.clone(), top1_scores_bits: dot, top1_indices: vec![0] }
    };
    // With its bias, this sum wraps.
    let cols = (1 << 25) - 1;
    let (inputs, mut out) = (filled(cols, 0x7777_7777), [0.]);
    for kernel in Kernel::available() {
        kernel.matmul(&inputs.view(), &mut out).unwrap();
        assert_eq!(bits(&out), outputs(-56. * f64::from(cols)).matmul_bits, "{}", kernel.name());
    }
    let beyond_i32 = filled(1 << 25, 0x8888_8888);
    assert_eq!(beyond_i32.outputs(matmul, top1), outputs(2f64.powi(31)));
    let refusal = beyond_i32.prepack(Kernel::best()).unwrap_err().kind();
    assert!(matches!(refusal, ShapeErrorKind::SumMayOverflow { .. }));
}

#[test]
fn a_buffer_of_the_wrong_length_is_named() {
    let inputs = Inputs::random(&mut Rng::with_seed(6), 2, 3, 9);
    let (view, weights) = (inputs.view(), inputs.prepack(Kernel::best()).unwrap());
    let (words, scales) = (view.activations(), view.batch_scales());
    for (result, named) in [
        (matmul(&view, &mut [0.; 5]), Buffer::Output),
        (top1(&view, &mut [0.; 3], &mut [0; 2]), Buffer::Scores),
        (Prepacked::new(&[0; 5], &[1.; 3], 3, 9).map(drop), Buffer::Weights),
        (weights.matmul(&words[1..], scales, 2, &mut [0.; 6]), Buffer::Activations),
        (weights.matmul(words, &scales[1..], 2, &mut [0.; 6]), Buffer::BatchScales),
        (weights.matmul(words, scales, 2, &mut [0.; 7]), Buffer::Output),
        (weights.top1(words, scales, 2, &mut [0.; 2], &mut []), Buffer::Indices),
        (weights.matmul_f32(&[0.; 17], 2, &mut [0.; 6]), Buffer::F32Activations),
        (weights.matmul_f32(&[0.; 18], 2, &mut []), Buffer::Output),
    ] {
        let kind = result.unwrap_err().kind();
        assert!(matches!(kind, ShapeErrorKind::Length { buffer, .. } if buffer == named), "{kind}");
    }
}

/// CI sets this where it emulates a processor, so that a path cannot drop out unnoticed.
#[test]
fn the_kernels_are_those_expected() {
    let names = Vec::from_iter(Kernel::available().map(|kernel| kernel.name()));
    assert_eq!((names[0], names[names.len() - 1]), (Kernel::best().name(), "portable"));
    if let Ok(expected) = std::env::var("REKINDLE_EXPECTED_KERNELS") {
        assert_eq!(names.join(","), expected);
    }
}
