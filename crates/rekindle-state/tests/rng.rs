//! Streams are repeatable and independent.

use rekindle_state::{
    Rng,
    candle_core::{DType, Device},
    rand::{RngCore, seq::SliceRandom},
};

#[test]
fn a_stream_depends_only_on_its_seed_and_name() {
    let first = |seed, name| Rng::seeded(seed).stream(name).next_u64();
    let busy = Rng::seeded(1);
    busy.stream("eval").next_u64();
    assert_eq!(busy.stream("train").next_u64(), first(1, "train"));
    assert_ne!(first(1, "train"), first(1, "eval"));
    assert_ne!(first(1, "train"), first(2, "train"));
}

#[test]
fn handles_of_one_stream_share_its_position() {
    let (shared, mut alone) = (Rng::seeded(1), Rng::seeded(1).stream("s"));
    let drawn = [shared.stream("s").next_u64(), shared.clone().stream("s").next_u64()];
    assert_eq!(drawn, [alone.next_u64(), alone.next_u64()]);
}

#[test]
fn streams_serve_both_versions_of_rand() {
    let shuffled = || {
        let mut cards: Vec<_> = (0..20).collect();
        cards.shuffle(&mut Rng::seeded(1).stream("cards"));
        cards
    };
    assert_eq!(shuffled(), shuffled());
    assert!(!shuffled().is_sorted());
    let stream = || Rng::seeded(1).stream("s");
    assert_eq!(rand_core::Rng::next_u64(&mut stream()), stream().next_u64());
}

#[test]
fn tensors_follow_their_distributions() {
    let stream = Rng::seeded(3).stream("noise");
    let normal = stream.randn(40_000, DType::F64, &Device::Cpu).unwrap();
    let uniform = stream.rand_like(&normal).unwrap();
    for (tensor, mean, variance) in [(normal, 0., 1.), (uniform, 0.5, 1. / 12.)] {
        assert!((tensor.mean_all().unwrap().to_scalar::<f64>().unwrap() - mean).abs() < 0.02);
        assert!((tensor.var(0).unwrap().to_scalar::<f64>().unwrap() / variance - 1.).abs() < 0.03);
    }
}

#[test]
fn ranks_draw_apart_and_the_first_draws_as_a_single_process() {
    let draw = |rng: Rng| rng.stream("data").next_u64();
    let [first, second, third] = [0, 1, 2].map(|rank| draw(Rng::seeded(7).for_rank(rank)));
    assert_eq!(first, draw(Rng::seeded(7)));
    assert!(first != second && second != third && second != draw(Rng::seeded(8)));
}
