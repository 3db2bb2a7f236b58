//! Slips in a program's rules or saves, and rollbacks, never cost the checkpoint that was wanted.

use std::sync::Once;

use parking_lot::Mutex;

use crate::support::*;

fn best_by(metric: &str) -> Keep {
    Keep::Lowest(1, metric.into())
}

fn save_with_metric(run: &mut Run, step: u64, metric: &str, value: i32) {
    run.save_with(&Model::at(step), &SaveOptions::new().metric(metric, value)).unwrap();
}

fn abandoned(store: &Store) -> Vec<u64> {
    let checkpoints = store.list().unwrap().into_iter();
    checkpoints.filter(|info| info.abandoned).map(|info| info.step).collect()
}

#[test]
fn nothing_is_dropped_while_no_checkpoint_has_the_metric() -> Result<()> {
    record_warnings();
    let store = Store::memory();
    let mut run = start(writer(&store).keep(best_by("val_loss")).keep_last(1));
    for (step, loss) in [(1, 5), (2, 1), (3, 7)] {
        save_with_metric(&mut run, step, "val-loss", loss);
    }
    assert_eq!(steps(store.list()?), [1, 2, 3]);
    assert_eq!(warnings_with(&["\"val_loss\"", "\"val-loss\""]), 1);

    save_with_metric(&mut run, 4, "val_loss", 3);
    assert_eq!(steps(store.list()?), [4]);
    Ok(())
}

#[test]
fn saves_that_are_due_carry_no_metric_and_drop_nothing_by_one() -> Result<()> {
    record_warnings();
    let store = Store::memory();
    let mut run = start(writer(&store).every_steps(1).keep(best_by("perplexity")));
    for step in 1..=3 {
        assert!(run.save_if_due(&Model::at(step))?);
    }
    run.wait()?;
    assert_eq!(steps(store.list()?), [1, 2, 3]);
    assert_eq!(warnings_with(&["\"perplexity\"", "saved with no metric"]), 1);
    Ok(())
}

#[test]
fn a_save_that_lacks_a_component_of_the_resumed_state_is_refused() -> Result<()> {
    let store = Store::memory();
    let whole = |step| Components::extending(Model::at(step)).with("cursor", Value(step));
    let mut run = writer(&store).every_steps(1).resume(&mut whole(0))?;
    run.save(&whole(1))?;
    fails(run.save(&Model::at(2)), ErrorKind::InvalidInput, "lacks [\"cursor\"]");
    fails(run.save_if_due(&Model::at(2)), ErrorKind::InvalidInput, "cursor");
    fails(run.finish(&Model::at(2)), ErrorKind::InvalidInput, "cursor");

    let run = writer(&store).resume(&mut whole(0))?;
    assert_eq!(run.resumed().unwrap().checkpoint.step, 1);
    Ok(())
}

#[test]
fn rules_that_are_changed_or_forgotten_drop_nothing_that_was_saved_before() -> Result<()> {
    record_warnings();
    let store = Store::memory();
    let mut run = start(writer(&store).keep_last(100));
    for step in 1..=21 {
        run.save(&Model::at(step))?;
    }
    let mut run = start(writer(&store).keep_last(3));
    for step in 22..=30 {
        run.save(&Model::at(step))?;
    }
    assert_eq!(steps(store.list()?), Vec::from_iter((1..=21).chain(28..=30)));
    assert_eq!(store.list()?[0].rules, [Keep::Last(100)]);
    assert!(warnings_with(&["saved under other rules"]) > 0);

    start(writer(&store)).save(&Model::at(31))?;
    assert_eq!(store.list()?.len(), 25, "a run with no rules drops nothing");
    assert_eq!(store.prune(&[Keep::Last(2)])?.len(), 23);
    Ok(())
}

#[test]
fn the_best_does_not_give_way_to_one_that_no_rule_protects() -> Result<()> {
    let store = Store::memory();
    let mut run = start(writer(&store).keep(best_by("loss")));
    save_with_metric(&mut run, 1, "loss", 5);
    let mut run = start(writer(&store).keep_last(1));
    save_with_metric(&mut run, 2, "loss", 4);
    save_with_metric(&mut run, 3, "loss", 9);
    assert_eq!(steps(store.list()?), [1, 3]);
    Ok(())
}

#[test]
fn a_metric_that_changes_its_spelling_costs_no_checkpoint() -> Result<()> {
    record_warnings();
    for is_given in [true, false] {
        let store = Store::memory();
        for (name, values) in [("dev_error", [5, 6, 7]), ("dev/err", [8, 1, 9])] {
            let mut state = Recording::new();
            let mut run =
                writer(&store).keep(best_by("dev_error")).keep_last(1).resume(&mut state)?;
            for value in values {
                let step = state.model.step + 1;
                let mut options = SaveOptions::new();
                if is_given {
                    options = options.metric(name, value);
                } else {
                    state.metrics.record(step, name, value)?;
                }
                run.save_with(state.train_to(step), &options)?;
            }
        }
        assert_eq!(steps(store.list()?), [1, 4, 5, 6]);
        assert_eq!(store.prune(&[Keep::Last(1)])?, []);
    }
    assert!(warnings_with(&["\"dev_error\"", "\"dev/err\"", "use one spelling"]) >= 2);
    Ok(())
}

#[test]
fn a_label_from_a_person_keeps_a_checkpoint_and_one_from_a_save_does_not() -> Result<()> {
    let store = Store::memory();
    let mut run = start(writer(&store).keep_last(1));
    let labelled = SaveOptions::new().label("epoch");
    run.save_with(&Model::at(1), &labelled)?;
    store.label(&Pick::Head, Some("epoch"))?;
    for step in 2..=3 {
        run.save_with(&Model::at(step), &labelled)?;
    }
    let pruned = store.prune_with(&[Keep::Last(1)], &PruneOptions::new().force())?;
    assert!(pruned.spared[0].reason.contains("labelled by hand"));
    assert_eq!(steps(store.list()?), [1, 3]);

    store.label(&Pick::Step(1), None)?;
    run.save(&Model::at(4))?;
    assert_eq!(steps(store.list()?), [4]);
    Ok(())
}

#[test]
fn a_prune_spares_the_best_and_says_so_unless_it_is_forced() -> Result<()> {
    record_warnings();
    let store = Store::memory();
    let mut run = start(writer(&store).keep_last(3).keep(best_by("wer")));
    for (step, loss) in [(1, 5), (2, 1), (3, 7), (4, 8)] {
        save_with_metric(&mut run, step, "wer", loss);
    }
    // The rule is the checkpoint's, whatever later runs have.
    start(writer(&store)).save(&Model::at(5))?;
    assert_eq!(steps(store.prune(&[Keep::Last(1)])?), [3, 4]);
    assert_eq!(warnings_with(&["step 2 was not pruned", "lowest \"wer\""]), 1);
    let forced = store.prune_with(&[Keep::Last(1)], &PruneOptions::new().force())?;
    assert_eq!(steps(forced.dropped), [2]);
    Ok(())
}

#[test]
fn after_a_mistyped_rollback_the_newest_and_the_best_stay_until_they_are_redone() -> Result<()> {
    let store = Store::memory();
    let checkpointer = || writer(&store).keep_last(2).keep(best_by("loss"));
    let mut run = start(checkpointer());
    save_with_metric(&mut run, 10, "loss", 9);
    store.pin(&Pick::Head)?;
    for (step, loss) in [(80, 1), (90, 3), (100, 2)] {
        save_with_metric(&mut run, step, "loss", loss);
    }
    store.rollback(&Pick::Step(10))?;

    let mut run = start(checkpointer());
    for (step, expected) in [(20, vec![80, 100]), (80, vec![100]), (99, vec![100]), (100, vec![])] {
        save_with_metric(&mut run, step, "loss", 8);
        assert_eq!(abandoned(&store), expected, "at step {step}");
        store.prune(&[Keep::Last(2)])?;
        assert_eq!(abandoned(&store), expected, "pruned at step {step}");
    }
    Ok(())
}

#[test]
fn rules_count_only_the_line_of_the_head() -> Result<()> {
    let store = Store::memory();
    let mut run = start(writer(&store).keep_last(4));
    for (step, loss) in [(1, 9), (2, 8), (3, 1), (4, 2)] {
        save_with_metric(&mut run, step, "loss", loss);
    }
    store.rollback(&Pick::Step(2))?;
    assert_eq!(steps(store.list()?), [1, 3, 4, 2]);
    assert_eq!(abandoned(&store), [3, 4]);
    assert!(store.checkpoint(&Pick::Step(3))?.describe().info.abandoned);

    let mut run = start(writer(&store).keep(best_by("loss")));
    assert_eq!(store.list()?.len(), 4, "neither a rollback nor a resume drops anything");
    save_with_metric(&mut run, 13, "loss", 5);
    save_with_metric(&mut run, 14, "loss", 6);
    assert_eq!(steps(store.list()?), [1, 2, 13, 14]);
    Ok(())
}

#[test]
fn the_line_follows_rollbacks_in_both_directions_and_across_restarts() -> Result<()> {
    let store = Store::memory();
    save_steps(&store, [1, 2, 3]);
    store.rollback(&Pick::Step(1))?;
    save_steps(&store, [12]);
    save_steps(&store, [13]);
    assert_eq!(abandoned(&store), [2, 3]);

    store.rollback(&Pick::Step(3))?;
    assert_eq!(abandoned(&store), [12, 13]);
    store.pin(&Pick::Step(12))?;
    assert_eq!(steps(store.prune(&[Keep::Last(2)])?), [1]);
    assert_eq!(
        steps(store.prune_with(&[Keep::Last(2)], &PruneOptions::new().force())?.dropped),
        [13]
    );
    Ok(())
}

#[test]
fn an_import_that_cannot_be_saved_fences_nobody() -> Result<()> {
    let diverged = Model::at(5);
    diverged.weight.set(&Tensor::full(f32::NAN, 4, CPU)?)?;
    let source = Store::memory();
    start(writer(&source).allow_non_finite()).save(&diverged)?;

    let store = Store::memory();
    let mut run = start(writer(&store));
    run.save(&Model::at(1))?;
    let forked = source.head()?.unwrap().fork(&store, &ImportOptions::new().replace());
    fails(forked, ErrorKind::NonFinite, "model:weight");
    run.save(&Model::at(2))?;

    let at_five = TrainingLoopState { global_step: 5, ..Default::default() };
    let checkpoint = ResumeCheckpoint::new("test", "run", "label", at_five);
    fails(save_model_checkpoint(&store, &checkpoint, &diverged), ErrorKind::NonFinite, "NaN");
    run.save(&Model::at(3))?;
    Ok(())
}

#[test]
fn pinning_the_head_takes_the_new_one_if_a_commit_comes_between() -> Result<()> {
    let client = Flaky::default();
    let mut run = start(writer(&client.store()).keep_last(1));
    run.save(&Model::at(1))?;
    let run = Mutex::new(run);
    let commit = Once::new();
    let pinner = client.other();
    pinner.on_call(move |call| {
        if call.op == Op::Create {
            commit.call_once(|| drop(run.lock().save(&Model::at(2)).unwrap()));
        }
        None
    });
    let pinned = pinner.store().pin(&Pick::Head)?;
    assert!(pinned.pinned && pinned.step == 2, "{pinned:?}");
    Ok(())
}

#[test]
fn abandoned_work_keeps_the_places_that_the_line_of_the_head_has_not_filled() -> Result<()> {
    let store = Store::memory();
    let mut run = start(writer(&store).keep_last(5));
    for step in [10, 20, 30, 40] {
        run.save(&Model::at(step))?;
    }
    store.rollback(&Pick::Step(10))?;
    let mut run = start(writer(&store).keep_last(5));
    for (step, expected) in [(11, &[20, 30, 40][..]), (12, &[30, 40]), (13, &[40]), (14, &[40])] {
        run.save(&Model::at(step))?;
        assert_eq!(abandoned(&store), expected);
    }
    Ok(())
}
