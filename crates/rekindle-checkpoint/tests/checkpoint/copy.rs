//! A copy of a store is whole, or is what it was before.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;

use crate::support::*;

fn copy(from: &Store, to: &Store) -> rekindle_checkpoint::Result<Copied> {
    from.copy_to(to, &CopyOptions::new())
}

/// Saves each of `steps`, with metrics, and keeps the last two.
fn train(store: &Store, steps: impl IntoIterator<Item = u64>) -> Result<Vec<CheckpointInfo>> {
    let mut state = Recording::new();
    let mut run = writer(store).keep_last(2).resume(&mut state)?;
    steps.into_iter().map(|step| Ok(run.save(state.train_to(step))?)).collect()
}

#[track_caller]
fn assert_is_whole_at(store: &Store, step: u64) {
    assert_eq!(head_step(store).unwrap(), Some(step));
    assert_eq!(store.verify_all().unwrap().damage, []);
    assert_eq!(store.history(&Pick::Head).unwrap(), curve_up_to(step));
}

#[test]
fn a_copy_goes_from_any_kind_of_store_to_any_other_and_ends_on_the_same_files() -> Result<()> {
    let (first, last) = (tempdir()?, tempdir()?);
    let stores = [Store::open(&first)?, Store::memory(), Store::memory(), Store::open(&last)?];
    for steps in [1..=3, 4..=4, 5..=9] {
        train(&stores[0], steps.clone())?;
        if steps.contains(&3) {
            stores[0].pin(&Pick::Step(2))?;
        }
        for pair in stores.windows(2) {
            assert_eq!(copy(&pair[0], &pair[1])?.checkpoints, stores[0].list()?);
            assert_is_whole_at(&pair[1], *steps.end());
        }
        assert!(files(&first).into_values().eq(files(&last).into_values()));
    }
    train(&stores[3], [10])?;
    assert_is_whole_at(&stores[3], 10);
    Ok(())
}

#[test]
fn a_shard_of_many_chunks_and_parts_is_copied() -> Result<()> {
    let directory = tempdir()?;
    let stores = [Store::memory(), Store::open(&directory)?, Store::memory()];
    let mut model = Model::sized(5 << 20);
    writer(&stores[0]).resume(&mut model)?.save(model.go_to(1))?;
    for pair in stores.windows(2) {
        assert!(copy(&pair[0], &pair[1])?.bytes_written > 20 << 20);
    }
    assert_eq!(stores[2].verify_all()?.damage, []);
    Ok(())
}

#[test]
fn an_update_writes_only_what_is_new_and_never_to_the_source() -> Result<()> {
    let (source, backup) = (Flaky::default(), Flaky::default());
    train(&source.store(), [1, 2])?;
    assert_eq!(copy(&source.store(), &backup.store())?.files_written, 7);
    train(&source.store(), [3])?;
    let is_write = |call: &Call| !matches!(call.op, Op::Get | Op::List);
    source.on_call(move |call| is_write(call).then_some(Fault::Denied));
    // The weight, the manifest and a segment.
    assert_eq!(copy(&source.store(), &backup.store())?.files_written, 3);

    backup.on_call(move |call| is_write(call).then_some(Fault::Denied));
    assert_eq!(copy(&source.store(), &backup.store())?.files_written, 0);
    assert_eq!(copy(&source.store(), &source.store())?.files_written, 0);
    Ok(())
}

#[test]
fn another_run_and_a_copy_that_has_gone_on_are_refused_untouched() -> Result<()> {
    let (store, backup) = (Store::memory(), Flaky::default());
    train(&store, [1, 2, 3])?;
    let _ = copy(&store, &backup.store())?;
    let refuse = |source: &Store| {
        let before = backup.contents();
        fails(copy(source, &backup.store()), ErrorKind::InvalidInput, "copy to a new place");
        assert_eq!(backup.contents(), before);
    };
    for last_step in [1, 3, 6] {
        let other = Store::memory();
        train(&other, 1..=last_step)?;
        refuse(&other);
    }
    train(&backup.store(), [4])?;
    refuse(&store);
    train(&store, [4, 5, 6])?;
    refuse(&store);
    fails(copy(&Store::memory(), &backup.store()), ErrorKind::NotFound, "no checkpoint");
    Ok(())
}

#[test]
fn wherever_a_copy_is_interrupted_it_reads_as_before_or_after_and_can_be_finished() -> Result<()> {
    for is_update in [false, true] {
        let (store, earlier) = (Store::memory(), Flaky::default());
        train(&store, [1, 2])?;
        if is_update {
            let _ = copy(&store, &earlier.store())?;
        }
        train(&store, [3, 4, 5])?;
        let finished = Flaky::default();
        let _ = copy(&store, &finished.store())?;

        for allowed_writes in 0.. {
            let backup = Flaky::default();
            backup.replace_contents(&earlier.contents());
            let writes = AtomicUsize::new(0);
            backup.on_call(move |call| {
                let is_write = !matches!(call.op, Op::Get | Op::List);
                let count = writes.fetch_add(usize::from(is_write), Ordering::Relaxed);
                (is_write && count >= allowed_writes).then_some(Fault::Denied)
            });
            let was_interrupted = copy(&store, &backup.store()).is_err();
            backup.heal();
            if backup.contents() == finished.contents() {
                assert!(allowed_writes > 10 && !was_interrupted);
                break;
            }

            let is_marked = backup.keys("").contains(&"copy.json".to_owned());
            match (is_marked, is_update) {
                (true, true) => assert_is_whole_at(&backup.store(), 2),
                (true, false) => {
                    drop(fails(backup.store().list(), ErrorKind::Incomplete, "rekindle copy"))
                }
                (false, _) if allowed_writes == 0 => {
                    assert_eq!(backup.contents(), earlier.contents())
                }
                (false, _) => assert_is_whole_at(&backup.store(), 5),
            }
            if is_marked {
                assert_takes_no_writer_until_repaired(&backup, is_update)?;
            }
            let _ = copy(&store, &backup.store())?;
            assert_is_whole_at(&backup.store(), 5);
            assert_eq!(backup.contents(), finished.contents());
        }
    }
    Ok(())
}

fn assert_takes_no_writer_until_repaired(backup: &Flaky, has_checkpoint: bool) -> Result<()> {
    let spare = Flaky::default();
    spare.replace_contents(&backup.contents());
    let store = spare.store();
    fails(writer(&store).resume(&mut Recording::new()), ErrorKind::Incomplete, "rollback --repair");
    fails(store.prune(&[Keep::Last(1)]), ErrorKind::Incomplete, "rekindle copy");
    assert_eq!(spare.contents(), backup.contents());
    if has_checkpoint {
        assert!(store.repair(&Pick::Head)?.head.step >= 2);
        train(&store, [6])?;
        assert_is_whole_at(&store, 6);
    }
    Ok(())
}

#[test]
fn a_trainer_that_drops_checkpoints_at_any_moment_leaves_a_whole_copy() -> Result<()> {
    for busy_at in 0..24 {
        let source = Flaky::default();
        let mut state = Recording::new();
        let mut run = writer(&source.other().store()).keep_last(1).resume(&mut state)?;
        run.save(state.train_to(1))?;
        let trainer = Mutex::new((run, state, 0));
        source.on_call(move |_| {
            let (run, state, calls) = &mut *trainer.lock();
            if [busy_at, 2 * busy_at + 3].contains(calls) {
                run.save(state.train_to(state.model.step + 1)).unwrap();
            }
            *calls += 1;
            None
        });
        let backup = Store::memory();
        let copied = copy(&source.store(), &backup)?;
        assert_eq!(copied.damage, []);
        assert_is_whole_at(&backup, copied.checkpoints[0].step);
    }
    Ok(())
}

#[test]
fn a_copy_ends_although_the_trainer_is_quicker_than_the_destination() -> Result<()> {
    let directory = tempdir()?;
    for store in [Store::open(&directory)?, Store::memory()] {
        let mut state = Recording::new();
        let mut run = writer(&store).keep_last(1).resume(&mut state)?;
        run.save(state.train_to(1))?;
        let trainer = Arc::new(Mutex::new((run, state)));
        let backup = Flaky::default();
        backup.on_call(move |_| {
            let (run, state) = &mut *trainer.lock();
            run.save(state.train_to(state.model.step + 1)).unwrap();
            None
        });
        let copied = copy(&store, &backup.store())?;
        backup.heal();
        assert_is_whole_at(&backup.store(), copied.checkpoints[0].step);
    }
    Ok(())
}

#[test]
fn whichever_file_of_the_copy_is_damaged_the_next_copy_mends_it() -> Result<()> {
    let (store, directory) = (Store::memory(), tempdir()?);
    train(&store, [1, 2, 3])?;
    let backup = Store::open(&directory)?;
    let _ = copy(&store, &backup)?;
    let sound = files(&directory);
    for path in sound.keys().filter(|path| !path.ends_with("latest.json")) {
        flip_last_bit(path);
        let _ = copy(&store, &backup)?;
        assert!(files(&directory) == sound, "{path:?}");
        fs::remove_file(path)?;
        let _ = store.copy_to(&backup, &CopyOptions::new().quick())?;
        assert!(files(&directory) == sound, "{path:?}");
    }
    Ok(())
}

#[test]
fn a_quick_update_does_not_read_the_shards_of_earlier_copies() -> Result<()> {
    let (store, backup) = (Store::memory(), Flaky::default());
    let mut model = Model::sized(1 << 18);
    writer(&store).resume(&mut model)?.save(model.go_to(1))?;
    let quick = CopyOptions::new().quick();
    for (options, reads_all) in [(&quick, true), (&quick, false), (&CopyOptions::new(), true)] {
        backup.bytes_read.store(0, Ordering::Relaxed);
        let _ = store.copy_to(&backup.store(), options)?;
        assert_eq!(backup.bytes_read.load(Ordering::Relaxed) > 1 << 20, reads_all);
    }
    Ok(())
}

#[test]
fn a_damaged_head_does_not_replace_a_sound_copy() -> Result<()> {
    let (directory, client) = (tempdir()?, Flaky::default());
    let backup = client.store();
    let store = Store::open(&directory)?;
    train(&store, [1, 2])?;
    let _ = copy(&store, &backup)?;
    let saved = train(&store, [3, 4])?;
    flip_last_bit(&weight_shard(&directory, &saved[1]));
    let before = client.contents();
    fails(copy(&store, &backup), ErrorKind::Corrupt, "`model:weight`");
    assert_eq!(client.contents(), before);

    store.rollback(&Pick::Step(3))?;
    let damage = copy(&store, &backup)?.damage;
    assert_eq!(Vec::from_iter(damage.iter().flat_map(|d| &d.checkpoint_id)), [&saved[1].id]);
    assert_eq!(head_step(&backup)?, Some(3));
    Ok(())
}

#[test]
fn a_damaged_history_does_not_keep_the_weights_from_being_copied() -> Result<()> {
    let (directory, backup) = (tempdir()?, Store::memory());
    let store = Store::open(&directory)?;
    train(&store, [1])?;
    files(directory.path().join("history")).keys().for_each(|path| flip_last_bit(path));
    let damage = copy(&store, &backup)?.damage;
    assert!(damage.len() == 1 && damage[0].message.contains("history/"), "{damage:?}");
    assert_eq!(head_step(&backup)?, Some(1));
    Ok(())
}

#[test]
fn the_copy_keeps_its_segments_while_the_one_that_replaces_them_is_damaged() -> Result<()> {
    let (directory, backup) = (tempdir()?, Flaky::default());
    let store = Store::open(&directory)?;
    train(&store, 1..=3)?;
    let _ = copy(&store, &backup.store())?;
    let before = backup.keys("history");
    train(&store, 4..=35)?;
    let merged = files(directory.path().join("history")).into_keys().next().unwrap();
    flip_last_bit(&merged);
    assert_ne!(copy(&store, &backup.store())?.damage, []);
    // The trainer now marks it as lost.
    train(&store, [36, 37])?;
    assert_eq!(copy(&store, &backup.store())?.damage, []);
    assert!(before.iter().all(|key| backup.keys("history").contains(key)));

    flip_last_bit(&merged);
    let _ = copy(&store, &backup.store())?;
    assert_eq!(backup.store().history(&Pick::Head)?, curve_up_to(37));
    Ok(())
}

#[test]
fn damage_to_an_old_record_of_the_source_stops_no_copy() -> Result<()> {
    // The copy ends on record 3.
    for seq in 2..=5 {
        let (directory, backup) = (tempdir()?, Store::memory());
        let store = Store::open(&directory)?;
        train(&store, [1, 2])?;
        let _ = copy(&store, &backup)?;
        train(&store, [3, 4])?;
        fs::write(record_path(&directory, seq), "spoilt")?;
        let damage = copy(&store, &backup)?.damage;
        assert_eq!(damage.iter().any(|damage| damage.message.contains("--repair")), seq > 3);
        assert_eq!(head_step(&backup)?, Some(4));

        store.repair(&Pick::Head)?;
        for backup in [backup, Store::memory()] {
            assert_eq!(copy(&store, &backup)?.damage, []);
            assert_is_whole_at(&backup, 4);
        }
    }
    Ok(())
}

#[test]
fn tries_that_fail_on_a_full_disk_leave_no_more_and_more_behind() -> Result<()> {
    let (store, backup) = (Store::memory(), Flaky::default());
    train(&store, [1, 2])?;
    let _ = copy(&store, &backup.store())?;
    let before = backup.keys("checkpoints").len();
    backup.on_call(|call| {
        (call.op == Op::Put && call.key.ends_with("manifest.json")).then_some(Fault::Full)
    });
    for steps in [[3, 4], [5, 6], [7, 8]] {
        train(&store, steps)?;
        fails(copy(&store, &backup.store()), ErrorKind::Unavailable, "prune the source");
        assert_eq!(backup.keys("checkpoints").len(), before + 2);
    }
    Ok(())
}

#[test]
fn what_the_source_has_dropped_goes_from_the_copy_even_if_it_is_ahead() -> Result<()> {
    let (source, backup) = (Flaky::default(), Flaky::default());
    train(&source.store(), [1, 2])?;
    let _ = copy(&source.store(), &backup.store())?;
    source.store().rollback(&Pick::Step(1))?;
    source.store().drop_checkpoint(&Pick::Step(2))?;
    let _ = copy(&source.store(), &backup.store())?;
    assert_eq!(backup.contents(), source.contents());
    Ok(())
}

#[test]
fn a_folder_of_runs_is_not_made_a_store() -> Result<()> {
    let (store, folder) = (Store::memory(), tempdir()?);
    train(&store, [1])?;
    let _ = copy(&store, &Store::open(folder.path().join("first"))?)?;
    fails(copy(&store, &Store::open(&folder)?), ErrorKind::InvalidInput, "folder of runs");
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

#[test]
fn a_copy_of_a_store_onto_itself_leaves_a_save_in_flight_alone() -> Result<()> {
    let client = Flaky::default();
    let mut run = start(writer(&client.store()));
    run.save(&Model::at(1))?;
    let same = client.other().store();
    client.on_call(move |call| {
        if call.op == Op::Create {
            assert_eq!(copy(&same, &same).unwrap().files_written, 0);
        }
        None
    });
    run.save(&Model::at(2))?;
    assert_eq!(client.other().store().verify_all()?.damage, []);
    Ok(())
}
