//! The history of metrics, which is committed with each checkpoint.

use std::{fs, path::PathBuf, sync::atomic::Ordering};

use rekindle_checkpoint::state::{Event, fingerprint};

use crate::{
    faults::{fail_calls, for_each_call},
    support::*,
};

/// Resumes, and saves at each of `steps`.
fn train(checkpointer: Checkpointer, steps: impl IntoIterator<Item = u64>) -> Result<Run> {
    let mut state = Recording::new();
    let mut run = checkpointer.resume(&mut state)?;
    for step in steps {
        run.save(state.train_to(step))?;
    }
    Ok(run)
}

fn segments(store: &tempfile::TempDir) -> Vec<PathBuf> {
    files(store.path().join("history")).into_keys().collect()
}

fn steps_of_loss(history: &MetricHistory) -> Vec<u64> {
    history.series("loss").iter().map(|(step, _)| *step).collect()
}

#[test]
fn after_random_kills_it_is_the_unbroken_runs_and_outlives_retention() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(15);
    let client = Flaky::default();
    let store = client.store();
    let mut saves = 0;
    // Enough for a merge of merges.
    while saves < 1100 {
        let mut state = Recording::new();
        let mut run = writer(&store).keep_last(1).resume(&mut state)?;
        assert_eq!(run.history()?, curve_up_to(state.model.step));
        for _ in 0..random.usize(..80) {
            let step = state.model.step + random.u64(..4);
            run.save_in_background(state.train_to(step), &SaveOptions::new())?;
            saves += 1;
        }
        // This is lost with the process.
        state.offset = 100.;
        state.train_to(state.model.step + 3);
    }
    let head = store.head()?.unwrap();
    assert_eq!(store.history(&Pick::Head)?, curve_up_to(head.info().step));
    assert!(client.keys("history").len() < 64, "{:?}", client.keys("history"));
    assert!(store.verify_all()?.damage.is_empty());
    Ok(())
}

#[test]
fn whichever_call_fails_around_a_merge_no_value_is_lost_and_no_file_is_left() {
    for_each_call(|first, fault| {
        let client = Flaky::default();
        let store = client.store();
        let mut state = Recording::new();
        let mut run = writer(&store).keep_last(1).resume(&mut state).unwrap();
        for step in 1..32 {
            run.save(state.train_to(step)).unwrap();
        }
        // Most calls are a merge's reads and deletes, which are alike, so every third will do.
        let first_call = if first < 8 { first } else { 8 + (first - 8) * 3 };
        let calls = fail_calls(&client, first_call, usize::MAX, fault);
        let _ = run.save(state.train_to(32));
        let calls = calls.load(Ordering::SeqCst);

        let next = client.other().store();
        let head = next.head().unwrap().unwrap().info().step;
        assert_eq!(next.history(&Pick::Head).unwrap(), curve_up_to(head), "call {first_call}");

        client.heal();
        run.save(state.train_to(33)).unwrap();
        assert_eq!(store.history(&Pick::Head).unwrap(), curve_up_to(33), "call {first_call}");
        assert!(client.keys("history").len() <= 2, "{:?}", client.keys("history"));
        if calls > first_call { usize::MAX } else { 0 }
    });
}

#[test]
fn a_save_writes_what_is_new() -> Result<()> {
    let directory = tempdir()?;
    train(writer(&Store::open(&directory)?), (1..=100).map(|save| save * 100))?;
    let sizes = Vec::from_iter(files(directory.path().join("history")).values().map(Vec::len));
    assert_eq!(sizes.len(), 100);
    assert!(sizes[0] < 1200, "{sizes:?}");
    assert!(sizes.iter().sum::<usize>() < 2 * 100 * sizes[0], "{sizes:?}");
    Ok(())
}

#[test]
fn a_rollback_rewinds_it_and_the_abandoned_stretch_stays_readable() -> Result<()> {
    let store = Store::memory();
    train(writer(&store), [10, 20, 30])?;
    store.rollback(&Pick::Step(10))?;
    assert_eq!(store.history(&Pick::Head)?, curve_up_to(10));

    let mut state = Recording { offset: 1., ..Recording::new() };
    writer(&store).resume(&mut state)?.save(state.train_to(11))?;
    let mut expected = curve_up_to(10);
    expected.insert(11, "loss", 1. + 1. / 11.);
    assert_eq!(store.history(&Pick::Head)?, expected);
    assert_eq!(store.history(&Pick::Step(30))?, curve_up_to(30));
    Ok(())
}

#[test]
fn restoring_an_earlier_step_in_mid_run_rewinds_it_also_across_a_merge() -> Result<()> {
    let store = Store::memory();
    let mut state = Recording::new();
    let mut run = writer(&store).resume(&mut state)?;
    run.save(state.train_to(5))?;
    state.offset = 100.;
    for step in 6..40 {
        state.metrics.note(step, "spike", "diverging")?;
        run.save(state.train_to(step))?;
    }
    state.train_to(50);

    store.checkpoint(&Pick::Step(5))?.restore(&mut state)?;
    state.offset = 0.;
    for step in 6..38 {
        run.save(state.train_to(step))?;
        assert_eq!(run.history()?, curve_up_to(step));
    }
    Ok(())
}

#[test]
fn a_partial_resume_that_counts_its_steps_anew_starts_it_anew() -> Result<()> {
    let store = Store::memory();
    let mut teacher = Recording::new();
    let mut run = writer(&store).resume(&mut teacher)?;
    teacher.train_to(10);
    run.save(&Components::extending(&mut teacher).with("seed", Value(1)))?;
    assert_eq!(run.history()?, curve_up_to(10));

    let mut state = Recording::new();
    let mut renamed = Components::new().with("student", &mut state).with("seed", Value(1));
    let mut run = writer(&store).allow_partial().resume(&mut renamed)?;
    drop(renamed);
    state.train_to(2);
    run.save(&Components::new().with("student", &mut state).with("seed", Value(1)))?;
    let history = run.history()?;
    assert_eq!(Vec::from_iter(history.names()), ["student/loss"]);
    assert_eq!(history.series("student/loss"), curve_up_to(2).series("loss"));
    Ok(())
}

#[test]
fn it_follows_a_fork_unless_that_takes_only_the_weights() -> Result<()> {
    let store = Store::memory();
    train(writer(&store), [10, 20])?;
    let fork = Store::memory();
    let forked = store.checkpoint(&Pick::Step(10))?.fork(&fork, &ImportOptions::new())?;
    assert_eq!(forked.checkpoint.recorded["loss"], 0.1);
    assert_eq!(train(writer(&fork), [15])?.history()?, curve_up_to(15));

    let options = ImportOptions::new().weights_only().replace();
    let forked = store.checkpoint(&Pick::Head)?.fork(&fork, &options)?;
    assert_eq!(forked.left_out, ["the history of metrics"]);
    assert!(fork.history(&Pick::Head)?.is_empty());
    Ok(())
}

#[test]
fn a_changed_setting_is_remembered_after_its_checkpoint_is_gone() -> Result<()> {
    let store = Store::memory();
    for (rate, steps) in [(0.1, [1, 2]), (0.01, [3, 4])] {
        let mut model = Model::blank();
        let checkpointer = writer(&store).keep_last(1).allow_change("lr");
        let mut run = checkpointer
            .resume(&mut Components::extending(&mut model).with("lr", Settings(rate)))?;
        for step in steps {
            run.save(&Components::extending(Model::at(step)).with("lr", Settings(rate)))?;
        }
    }
    let history = store.history(&Pick::Head)?;
    let change = Event::new(2, "lr", "changed from 0.1 to 0.01");
    assert_eq!(Vec::from_iter(history.events()), [&change]);
    Ok(())
}

#[test]
fn damage_is_reported_by_file_and_costs_only_the_values_in_it() -> Result<()> {
    record_warnings();
    let harms: [fn(&PathBuf); 3] = [
        |file| flip_last_bit(file),
        |file| fs::remove_file(file).unwrap(),
        |file| fs::write(file, [0; 5000]).unwrap(),
    ];
    for harm in harms {
        let directory = tempdir()?;
        let store = Store::open(&directory)?;
        train(writer(&store), [1, 2, 3])?;
        let file = &segments(&directory)[1];
        let name = file.file_name().unwrap().to_str().unwrap();
        harm(file);

        assert_eq!(steps_of_loss(&store.history(&Pick::Head)?), [1, 3]);
        assert_eq!(warnings_with(&["has a gap", name]), 1);
        let damage = store.verify(&Pick::Head)?.damage;
        assert!(damage.len() == 1 && damage[0].message.contains(name), "{damage:?}");
        let forked =
            store.checkpoint(&Pick::Head)?.fork(&Store::memory(), &ImportOptions::new())?;
        assert!(forked.left_out[0].contains(name));
        store.rollback(&Pick::Step(2))?;

        let history = train(writer(&store), [4])?.history()?;
        assert_eq!(steps_of_loss(&history), [1, 3, 4]);
        assert!(history.events().any(|event| event.step == 2 && event.text.contains(name)));
        assert_eq!(warnings_with(&["with a gap", name]), 1);
        assert!(store.verify(&Pick::Head)?.damage.is_empty());
    }
    Ok(())
}

#[test]
fn deleting_it_under_a_trainer_fails_no_save() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let mut state = Recording::new();
    let mut run = writer(&store).keep_last(1).resume(&mut state)?;
    for step in 1..=32 {
        run.save(state.train_to(step))?;
        if step == 2 {
            fs::remove_dir_all(directory.path().join("history"))?;
        }
    }
    assert_eq!(run.history()?.series("loss"), &curve_up_to(32).series("loss")[2..]);
    assert_eq!(run.history()?.events().count(), 2);
    Ok(())
}

#[test]
fn a_prune_deletes_only_the_files_that_no_checkpoint_lists() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    train(writer(&store), 1..=34)?;
    fs::write(directory.path().join("history/notes.safetensors"), "mine")?;
    store.pin(&Pick::Step(2))?;
    store.prune(&[Keep::Last(1)])?;
    // Steps 1 and 2, the merge at 32, steps 33 and 34, and the stranger.
    assert_eq!(segments(&directory).len(), 6);
    assert_eq!(store.history(&Pick::Step(2))?, curve_up_to(2));
    assert_eq!(store.history(&Pick::Head)?, curve_up_to(34));
    Ok(())
}

#[test]
fn finish_saves_a_late_value_but_not_a_repeated_one() -> Result<()> {
    let store = Store::memory();
    train(writer(&store), [3])?;
    for is_new in [true, false] {
        let mut state = Recording::new();
        let mut run = writer(&store).resume(&mut state)?;
        let before = fingerprint(&state)?;
        state.metrics.record(3, "val_loss", 2.5)?;
        assert_eq!(fingerprint(&state)?, before);
        assert_eq!(run.finish(&state)?.is_some(), is_new);
    }
    let recorded = store.head()?.unwrap().info().recorded.clone();
    assert_eq!(recorded, [("loss".into(), 1. / 3.), ("val_loss".into(), 2.5)].into());
    Ok(())
}

#[test]
fn a_state_that_is_saved_to_two_stores_has_all_of_it_in_both() -> Result<()> {
    let mut state = Recording::new();
    let mut near = writer(&Store::memory()).resume(&mut state)?;
    let mut far = writer(&Store::memory()).resume(&mut state)?;
    for step in 1..=4 {
        near.save(state.train_to(step))?;
    }
    far.save(&state)?;
    assert_eq!(near.history()?, curve_up_to(4));
    assert_eq!(far.history()?, curve_up_to(4));
    Ok(())
}

#[test]
fn components_put_their_names_in_front_and_one_may_be_called_history() -> Result<()> {
    let [mut actor, mut critic] = [Recording::new(), Recording::new()];
    let metrics = actor.metrics.clone();
    actor.train_to(1);
    critic.train_to(1);
    let mut state = Components::extending(&mut actor)
        .with("critic", &mut critic)
        .with("history", Value(1))
        .with_metrics(&metrics);
    let mut run = writer(&Store::memory()).resume(&mut state)?;
    run.save(&state)?;
    assert_eq!(Vec::from_iter(run.history()?.names()), ["critic/loss", "loss"]);
    Ok(())
}

#[test]
fn of_several_ranks_the_first_ones_is_stored() -> Result<()> {
    let store = Store::memory();
    for last in [3, 6] {
        job(3, |rank, ranks| {
            let mut state = Recording { offset: rank.index() as f64, ..Recording::new() };
            let mut run = writer(&store).resume_with_ranks(ranks, &mut state).unwrap();
            let saved = run.finish(state.train_to(last)).unwrap().unwrap();
            assert_eq!(saved.recorded["loss"], 1. / last as f64);
            assert_eq!(run.history().unwrap(), curve_up_to(last));
        });
    }
    Ok(())
}

#[test]
fn the_predecessors_calls_carry_it_on() -> Result<()> {
    let directory = tempdir()?;
    for step in [2, 4] {
        let store = Store::create(&directory)?;
        let mut state = Recording::new();
        load_training_checkpoint_if_available(&store, "test", &mut state)?;
        let position = TrainingLoopState { global_step: step, ..TrainingLoopState::default() };
        let checkpoint = ResumeCheckpoint::new("test", "run", "label", position);
        save_model_checkpoint(&store, &checkpoint, state.train_to(step))?;
        assert_eq!(store.history(&Pick::Head)?, curve_up_to(step));
    }
    Ok(())
}

#[test]
fn files_that_arrive_after_a_trainer_has_started_make_it_whole_again() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    train(writer(&store).keep_last(1), 1..=3)?;
    let withheld = files(directory.path().join("history"));
    fs::remove_dir_all(directory.path().join("history"))?;

    let mut state = Recording::new();
    let mut run = writer(&store).keep_last(1).resume(&mut state)?;
    run.save(state.train_to(4))?;
    assert_eq!(steps_of_loss(&run.history()?), [4]);
    for (path, bytes) in withheld {
        fs::write(path, bytes)?;
    }
    // Past a merge, a prune and another start, each of which deletes files.
    for step in 5..=40 {
        run.save(state.train_to(step))?;
    }
    store.prune(&[Keep::Last(1)])?;
    assert_eq!(train(writer(&store).keep_last(1), [41])?.history()?, curve_up_to(41));
    Ok(())
}

#[test]
fn looking_at_an_earlier_checkpoint_and_restoring_the_head_loses_nothing() -> Result<()> {
    for trains_in_between in [false, true] {
        let store = Store::memory();
        let mut state = Recording::new();
        let mut run = writer(&store).resume(&mut state)?;
        run.save(state.train_to(50))?;
        run.save(state.train_to(120))?;
        state.train_to(125);

        store.checkpoint(&Pick::Step(50))?.restore(&mut state)?;
        if trains_in_between {
            state.offset = 100.;
            run.save(state.train_to(55))?;
            state.train_to(60);
            state.offset = 0.;
        }
        store.checkpoint(&Pick::Step(120))?.restore(&mut state)?;
        run.save(state.train_to(122))?;

        assert_eq!(run.history()?, curve_up_to(122));
        let abandoned = store.list()?.into_iter().filter(|info| info.abandoned);
        let expected = if trains_in_between { vec![55] } else { Vec::new() };
        assert_eq!(steps(abandoned.collect()), expected);
    }
    Ok(())
}

#[test]
fn observers_hear_of_a_rewind_only_once_training_goes_on_from_it() -> Result<()> {
    let store = Store::memory();
    let mut state = Recording::new();
    let mut run = writer(&store).resume(&mut state)?;
    run.save(state.train_to(5))?;
    run.save(state.train_to(9))?;
    let (sender, rewinds) = std::sync::mpsc::channel();
    state.metrics.observe(move |change| {
        if let state::Change::Rewind { step } = change {
            sender.send(step).unwrap();
        }
        Ok(())
    });
    for (restored, goes_on) in [(5, false), (9, true), (5, true)] {
        store.checkpoint(&Pick::Step(restored))?.restore(&mut state)?;
        state.metrics.record(restored, "test_loss", 1.)?;
        state.train_to(restored + u64::from(goes_on));
    }
    assert_eq!(Vec::from_iter(rewinds.try_iter()), [9, 5]);
    Ok(())
}

#[test]
fn more_events_than_a_header_could_hold_are_saved() -> Result<()> {
    const COUNT: usize = 1700;
    let mut state = Recording::new();
    let mut run = writer(&Store::memory()).resume(&mut state)?;
    let text = "x".repeat(64 << 10);
    for step in 0..COUNT {
        state.metrics.note(step as u64, "sample", &text)?;
    }
    run.finish(state.train_to(COUNT as u64))?;
    assert_eq!(run.history()?.events().count(), COUNT);
    Ok(())
}

#[test]
fn a_history_that_cannot_be_written_fails_no_save_and_is_written_later() -> Result<()> {
    record_warnings();
    for fault in [Fault::Denied, Fault::Before] {
        let client = Flaky::default();
        let store = client.store();
        let mut state = Recording::new();
        let mut run = writer(&store).resume(&mut state)?;
        run.save(state.train_to(1))?;
        client.on_call(move |call| call.key.contains("history/").then_some(fault));
        run.save(state.train_to(7702))?;
        assert_eq!(head_step(&store)?, Some(7702));

        client.heal();
        run.save(state.train_to(7703))?;
        assert_eq!(run.history()?, curve_up_to(7703));
    }
    assert_eq!(warnings_with(&["step 7702 is saved without its latest metrics"]), 2);
    Ok(())
}
