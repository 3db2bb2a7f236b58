//! Stores whose files somebody has deleted, damaged, replaced or half copied.

use std::{fs, path::Path, sync::Once, time::Duration};

use crate::support::*;

fn copy(from: &Path, to: &Path, part: &str) -> Result<()> {
    for (path, bytes) in files(from) {
        let relative = path.strip_prefix(from)?;
        if relative.starts_with(part) {
            let target = to.join(relative);
            fs::create_dir_all(target.parent().unwrap())?;
            fs::write(target, bytes)?;
        }
    }
    Ok(())
}

#[test]
fn prune_drops_nothing_while_anything_that_it_would_keep_is_damaged() -> Result<()> {
    let remove = |file: &Path| fs::remove_file(file).unwrap();
    for spoil in [remove, flip_last_bit] {
        for (damaged, kept) in [(2, 1), (1, 2)] {
            let directory = tempdir()?;
            let store = Store::open(&directory)?;
            let saved = save_steps(&store, [1, 2, 3]);
            spoil(&weight_shard(&directory, &saved[damaged]));

            let before = files(&directory);
            fails(store.prune(&[Keep::Last(kept)]), ErrorKind::Corrupt, "nothing was dropped");
            assert_eq!(files(&directory), before);
        }
    }
    Ok(())
}

#[test]
fn prune_may_drop_what_is_damaged() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let saved = save_steps(&store, [1, 2, 3]);
    flip_last_bit(&weight_shard(&directory, &saved[1]));
    assert_eq!(steps(store.prune(&[Keep::Last(1)])?), [1, 2]);
    assert_eq!(store.verify_all()?.damage, []);
    Ok(())
}

#[test]
fn a_reused_shard_that_is_gone_or_cut_is_written_again() -> Result<()> {
    record_warnings();
    let remove = |old: &Path| fs::remove_dir_all(old).unwrap();
    let cut = |old: &Path| fs::write(old.join("model-r0000-01.safetensors"), "cut").unwrap();
    for spoil in [remove, cut] {
        let directory = tempdir()?;
        let store = Store::open(&directory)?;
        let mut run = start(writer(&store).keep_last(2));
        let first = run.save(&Model::at(1))?;
        run.save(&Model::at(2))?;
        run.save(&Model::at(3))?;
        assert_eq!(steps(store.list()?), [2, 3]);

        spoil(&directory_of(&directory, &first));
        run.save(&Model::at(4))?;
        assert_eq!(head_step(&store)?, Some(4));
        assert_eq!(warnings_with(&[&first.id, "written again"]), 1);
    }
    Ok(())
}

#[test]
fn finish_saves_again_if_the_head_has_lost_a_file() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let mut run = start(writer(&store));
    let head = run.save(&Model::at(1))?;
    fs::remove_file(weight_shard(&directory, &head))?;
    assert!(run.finish(&Model::at(1))?.is_some());
    assert_eq!(head_step(&store)?, Some(1));
    Ok(())
}

#[test]
fn a_writer_whose_store_was_made_anew_is_fenced_and_touches_nothing() -> Result<()> {
    // The new log may be shorter than the old one, as long, or longer.
    for old_saves in 0..3 {
        for new_saves in 0..4 {
            let parent = tempdir()?;
            let path = parent.path().join("store");
            let store = Store::open(&path)?;
            let mut paused = start(writer(&store).keep_last(1));
            for step in 1..=old_saves {
                paused.save(&Model::at(step))?;
            }
            fs::remove_dir_all(&path)?;
            save_steps(&store, 101..101 + new_saves);

            let before = files(&path);
            fails(paused.save(&Model::at(9)), ErrorKind::Fenced, "deleted or replaced");
            fails(paused.finish(&Model::at(9)), ErrorKind::Fenced, "deleted or replaced");
            assert_eq!(files(&path), before, "after {old_saves} and {new_saves} saves");
        }
    }
    Ok(())
}

#[test]
fn every_rank_is_fenced_by_a_store_that_was_made_anew() -> Result<()> {
    let parent = tempdir()?;
    let path = parent.path().join("store");
    let store = Store::open(&path)?;
    let all_saved = std::sync::Barrier::new(3);
    let replace = Once::new();
    job(3, |_, ranks| {
        let ranks = ranks.timeout(Duration::from_secs(60));
        let checkpointer = writer(&store).keep_last(1);
        let mut run = checkpointer.resume_with_ranks(ranks, &mut Model::blank()).unwrap();
        run.save(&Model::at(1)).unwrap();
        all_saved.wait();
        replace.call_once(|| {
            fs::remove_dir_all(&path).unwrap();
            save_steps(&store, [101]);
        });
        fails(run.save(&Model::at(2)), ErrorKind::Fenced, "deleted or replaced");
    });
    assert_eq!(head_step(&store)?, Some(101));
    assert_eq!(store.verify_all()?.damage, []);
    Ok(())
}

#[test]
fn part_of_a_store_is_not_taken_for_a_new_one() -> Result<()> {
    let parent = tempdir()?;
    let path = parent.path().join("exp");
    let saved = save_steps(&Store::open(&path)?, [1, 2]);
    let before = files(&parent);
    for (typed, advice) in [
        (parent.path().join("exp@2"), "rekindle rollback"),
        (path.join("checkpoints"), "`checkpoints` directory"),
        (path.join("log"), "`log` directory"),
        (directory_of(&path, &saved[1]), "one checkpoint's directory"),
    ] {
        let resumed = Checkpointer::open(&typed, "test")?.resume(&mut Model::blank());
        let error = fails(resumed, ErrorKind::InvalidInput, advice);
        assert!(error.to_string().contains(&format!("{}", path.display())), "{error}");
    }
    assert_eq!(files(&parent), before);
    assert!(!parent.path().join("exp@2").exists());
    Ok(())
}

#[test]
fn a_store_that_exists_under_a_misleading_name_opens() -> Result<()> {
    let parent = tempdir()?;
    save_steps(&Store::open(parent.path().join("exp@2"))?, [7]);
    save_steps(&Store::open(parent.path().join("exp"))?, [1, 2]);
    save_steps(&Store::open(parent.path().join("checkpoints"))?, [8]);
    save_steps(&Store::open(parent.path().join("exp@3/"))?, [9]);
    for (name, step) in [("exp@2", 7), ("checkpoints", 8), ("exp@3", 9)] {
        let run = start(Checkpointer::open(parent.path().join(name), "test")?);
        assert_eq!(run.resumed().unwrap().checkpoint.step, step);
    }
    Ok(())
}

#[test]
fn verify_all_reads_every_log_record() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    save_steps(&store, [1, 2, 3]);
    fs::write(record_path(&directory, 2), "")?;
    let damage = store.verify_all()?.damage;
    assert_eq!(damage.len(), 1);
    assert!(damage[0].message.contains("00000000000000000002.json"), "{damage:?}");
    Ok(())
}

#[test]
fn a_second_copy_that_stops_early_is_refused_if_the_pointer_went_first() -> Result<()> {
    record_warnings();
    let original = tempdir()?;
    let backup = tempdir()?;
    let mut run = start(writer(&Store::open(&original)?));
    run.save(&Model::at(1))?;
    copy(original.path(), backup.path(), "")?;
    let newest = run.save(&Model::at(2))?;
    let store = Store::open(&backup)?;

    // These are the very files that a save leaves if it is killed just before its commit.
    copy(original.path(), backup.path(), "checkpoints")?;
    assert_eq!(store.verify(&Pick::Head)?.damage, []);
    assert_eq!(warnings_with(&[&newest.id, "a copy that has not finished"]), 1);

    copy(original.path(), backup.path(), "latest.json")?;
    let before = files(&backup);
    fails(writer(&store).resume(&mut Model::blank()), ErrorKind::Incomplete, "finish copying");
    assert_eq!(files(&backup), before);
    Ok(())
}

#[test]
fn repair_passes_over_a_save_that_is_neither_committed_nor_whole() -> Result<()> {
    let (directory, ahead) = (tempdir()?, tempdir()?);
    let mut run = start(writer(&Store::open(&ahead)?));
    run.save(&Model::at(1))?;
    copy(ahead.path(), directory.path(), "")?;
    // This is what a kill just before the commit leaves.
    let killed = run.save(&Model::at(2))?;
    copy(ahead.path(), directory.path(), "checkpoints")?;
    fs::remove_file(weight_shard(&directory, &killed))?;

    let store = Store::open(&directory)?;
    assert_eq!(steps(store.repair(&Pick::Head)?.checkpoints), [1]);
    assert_eq!(head_step(&store)?, Some(1));
    Ok(())
}
