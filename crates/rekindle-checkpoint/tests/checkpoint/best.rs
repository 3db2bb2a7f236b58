//! "Best" is the best value in the head's own history, however and whenever that was recorded.

use std::mem;

use crate::support::*;

const METRIC: &str = "val_loss";

fn keeping_best(store: &Store) -> Checkpointer {
    writer(store).keep_last(1).keep(Keep::Lowest(1, METRIC.into()))
}

fn best_step(store: &Store) -> rekindle_checkpoint::Result<u64> {
    Ok(store.checkpoint(&Pick::Lowest(METRIC.into()))?.info().step)
}

/// It is lowest at step 13.
fn val_loss(step: u64) -> f64 {
    1. + step.abs_diff(13) as f64
}

#[test]
fn a_new_best_value_makes_a_save_due_also_after_a_restart() -> Result<()> {
    let store = Store::memory();
    let mut saved_at = Vec::new();
    for last_step in [15, 30] {
        let mut state = Recording::new();
        let mut run = keeping_best(&store).every_steps(5).resume(&mut state)?;
        for step in state.model.step + 1..=last_step {
            state.train_to(step);
            if step % 3 == 1 {
                state.metrics.record(step, METRIC, val_loss(step))?;
            }
            if run.save_if_due(&state)? {
                saved_at.push(step);
            }
            assert!(!run.is_due(&state)?);
        }
        run.finish(&state)?;
    }
    assert_eq!(saved_at, [1, 4, 5, 7, 10, 13, 15, 20, 25, 30]);
    assert_eq!((steps(store.list()?), best_step(&store)?), (vec![13, 30], 13));
    Ok(())
}

#[test]
fn a_pick_says_so_if_the_best_step_has_no_checkpoint() -> Result<()> {
    record_warnings();
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let mut state = Recording::new();
    let mut run = writer(&store).resume(&mut state)?;
    state.metrics.record(13, METRIC, 0.25)?;
    run.save(state.train_to(20))?;
    fails(best_step(&store), ErrorKind::NotFound, "is 0.25 at step 13, which has no checkpoint");

    state.metrics.record(25, METRIC, 0.5)?;
    run.save(state.train_to(25))?;
    assert_eq!(best_step(&store)?, 25);
    assert_eq!(warnings_with(&[&store.to_string(), "0.25 at step 13", "step 25, with 0.5"]), 1);
    Ok(())
}

#[test]
fn given_and_recorded_values_are_ranked_together() -> Result<()> {
    let store = Store::memory();
    let mut state = Recording::new();
    let mut run = keeping_best(&store).resume(&mut state)?;
    for (step, value, is_given) in [(1, 3, false), (2, 1, false), (3, 2, true), (4, 5, false)] {
        let mut options = SaveOptions::new();
        if is_given {
            options = options.metric(METRIC, value);
        } else {
            state.metrics.record(step, METRIC, value)?;
        }
        run.save_with(state.train_to(step), &options)?;
    }
    assert_eq!((steps(store.list()?), best_step(&store)?), (vec![2, 4], 2));
    Ok(())
}

#[test]
fn if_one_name_stands_for_two_things_the_best_of_each_stays() -> Result<()> {
    let store = Store::memory();
    let mut state = Recording::new();
    let mut run = writer(&store).keep(Keep::Lowest(1, "loss".into())).resume(&mut state)?;
    for (step, validation_loss) in [(1, 8), (2, 7), (3, 9)] {
        run.save_with(state.train_to(step), &SaveOptions::new().metric("loss", validation_loss))?;
    }
    assert_eq!(steps(store.list()?), [2, 3]);
    Ok(())
}

#[test]
fn other_metrics_hide_nothing_and_do_not_swell_the_log() -> Result<()> {
    const SAVES: u64 = 30;
    let client = Flaky::default();
    let store = client.store();
    let mut state = Recording::new();
    // The rule by metric comes only later.
    let mut run = writer(&store).keep_last(15).keep(Keep::EverySteps(13)).resume(&mut state)?;
    for step in 1..=SAVES {
        for layer in 0..70 {
            state.metrics.record(step, &format!("activations/{layer}"), 1. / 3.)?;
        }
        state.metrics.record(step, METRIC, val_loss(step))?;
        assert_eq!(run.save(state.train_to(step))?.recorded.len(), 72);
    }
    let mut log = client.contents();
    log.retain(|key, _| key.as_ref().contains("/log/"));
    let log_size: usize = log.values().map(|record| record.len()).sum();
    assert!(log_size / (SAVES as usize) < 2500, "{log_size}");

    assert!(store.list()?.iter().all(|info| info.recorded[METRIC] == val_loss(info.step)));
    assert_eq!(best_step(&store)?, 13);
    store.prune(&[Keep::Lowest(1, METRIC.into())])?;
    assert_eq!(steps(store.list()?), [13, SAVES]);
    Ok(())
}

#[test]
fn a_run_that_an_import_has_replaced_is_no_ancestor_and_is_left_alone() -> Result<()> {
    let store = Store::memory();
    let train = |values: [f64; 3]| -> Result<()> {
        let mut state = Recording::new();
        let mut run = keeping_best(&store).resume(&mut state)?;
        for value in values {
            let step = state.model.step + 1;
            state.metrics.record(step, METRIC, value)?;
            run.save(state.train_to(step))?;
        }
        Ok(())
    };
    train([0.1, 0.2, 0.3])?;
    saved(&mut Model::at(10)).fork(&store, &ImportOptions::new().replace())?;
    train([5., 4., 6.])?;

    assert_eq!(best_step(&store)?, 12);
    let listed = Vec::from_iter(store.list()?.iter().map(|info| (info.step, info.abandoned)));
    assert_eq!(listed, [(1, true), (3, true), (10, false), (12, false), (13, false)]);
    assert_eq!(steps(store.prune(&[Keep::Last(1)])?), [10]);
    Ok(())
}

#[test]
fn the_best_stays_while_the_history_that_says_so_is_damaged() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    for last_step in [14, 16] {
        let mut state = Recording::new();
        let mut run = keeping_best(&store).resume(&mut state)?;
        for step in state.model.step + 1..=last_step {
            state.metrics.record(step, METRIC, val_loss(step))?;
            run.save(state.train_to(step))?;
        }
        std::fs::remove_dir_all(directory.path().join("history"))?;
    }
    assert_eq!((steps(store.list()?), best_step(&store)?), (vec![13, 16], 13));
    Ok(())
}

#[test]
fn a_background_save_takes_in_what_is_recorded_before_the_loop_moves_on() -> Result<()> {
    let client = Flaky::default();
    let store = client.store();
    let mut state = Recording::new();
    let mut run = keeping_best(&store).every_steps(1).resume(&mut state)?;
    for step in 11..=15 {
        run.save_if_due(state.train_to(step))?;
        // A kill now would lose the value if this step were committed.
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(head_step(&store)? < Some(step));
        state.metrics.record(step, METRIC, val_loss(step))?;
    }
    assert_eq!(run.wait()?.unwrap().recorded[METRIC], val_loss(15));
    assert_eq!(steps(store.list()?), [13, 15]);
    assert_eq!(client.keys("log").len(), 6, "a claim, and one record for each save");
    assert_eq!(run.finish(&state)?, None);
    Ok(())
}

#[test]
fn a_value_that_comes_after_the_commit_survives_a_kill() -> Result<()> {
    let store = Store::memory();
    let mut expected = curve_up_to(15);
    for step in 11..=15 {
        let mut state = Recording::new();
        let mut run = keeping_best(&store).resume(&mut state)?;
        run.save(state.train_to(step))?;
        for (name, value) in [("diverged", f64::NAN), (METRIC, val_loss(step))] {
            state.metrics.record(step, name, value)?;
            expected.insert(step, name, value);
        }
        // It is committed with no further call on the run.
        while !store.head()?.unwrap().info().recorded.contains_key(METRIC) {
            std::thread::yield_now();
        }
        mem::forget(run);
    }
    assert_eq!(store.history(&Pick::Head)?, expected);
    assert_eq!((steps(store.list()?), best_step(&store)?), (vec![13, 15], 13));

    let fork = Store::memory();
    store.checkpoint(&Pick::Head)?.fork(&fork, &ImportOptions::new())?;
    assert_eq!(fork.history(&Pick::Head)?, expected);
    store.repair(&Pick::Head)?;
    assert_eq!(store.history(&Pick::Head)?, expected);
    Ok(())
}

#[test]
fn a_best_value_that_comes_too_late_for_a_save_is_reported() -> Result<()> {
    record_warnings();
    let mut state = Recording::new();
    let mut run = keeping_best(&Store::memory()).every_steps(1000).resume(&mut state)?;
    assert!(!run.save_if_due(state.train_to(713))?);
    state.metrics.record(713, METRIC, 1.)?;
    assert!(!run.save_if_due(state.train_to(714))?);
    assert_eq!(warnings_with(&["step 713 has one of the best values"]), 1);
    Ok(())
}
