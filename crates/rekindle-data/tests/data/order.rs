//! Which samples come, and in which order.

use std::collections::BTreeSet;

use crate::*;

fn indices_of(tag: char, samples: &[Sample]) -> Vec<usize> {
    let own = samples.iter().filter(|sample| sample.0 == tag);
    own.map(|sample| sample.1).collect()
}

#[test]
fn each_source_has_every_item_once_in_each_of_its_own_epochs() -> Result<()> {
    let mut data = loader(three_sources()).batch(10).shuffled(3);
    let samples = take(&mut data, 40)?;
    for (tag, len) in [('w', 101), ('c', 17), ('m', 5)] {
        let indices = indices_of(tag, &samples);
        let epochs = Vec::from_iter(indices.chunks_exact(len));
        for epoch in &epochs {
            assert_eq!(BTreeSet::from_iter(epoch.iter().copied()), BTreeSet::from_iter(0..len));
        }
        assert_ne!(epochs[0], epochs[1]);
    }
    // 240 samples of `web` are two whole epochs.
    assert_eq!(data.epoch(), 2);
    Ok(())
}

#[test]
fn any_mixture_stays_close_to_its_weights_at_every_sample() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let tags = Vec::from_iter(('a'..='h').take(rng.usize(1..=8)));
        let weights = Vec::from_iter(tags.iter().map(|_| rng.f64().powi(3)));
        let total: f64 = weights.iter().sum();
        let mut mixture = Mixture::new();
        for (&tag, &weight) in tags.iter().zip(&weights) {
            mixture = mixture.with(&tag.to_string(), weight, source(tag, 9));
        }
        let samples = take(&mut loader(mixture).batch(200).workers(0), 1)?;
        for (&tag, weight) in tags.iter().zip(weights) {
            for seen in 1..=samples.len() {
                let count = indices_of(tag, &samples[..seen]).len() as f64;
                assert!((count - seen as f64 * weight / total).abs() <= 1.5);
            }
        }
    }
    Ok(())
}

#[test]
fn an_items_randomness_depends_on_the_seed_the_epoch_and_its_index_alone() -> Result<()> {
    let draws = |seed, batch_size| {
        let mut data = loader(source('a', 6)).batch(batch_size).shuffled(seed);
        take(&mut data, 12 / batch_size)
    };
    let samples = draws(1, 2)?;
    assert_eq!(samples, draws(1, 12)?);
    let with_another_seed = draws(2, 2)?;
    let numbers = samples.iter().chain(&with_another_seed).map(|sample| sample.2);
    assert_eq!(BTreeSet::from_iter(numbers).len(), 24);
    Ok(())
}

#[test]
fn the_samples_are_the_same_on_any_number_of_ranks_and_workers() -> Result<()> {
    let build = || loader(three_sources()).batch(7).shuffled(5);
    let expected = take(&mut build().workers(0), 30)?;
    for world_size in 1..=3 {
        for workers in [1, 4] {
            let build_rank = |rank| build().for_rank(rank, world_size).workers(workers).prefetch(5);
            let mut ranks = Vec::from_iter((0..world_size).map(build_rank));
            let mut samples = Vec::new();
            for _ in 0..30 {
                for rank in &mut ranks {
                    samples.extend(rank.next_batch()?);
                }
            }
            assert_eq!(samples, expected, "{world_size} ranks of {workers} workers");
        }
    }
    Ok(())
}

/// Stored positions mean something only under this order.
#[test]
fn the_order_never_changes() -> Result<()> {
    let samples = take(&mut loader(three_sources()).batch(12).shuffled(7), 1)?;
    let items = Vec::from_iter(samples.iter().map(|(tag, index, _)| format!("{tag}{index}")));
    assert_eq!(
        (&*items.join(" "), samples[0].2),
        ("w17 c16 w57 w21 m3 c2 w69 w34 c15 w14 w81 c11", 9_624_362_267_923_712_765)
    );
    Ok(())
}

#[test]
fn skipped_batches_are_left_out_and_the_others_keep_their_samples() -> Result<()> {
    let build = || loader(three_sources()).batch(4).shuffled(1).workers(2);
    let all = take(&mut build(), 12)?;
    let mut data = build();
    take(&mut data, 2)?;
    // These have been read ahead by now.
    data.skip_batches(3..5)?;
    data.skip_batches(4..9)?;
    assert_eq!(take(&mut data, 4)?, [&all[8..12], &all[36..]].concat());
    assert_eq!(data.batches(), 12);

    data.skip_batches(3..9)?;
    assert!(matches!(data.skip_batches(8..10), Err(Error::AlreadyTaken { next_batch: 12, .. })));
    Ok(())
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let one = || loader(source('a', 3));
    let two = |name, weight| {
        loader(Mixture::new().with("a", 0., source('a', 3)).with(name, weight, source('b', 3)))
    };
    let cases = [
        (one().batch(0), "the batch size is 0"),
        (one().batch(2).for_rank(0, 3), "at least the world size, 3"),
        (one().batch(2).for_rank(2, 2), "the rank is 2"),
        (one().workers(usize::MAX), "`workers` is"),
        (loader(source('a', 0)), "has no items"),
        (loader(Mixture::new()), "no source with a weight above 0"),
        (two("a", 1.), "two sources are named `a`"),
        (two("b.c", 1.), "source `b.c` needs a name"),
        (two("b", f64::NAN), "has the weight NaN"),
        (two("b", 0.), "no source with a weight above 0"),
    ];
    for (mut data, expected) in cases {
        let message = data.next_batch().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn one_pass_has_every_item_once_over_all_ranks_and_moves_nothing() {
    for (len, batch, ranks, workers) in [(10, 4, 1, 0), (9, 4, 3, 2), (8, 4, 2, 1), (1, 6, 3, 2)] {
        let mut seen = Vec::new();
        for rank in 0..ranks {
            let items = from_fn(len, |index, _| Ok(index as u32));
            let loader =
                Loader::new(items).batch(batch).shuffled(7).workers(workers).for_rank(rank, ranks);
            for batch in loader.one_pass().unwrap() {
                let indices = batch.unwrap().to_vec1::<u32>().unwrap();
                assert!(!indices.is_empty());
                seen.extend(indices);
            }
            assert_eq!(loader.batches(), 0);
        }
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(0..len as u32));
    }
}
