//! Stores that another tool has copied into: over an older backup, or only in part.

use std::{fs, path::Path};

use crate::support::*;

/// Which files a tool overwrites, by their paths within the store.
type Overwrites = fn(&Path) -> bool;

const TOOLS: [Overwrites; 3] = [|_| true, |_| false, |path| path.ends_with("latest.json")];

fn copy_over(from: &Path, to: &Path, overwrites: Overwrites) {
    for (path, bytes) in files(from) {
        let within = path.strip_prefix(from).unwrap();
        let target = to.join(within);
        if !target.exists() || overwrites(within) {
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            fs::write(target, bytes).unwrap();
        }
    }
}

fn train(directory: &Path, steps: impl IntoIterator<Item = u64>) -> Result<()> {
    let mut run = writer(&Store::open(directory)?).keep_last(2).resume(&mut Model::blank())?;
    for step in steps {
        run.save(&Model::at(step))?;
    }
    Ok(())
}

#[test]
fn two_runs_in_one_store_are_found_and_nothing_of_either_is_deleted() -> Result<()> {
    for shares_its_start in [false, true] {
        for (old_saves, new_saves) in [(6, 3), (3, 6), (4, 4)] {
            for overwrites in TOOLS {
                let (run, backup) = (tempdir()?, tempdir()?);
                if shares_its_start {
                    train(run.path(), [1, 2])?;
                    copy_over(run.path(), backup.path(), overwrites);
                }
                train(backup.path(), (11..).take(old_saves))?;
                train(run.path(), (21..).take(new_saves))?;
                copy_over(run.path(), backup.path(), overwrites);

                let mixed = Store::open(&backup)?;
                let damage = mixed.verify_all()?.damage;
                assert!(damage.iter().any(|damage| damage.message.contains("over another")));
                let before = files(backup.path().join("checkpoints"));
                let _ = mixed.prune(&[]);
                let _ = writer(&mixed)
                    .resume(&mut Model::blank())
                    .map(|mut run| run.finish(&Model::at(99)));
                let after = files(backup.path().join("checkpoints"));
                let lost = Vec::from_iter(before.keys().filter(|path| !after.contains_key(*path)));
                assert!(lost.is_empty(), "{old_saves} and {new_saves} saves: {lost:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_repair_keeps_the_two_runs_apart() -> Result<()> {
    let (run, backup) = (tempdir()?, tempdir()?);
    train(backup.path(), 11..=16)?;
    train(run.path(), 1..=3)?;
    copy_over(run.path(), backup.path(), |_| true);
    let mixed = Store::open(&backup)?;
    fails(mixed.head(), ErrorKind::Corrupt, "mixes two runs");
    fails(mixed.prune(&[]), ErrorKind::Corrupt, "mixes two runs");

    mixed.repair(&Pick::Step(3))?;
    let abandoned = mixed.list()?.into_iter().filter(|info| info.abandoned);
    assert_eq!(steps(abandoned.collect()), [15, 16]);
    assert_eq!(mixed.verify_all()?.damage, []);
    Ok(())
}

#[test]
fn a_checkpoint_whose_record_was_not_copied_stays_until_the_run_is_as_far() -> Result<()> {
    let (run, backup) = (tempdir()?, tempdir()?);
    let mut trainer = start(writer(&Store::open(&run)?));
    trainer.save(&Model::at(10))?;
    copy_over(run.path(), backup.path(), |_| true);
    let newest = trainer.save(&Model::at(50))?;
    copy_over(&run.path().join("checkpoints"), &backup.path().join("checkpoints"), |_| true);

    train(backup.path(), [20, 30])?;
    let store = Store::open(&backup)?;
    store.prune(&[Keep::Last(1)])?;
    train(backup.path(), [49])?;
    let rescued = tempdir()?;
    copy_over(backup.path(), rescued.path(), |_| true);
    Store::open(&rescued)?.repair(&Pick::Step(50))?;
    assert_eq!(head_step(&Store::open(&rescued)?)?, Some(50));

    train(backup.path(), [50])?;
    assert!(!directory_of(&backup, &newest).exists());
    Ok(())
}

#[test]
fn an_unreadable_manifest_holds_back_only_the_files_from_before_it() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    train(directory.path(), [1, 2])?;
    let pinned = store.pin(&Pick::Step(2))?;
    let manifest = directory_of(&directory, &pinned).join("manifest.json");
    let sound = fs::read(&manifest)?;
    train(directory.path(), [3])?;
    fs::write(&manifest, "spoilt")?;

    train(directory.path(), 4..=50)?;
    assert_eq!(steps(store.list()?), [2, 49, 50]);
    assert!(fs::read_dir(directory.path().join("checkpoints"))?.count() <= 4);
    fs::write(&manifest, sound)?;
    assert_eq!(store.verify_all()?.damage, []);
    Ok(())
}
