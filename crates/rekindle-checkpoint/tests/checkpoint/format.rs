//! What was stored by an earlier release has to keep loading.

use std::{fs, path::Path};

use rekindle_checkpoint::state::{fingerprint, rand::RngCore};

use crate::support::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

const RANKS_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1-ranks");

const METRICS_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-2");

const RULES_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-3");

/// Its second checkpoint reuses a shard of the first.
fn state(step: u64) -> Components<'static> {
    let rng = Rng::seeded(7);
    (0..step).for_each(|_| _ = rng.stream("data").next_u64());
    let tied =
        Tensor::new(&[[step as f32, 1.], [2., 3.]], CPU).unwrap().to_dtype(DType::BF16).unwrap();
    Components::extending(Model::at(step))
        .with(
            "extra",
            Tensors(vec![
                ("a", tied.clone()),
                ("b", tied),
                ("empty", Tensor::zeros(0, DType::U8, CPU).unwrap()),
            ]),
        )
        .with("rng", rng)
        .with("config", Settings(("wide", 0.1)))
        .with("best", Value((step, Some(f64::INFINITY), u128::MAX)))
}

/// Three ranks saved it twice, the second time reusing the model's shards.
fn ranked_state(rank: Rank, step: u64) -> Components<'static> {
    let model = Placed::default()
        .with_slice("rows", &counting(&[2, 5]), 0, rank.share(2))
        .with_slice("columns", &counting(&[2, 7, 3]), 1, rank.share(7))
        .with("copy", &counting(&[9]), Placement::Replicated)
        .with("own", &Tensor::full(rank.index() as f32, 9, CPU).unwrap(), Placement::Private);
    let rng = Rng::seeded(7).for_rank(rank.index());
    (0..step * rank.index() as u64).for_each(|_| _ = rng.stream("data").next_u64());
    Components::new().with("model", model).with("rng", rng).with("counter", Model::at(step))
}

fn copy_of(fixture: &str) -> Result<tempfile::TempDir> {
    let copy = tempdir()?;
    for (path, bytes) in files(fixture) {
        let path = copy.path().join(path.strip_prefix(fixture)?);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, bytes)?;
    }
    Ok(copy)
}

#[test]
fn format_1_from_ranks_loads_whole_and_by_rank() -> Result<()> {
    let copy = copy_of(RANKS_FIXTURE)?;
    let store = Store::open(&copy)?;
    assert!(store.verify_all()?.damage.is_empty());
    let whole = store.head()?.unwrap().tensors("model", CPU)?;
    for (name, shape) in [("rows", &[2, 5][..]), ("columns", &[2, 7, 3]), ("copy", &[9])] {
        assert_eq!((whole[name].dims(), values(&whole[name])), (shape, values(&counting(shape))));
    }
    job(3, |rank, ranks| {
        let mut restored = ranked_state(rank, 0);
        let mut run = writer(&store).resume_with_ranks(ranks, &mut restored).unwrap();
        assert_eq!(fingerprint(&restored).unwrap(), fingerprint(&ranked_state(rank, 2)).unwrap());
        assert!(run.finish(&restored).unwrap().is_none());
    });
    Ok(())
}

#[test]
fn format_1_loads_and_can_be_continued() -> Result<()> {
    let copy = copy_of(FIXTURE)?;
    let (store, mut restored) = (Store::open(&copy)?, state(0));
    let mut run = writer(&store).keep_last(1).resume(&mut restored)?;
    assert_eq!(fingerprint(&restored)?, fingerprint(&state(2))?);
    let head = &run.resumed().unwrap().checkpoint;
    assert_eq!(
        (head.label.as_deref(), head.metrics["loss"], head.pinned),
        (Some("second"), 0.25, true)
    );

    run.save(&state(3))?;
    store.head()?.unwrap().restore(&mut restored)?;
    assert_eq!(fingerprint(&restored)?, fingerprint(&state(3))?);
    Ok(())
}

#[test]
fn format_1_has_an_empty_history_until_something_is_recorded() -> Result<()> {
    let copy = copy_of(FIXTURE)?;
    let metrics = Metrics::new();
    let recording = |step| state(step).with_metrics(&metrics);
    let mut run = writer(&Store::open(&copy)?).resume(&mut recording(0))?;
    run.save(&recording(3))?;
    assert!(run.history()?.is_empty());

    metrics.record(4, "loss", 0.5)?;
    run.save(&recording(4))?;
    assert_eq!(run.history()?.series("loss"), [(4, 0.5)]);
    Ok(())
}

#[test]
fn format_2_has_its_history_and_can_be_continued() -> Result<()> {
    let copy = copy_of(METRICS_FIXTURE)?;
    let store = Store::open(&copy)?;
    assert!(store.verify_all()?.damage.is_empty());
    assert_eq!(store.checkpoint(&"later".parse()?)?.info().recorded["loss"], 0.125);

    let mut state = Recording::new();
    let mut run = writer(&store).resume(&mut state)?;
    run.save(state.train_to(9))?;
    let mut expected = curve_up_to(9);
    for (step, value) in [(2, 3.), (4, f64::INFINITY), (7, 0.5)] {
        expected.insert(step, "val/loss", value);
    }
    expected.insert_event(state::Event::new(4, "skipped", "batch 4"));
    assert_eq!(run.history()?, expected);
    Ok(())
}

#[test]
fn format_3_has_its_rules_its_ancestry_and_its_late_values() -> Result<()> {
    let copy = copy_of(RULES_FIXTURE)?;
    let store = Store::open(&copy)?;
    assert!(store.verify_all()?.damage.is_empty());
    let listed = store.list()?;
    let marks = listed.iter().map(|info| (info.step, info.abandoned, info.rules.len()));
    assert_eq!(Vec::from_iter(marks), [(2, false, 2), (20, true, 2), (4, false, 2), (6, false, 2)]);
    assert_eq!(store.checkpoint(&Pick::Lowest("val/loss".into()))?.info().step, 6);

    let mut state = Recording::new();
    let mut run = writer(&store).keep_last(1).resume(&mut state)?;
    for step in [21, 22] {
        run.save(state.train_to(step))?;
    }
    assert_eq!(steps(store.list()?), [2, 6, 22]);
    let mut expected = curve_up_to(22);
    expected.insert(4, "val/loss", 0.5);
    expected.insert(6, "val/loss", 0.25);
    expected.insert_event(state::Event::new(4, "skipped", "batch 4"));
    assert_eq!(run.history()?, expected);
    Ok(())
}

#[test]
fn a_store_of_each_format_is_copied_whole() -> Result<()> {
    for fixture in [FIXTURE, RANKS_FIXTURE, METRICS_FIXTURE, RULES_FIXTURE] {
        let (original, copy) = (Store::open(fixture)?, Store::memory());
        assert_eq!(original.copy_to(&copy, &CopyOptions::new())?.checkpoints, original.list()?);
        assert_eq!(copy.verify_all()?.damage, []);
    }
    Ok(())
}

#[test]
fn no_save_drops_a_checkpoint_of_formats_1_and_2_and_a_prune_spares_the_marked_one() -> Result<()> {
    // The first has a pin, and the second a label that was given by hand.
    for (fixture, marked_step) in [(FIXTURE, 2), (METRICS_FIXTURE, 8)] {
        let copy = copy_of(fixture)?;
        let store = Store::open(&copy)?;
        let mut expected = steps(store.list()?);
        let mut run = start(writer(&store).keep_last(1).allow_partial());
        for step in [30, 31] {
            run.save(&Model::at(step))?;
        }
        expected.push(31);
        assert_eq!(steps(store.list()?), expected);

        store.prune(&[Keep::Last(1)])?;
        assert_eq!(steps(store.list()?), [marked_step, 31]);
        assert_eq!(store.verify_all()?.damage, []);
    }
    Ok(())
}

#[test]
#[ignore = "writes the fixture for a new format version; never run it over a released one"]
fn write_fixture() -> Result<()> {
    assert!(!Path::new(RULES_FIXTURE).exists());
    let store = Store::open(RULES_FIXTURE)?;
    let checkpointer = || writer(&store).keep_last(2).keep(Keep::Lowest(1, "val/loss".into()));
    let mut state = Recording::new();
    let mut run = checkpointer().resume(&mut state)?;
    run.save(state.train_to(2))?;
    store.label(&Pick::Head, Some("mine"))?;
    state.metrics.note(4, "skipped", "batch 4")?;
    state.metrics.record(4, "val/loss", 0.5)?;
    run.save(state.train_to(4))?;
    run.save(state.train_to(20))?;
    store.rollback(&Pick::Step(4))?;

    let mut state = Recording::new();
    let mut run = checkpointer().resume(&mut state)?;
    run.save(state.train_to(6))?;
    state.metrics.record(6, "val/loss", 0.25)?;
    run.wait()?;
    Ok(())
}
