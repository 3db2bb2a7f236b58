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
        assert!(repaired.checkpoints[0].pinned);
        assert_eq!(repaired.pinned_in_doubt.is_empty(), !is_lost(&5));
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

#[test]
fn whichever_record_is_damaged_a_repair_loses_no_pin_and_no_label() -> Result<()> {
    record_warnings();
    // A claim and 30 commits, a pin, two commits, a label, and two commits.
    const LAST_RECORD: u64 = 37;
    for end in 32..=LAST_RECORD {
        for damaged in 31..=end {
            let directory = tempdir()?;
            let store = Store::open(&directory)?;
            // So many that most records have no full list.
            let mut run = start(writer(&store).keep_last(25));
            for seq in 2..=end {
                match seq {
                    32 => drop(store.pin(&Pick::Step(10))?),
                    35 => drop(store.label(&Pick::Step(11), Some("mine"))?),
                    _ => drop(run.save(&Model::at(seq))?),
                }
            }
            fs::write(record_path(&directory, damaged), "spoilt")?;
            let repaired = store.repair(&Pick::Head)?;
            let is_mark_lost = damaged == end && [32, 35].contains(&end);
            assert_eq!(!repaired.pinned_in_doubt.is_empty(), is_mark_lost, "{damaged} of {end}");
            let path = record_path(&directory, damaged).display().to_string();
            assert_eq!(warnings_with(&[&path, "now pinned"]), usize::from(is_mark_lost));

            store.prune_with(&[Keep::Last(1)], &PruneOptions::new().force())?;
            let kept = steps(store.list()?);
            assert!(kept.contains(&10) && kept.contains(&11) == (end >= 32 + 3 || is_mark_lost));
        }
    }
    Ok(())
}

#[test]
fn a_name_that_fits_several_checkpoints_is_refused_where_that_could_cost_one() -> Result<()> {
    let store = Store::memory();
    let abandoned = save_steps(&store, [20, 40]).remove(1);
    store.rollback(&Pick::Step(20))?;
    let live = save_steps(&store, [40, 50]).remove(0);

    let forty = Pick::Step(40);
    let error = fails(store.drop_checkpoint(&forty), ErrorKind::InvalidInput, &live.id);
    assert!(error.to_string().contains(&format!("{} (abandoned)", abandoned.id)), "{error}");
    fails(store.rollback(&forty), ErrorKind::InvalidInput, "ambiguous");

    store.pin(&Pick::Id(abandoned.id.clone()))?;
    assert_eq!(store.pin(&forty)?.id, live.id);
    fails(store.unpin(&forty), ErrorKind::InvalidInput, "ambiguous");
    store.unpin(&Pick::Id(live.id.clone()))?;
    assert_eq!(store.unpin(&forty)?.id, abandoned.id);

    store.drop_checkpoint(&Pick::Id(abandoned.id))?;
    assert_eq!(store.drop_checkpoint(&forty)?.id, live.id);
    Ok(())
}

#[test]
fn prune_and_drop_work_on_a_disk_with_no_byte_free() -> Result<()> {
    for by_name in [false, true] {
        let client = Flaky::default();
        let store = client.store();
        save_steps(&store, [1, 2, 3]);
        let objects = client.other();
        let capacity = objects.keys("checkpoints").len();
        client.on_call(move |call| {
            let is_write = matches!(call.op, Op::Create | Op::Put);
            (is_write && objects.keys("checkpoints").len() >= capacity).then_some(Fault::Full)
        });
        fails(writer(&store).resume(&mut Model::blank()), ErrorKind::Unavailable, "disk is full");

        if by_name {
            store.drop_checkpoint(&Pick::Step(1))?;
        } else {
            store.prune(&[Keep::Last(1)])?;
        }
        assert_eq!(steps(store.list()?), if by_name { vec![2, 3] } else { vec![3] });
        assert_eq!(store.verify_all()?.damage, []);
    }
    Ok(())
}
