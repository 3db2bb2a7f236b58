//! Choosing checkpoints by metric, and labelling or dropping a single one.

use crate::support::*;

/// Saves steps 1, 2 and so on, each with one of `losses` recorded as `val/loss`.
fn validate(checkpointer: Checkpointer, losses: &[f64]) -> Result<Vec<CheckpointInfo>> {
    let mut state = Recording::new();
    let mut run = checkpointer.resume(&mut state)?;
    let mut saved = Vec::new();
    for &loss in losses {
        let step = state.model.step + 1;
        state.metrics.record(step, "val/loss", loss)?;
        saved.push(run.save(state.train_to(step))?);
    }
    Ok(saved)
}

fn step_of(store: &Store, pick: &str) -> rekindle_checkpoint::Result<u64> {
    Ok(store.checkpoint(&pick.parse().unwrap())?.info().step)
}

#[test]
fn a_recorded_value_feeds_rules_and_picks() -> Result<()> {
    let store = Store::memory();
    let best = Keep::Lowest(2, "val/loss".into());
    validate(writer(&store).keep(best), &[3., 1., f64::NAN, 2., f64::NEG_INFINITY, 5.])?;
    assert_eq!(steps(store.list()?), [2, 4, 6]);
    assert_eq!(step_of(&store, "lowest:val/loss")?, 2);
    assert_eq!(step_of(&store, "highest:val/loss")?, 6);
    fails(step_of(&store, "lowest:val_loss"), ErrorKind::NotFound, r#"["loss", "val/loss"]"#);
    Ok(())
}

#[test]
fn a_pick_passes_over_what_is_abandoned_and_a_label_of_its_name_wins() -> Result<()> {
    let store = Store::memory();
    validate(writer(&store), &[3., 2., 1.])?;
    store.rollback(&Pick::Step(2))?;
    assert_eq!(step_of(&store, "lowest:val/loss")?, 2);
    store.label(&Pick::Step(1), Some("lowest:val/loss"))?;
    assert_eq!(step_of(&store, "lowest:val/loss")?, 1);
    Ok(())
}

#[test]
fn a_later_label_holds_under_a_writer_in_a_fork_and_through_a_repair() -> Result<()> {
    let store = Store::memory();
    let mut run = start(writer(&store));
    // Enough that records no longer list every checkpoint.
    for step in 1..=20 {
        run.save_with(&Model::at(step), &SaveOptions::new().label("first"))?;
    }
    assert_eq!(store.label(&Pick::Step(3), Some("good"))?.label.unwrap(), "good");
    assert_eq!(store.label(&Pick::Head, None)?.label, None);
    fails(store.label(&Pick::Head, Some(" ")), ErrorKind::InvalidInput, "blank");
    run.save(&Model::at(21))?;

    let good = store.checkpoint(&"good".parse()?)?;
    let forked = good.fork(&Store::memory(), &ImportOptions::new())?;
    assert_eq!(forked.checkpoint.label.unwrap(), "good");
    store.repair(&Pick::Head)?;
    assert_eq!(step_of(&store, "good")?, 3);
    assert_eq!(step_of(&store, "first")?, 19);
    Ok(())
}

#[test]
fn one_checkpoint_is_dropped_but_never_the_head_a_pinned_one_or_the_last_sound_one() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let saved = validate(writer(&store), &[4., 3., 2., 1.])?;
    store.pin(&Pick::Step(3))?;
    fails(store.drop_checkpoint(&Pick::Step(4)), ErrorKind::InvalidInput, "is the head");
    fails(store.drop_checkpoint(&Pick::Step(3)), ErrorKind::InvalidInput, "unpin");

    assert_eq!(store.drop_checkpoint(&Pick::Step(2))?.id, saved[1].id);
    assert!(!directory_of(&directory, &saved[1]).exists());
    assert!(store.verify_all()?.damage.is_empty());
    assert_eq!(store.history(&Pick::Head)?.series("loss").len(), 4);

    flip_last_bit(&weight_shard(&directory, &saved[3]));
    fails(store.drop_checkpoint(&Pick::Step(1)), ErrorKind::Corrupt, "nothing was dropped");
    assert_eq!(steps(store.list()?), [1, 3, 4]);
    Ok(())
}

#[test]
fn a_checkpoint_that_was_once_damaged_is_not_dropped_if_it_is_the_last_sound_one() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let saved = validate(writer(&store), &[2., 1.])?;
    let newer_shard = weight_shard(&directory, &saved[1]);
    flip_last_bit(&newer_shard);
    store.repair(&Pick::Head)?;
    assert!(store.list()?.iter().any(|info| info.step == 2 && info.damaged));

    flip_last_bit(&newer_shard);
    flip_last_bit(&weight_shard(&directory, &saved[0]));
    fails(store.drop_checkpoint(&Pick::Step(2)), ErrorKind::Corrupt, "nothing was dropped");
    assert!(newer_shard.exists());
    Ok(())
}

#[test]
fn a_folder_lists_the_stores_in_it() -> Result<()> {
    let directory = tempdir()?;
    std::fs::write(directory.path().join("notes.txt"), "")?;
    std::fs::create_dir_all(directory.path().join("other/log"))?;
    let objects = Flaky::default().objects;
    for (name, step) in [("b 50%", 2), ("a", 1)] {
        save_steps(&Store::open(directory.path().join(name))?, [step]);
        save_steps(&Store::from_object_store(objects.clone(), &format!("runs/{name}"))?, [step]);
    }
    for folder in [Store::open(&directory)?, Store::from_object_store(objects, "runs")?] {
        let mut found = Vec::new();
        for (name, store) in folder.stores_within()? {
            assert!(store.stores_within()?.is_empty());
            found.push((name, head_step(&store)?));
        }
        assert_eq!(found, [("a".into(), Some(1)), ("b 50%".into(), Some(2))]);
    }
    Ok(())
}
