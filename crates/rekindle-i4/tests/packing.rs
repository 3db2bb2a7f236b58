//! Packing, unpacking and quantising.

use rekindle_i4::{PackError, i4_packed_words, pack, pack_saturating, quantize_row, unpack};
use serde::Deserialize;

#[derive(Deserialize)]
struct Vectors {
    packed_words: Vec<(u32, u32)>,
    pack: Vec<Packing>,
}

#[derive(Deserialize)]
struct Packing {
    values: Vec<i32>,
    packed: Vec<u32>,
    unpacked: Vec<i8>,
}

fn quantized(values: &[f32]) -> (f32, Vec<i8>) {
    let (mut words, mut lanes) = (vec![!0; values.len().div_ceil(8)], vec![0; values.len()]);
    let scale = quantize_row(values, &mut words).unwrap();
    unpack(&words, &mut lanes).unwrap();
    let mut repacked = words.clone();
    pack(&lanes, &mut repacked).unwrap();
    assert_eq!(words, repacked, "the padding is zero");
    (scale, lanes)
}

#[test]
fn the_recorded_vectors_match() {
    let vectors: Vectors = serde_json::from_str(include_str!("fixtures/vectors.json")).unwrap();
    assert!(!vectors.packed_words.is_empty() && !vectors.pack.is_empty());
    for (lanes, words) in vectors.packed_words {
        assert_eq!(i4_packed_words(lanes), words);
    }
    for Packing { values, packed, unpacked } in vectors.pack {
        let (mut words, mut lanes) = (vec![!0; packed.len()], vec![0; values.len()]);
        pack_saturating(&values, &mut words).unwrap();
        unpack(&words, &mut lanes).unwrap();
        assert_eq!((words, lanes), (packed, unpacked));
    }
}

#[test]
fn a_refused_row_writes_nothing() {
    let mut words = [5];
    assert_eq!(pack(&[7, -8, 8], &mut words), Err(PackError::OutOfRange { index: 2, value: 8 }));
    assert_eq!(pack(&[-9], &mut words), Err(PackError::OutOfRange { index: 0, value: -9 }));
    let length = PackError::Length { values: 9, words: 1 };
    assert_eq!(pack(&[0; 9], &mut words), Err(length));
    assert_eq!(quantize_row(&[1.; 9], &mut words), Err(length));
    assert_eq!(unpack(&words, &mut [0; 9]), Err(length));
    assert_eq!(words, [5]);
}

#[test]
fn quantising_is_symmetric_and_rounds_ties_to_even() {
    let values = [14., -14., 1., 3., -1., -3., 2.9, 5.1, -0., 13.1];
    assert_eq!(quantized(&values), (2., vec![7, -7, 0, 2, 0, -2, 1, 3, 0, 7]));
    assert_eq!(quantized(&[f32::MIN, 1.]), (f32::MAX / 7., vec![-7, 0]));
}

#[test]
fn rows_with_no_usable_scale_are_told_apart() {
    assert_eq!(quantized(&[0., -0.]), (0., vec![0, 0]));
    assert_eq!(quantized(&[f32::from_bits(1)]), (0., vec![0]));
    assert_eq!(quantized(&[f32::from_bits(10)]), (f32::from_bits(1), vec![7]));
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let (scale, lanes) = quantized(&[1., bad, 2.]);
        assert!(scale.is_nan() && lanes == [0; 3]);
    }
}
