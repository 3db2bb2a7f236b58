//! Picking, pinning, pruning, rolling back and repairing.

use std::{fs, path::Path, sync::Once};

use crate::support::*;

fn spoil(directory: &Path, info: &CheckpointInfo, file: &str) -> Result<()> {
    Ok(fs::write(directory.join("checkpoints").join(&info.id).join(file), "spoilt")?)
}

#[test]
fn a_checkpoint_is_picked_by_step_label_or_id() -> Result<()> {
    let store = Store::memory();
    let mut run = start(writer(&store));
    let saved = [(5, "warm"), (7, "5"), (5, "head"), (9, "last")].map(|(step, label)| {
        run.save_with(&Model::at(step), &SaveOptions::new().label(label)).unwrap()
    });
    let picks =
        [("head", 3), ("5", 2), ("warm", 0), ("label:5", 1), ("label:head", 2), (&saved[0].id, 0)];
    for (text, index) in picks {
        let pick: Pick = text.parse()?;
        assert_eq!(
            (store.checkpoint(&pick)?.info(), pick.to_string().parse()?),
            (&saved[index], pick)
        );
    }
    fails(store.checkpoint(&Pick::Step(6)), ErrorKind::NotFound, "[5, 7, 5, 9]");
    Ok(())
}

#[test]
fn a_store_with_no_checkpoint_is_left_untouched() -> Result<()> {
    let parent = tempdir()?;
    for (path, kind) in [("", ErrorKind::NotFound), ("typo", ErrorKind::Unavailable)] {
        let store = Store::open(parent.path().join(path))?;
        fails(store.pin(&Pick::Head), kind, "location");
        fails(store.prune(&[]), kind, "location");
        fails(store.rollback(&Pick::Head), kind, "location");
        fails(store.verify_all(), kind, "location");
        assert!(store.repair(&Pick::Head).is_err());
    }
    assert_eq!(parent.path().read_dir()?.count(), 0);
    Ok(())
}

#[test]
fn prune_keeps_what_any_rule_a_pin_or_the_head_keeps() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let mut run = start(writer(&store));
    for (step, loss) in (1..).zip([9, 1, 8, 7, 6, 5, 4]) {
        run.save_with(&Model::at(step), &SaveOptions::new().metric("loss", loss))?;
    }
    assert!(store.pin(&Pick::Step(3))?.pinned);
    let (keep, before) = ([Keep::Lowest(1, "loss".into()), Keep::EverySteps(5)], files(&directory));
    fails(store.prune(&[Keep::Lowest(1, "los".into())]), ErrorKind::InvalidInput, "\"los\"");
    fails(store.prune(&[Keep::Last(0)]), ErrorKind::InvalidInput, "1 or more");
    assert_eq!((steps(store.would_prune(&keep)?), files(&directory)), (vec![1, 4, 6], before));
    assert_eq!(
        (steps(store.prune(&keep)?), steps(store.list()?)),
        (vec![1, 4, 6], vec![2, 3, 5, 7])
    );
    assert!(!store.unpin(&Pick::Step(3))?.pinned);
    assert_eq!(steps(store.prune(&keep)?), [3]);
    assert_eq!(store.verify_all()?.damage, [], "the frozen shard of step 1 is still needed");
    Ok(())
}

#[test]
fn a_pin_and_a_commit_that_race_each_decide_again() -> Result<()> {
    // The pin lands just before the commit that would have dropped its checkpoint.
    let client = Flaky::default();
    let (other, once) = (client.other().store(), Once::new());
    let mut run = start(writer(&client.store()).keep_last(1));
    run.save(&Model::at(1))?;
    client.on_call(move |call| {
        (call.op == Op::Create)
            .then(|| once.call_once(|| drop(other.pin(&Pick::Step(1)).unwrap())));
        None
    });
    run.save(&Model::at(2))?;
    assert_eq!(steps(client.store().list()?), [1, 2]);

    // And the other way round.
    let (pinner, run, once) = (client.other(), parking_lot::Mutex::new(run), Once::new());
    pinner.on_call(move |call| {
        (call.op == Op::Create)
            .then(|| once.call_once(|| drop(run.lock().save(&Model::at(3)).unwrap())));
        None
    });
    fails(pinner.store().pin(&Pick::Step(2)), ErrorKind::Expired, "dropped");
    assert_eq!(steps(client.store().list()?), [1, 3]);
    Ok(())
}

#[test]
fn a_rollback_goes_only_to_what_is_sound_and_marks_a_damaged_head() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let saved = save_steps(&store, [1, 2, 3]);
    spoil(directory.path(), &saved[1], "model-r0000-00.safetensors")?;
    spoil(directory.path(), &saved[2], "manifest.json")?;
    let before = files(&directory);
    fails(store.rollback(&Pick::Step(2)), ErrorKind::Corrupt, "model-r0000-00");
    assert_eq!(files(&directory), before);

    store.rollback(&Pick::Step(1))?;
    let marks = Vec::from_iter(store.list()?.iter().map(|info| (info.step, info.damaged)));
    assert_eq!((marks, head_step(&store)?), (vec![(2, false), (3, true), (1, false)], Some(1)));
    Ok(())
}

#[test]
fn repair_goes_on_from_any_loss_of_records_and_deletes_nothing() -> Result<()> {
    // The records are a claim, three commits and a pin.
    for lost in 1..32 {
        let directory = tempdir()?;
        let store = Store::open(&directory)?;
        save_steps(&store, [1, 2, 3]);
        store.pin(&Pick::Step(1))?;
        let is_lost = |seq: &u64| lost >> (seq - 1) & 1 == 1;
        (1..=5)
            .filter(is_lost)
            .try_for_each(|seq| fs::remove_file(record_path(&directory, seq)))?;
        assert!(!store.verify(&Pick::Head)?.damage.is_empty());

        let before = files(directory.path().join("checkpoints"));
        let repaired = store.repair(&Pick::Head)?;
        assert_eq!(repaired.checkpoints[0].pinned, !is_lost(&5));
        assert_eq!((steps(repaired.checkpoints), repaired.damage), (vec![1, 2, 3], vec![]));
        assert_eq!(files(directory.path().join("checkpoints")), before);
        assert_eq!(start(writer(&store)).resumed().unwrap().checkpoint.step, 3);
        assert_eq!(store.verify_all()?.damage, []);
    }
    Ok(())
}

#[test]
fn repair_honours_a_rollback_passes_over_damage_and_needs_something_sound() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let saved = save_steps(&store, [1, 2, 3]);
    store.rollback(&Pick::Step(2))?;
    assert_eq!(store.repair(&Pick::Head)?.head.step, 2);
    assert_eq!(store.repair(&Pick::Step(3))?.head.step, 3);

    spoil(directory.path(), &saved[2], "model-r0000-00.safetensors")?;
    let repaired = store.repair(&Pick::Head)?;
    assert_eq!((repaired.head.step, repaired.damage.len()), (2, 1));
    assert!(repaired.checkpoints[0].damaged);

    spoil(directory.path(), &saved[0], "model-r0000-01.safetensors")?;
    let before = files(&directory);
    fails(store.repair(&Pick::Head), ErrorKind::Corrupt, "no sound checkpoint");
    assert_eq!(files(&directory), before);
    Ok(())
}
