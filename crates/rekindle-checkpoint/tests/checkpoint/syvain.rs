//! The calls of syvain-training-utils.

use std::sync::Arc;

use object_store::{Attribute, ObjectStoreExt, memory::InMemory};

use crate::support::*;

fn describe(label: &str, global_step: u64) -> ResumeCheckpoint {
    ResumeCheckpoint::new(
        "test",
        "run-1",
        label,
        TrainingLoopState { global_step, curriculum_stage: 2, curriculum_step: 3 },
    )
}

#[test]
fn a_checkpoint_in_a_local_directory_comes_back_with_its_description() -> Result<()> {
    let parent = tempdir()?;
    let (store, mut model) = (Store::create(parent.path().join("new"))?, Model::blank());
    assert_eq!(load_training_checkpoint_if_available(&store, "test", &mut model)?, None);
    assert_eq!(CheckpointManifest::read(&store)?, None);

    let key = save_model_checkpoint(&store, &describe("../best", 7), &Model::at(7))?;
    assert!(parent.path().join("new").join(&key).is_file());
    assert_eq!(CheckpointManifest::read(&store)?.unwrap().checkpoint_key, key);
    fails(
        load_training_checkpoint_if_available(&store, "other", &mut model),
        ErrorKind::Mismatch,
        "experiment",
    );
    assert_eq!(values(&model.weight), [0.; 4]);
    assert_eq!(
        load_training_checkpoint_if_available(&store, "test", &mut model)?,
        Some(describe("../best", 7))
    );
    assert_eq!(model.whole_step(), 7);

    save_steps(&store, [8]);
    assert_eq!(
        load_training_checkpoint_if_available(&store, "test", &mut model)?.unwrap().global_step,
        8
    );
    Ok(())
}

#[test]
fn a_reused_label_overwrites_nothing() -> Result<()> {
    let (store, mut model) = (Store::memory(), Model::blank());
    save_model_checkpoint(&store, &describe("latest", 1), &Model::at(1))?;
    let first = store.head()?.unwrap();
    save_model_checkpoint(&store, &describe("latest", 2), &Model::at(2))?;
    first.restore(&mut model)?;
    assert_eq!((model.whole_step(), head_step(&store)?), (1, Some(2)));
    Ok(())
}

#[test]
fn an_older_process_is_refused_whether_or_not_it_has_saved_before() -> Result<()> {
    let client = Flaky::default();
    let [saved_before, silent_so_far, newer] = [(); 3].map(|()| client.store());
    save_model_checkpoint(&saved_before, &describe("a", 1), &Model::at(1))?;
    save_model_checkpoint(&newer, &describe("b", 10), &Model::at(10))?;
    for older in [saved_before, silent_so_far] {
        fails(
            save_model_checkpoint(&older, &describe("c", 2), &Model::at(2)),
            ErrorKind::Fenced,
            "flaky",
        );
    }
    save_model_checkpoint(&newer, &describe("d", 11), &Model::at(11))?;
    fails(
        save_model_checkpoint(&newer, &describe("", 12), &Model::at(12)),
        ErrorKind::InvalidInput,
        "checkpoint_label",
    );
    Ok(())
}

#[test]
fn slashes_around_the_base_do_not_matter_and_content_types_are_set() -> Result<()> {
    let objects = Arc::new(InMemory::new());
    let key = save_model_checkpoint(
        &Store::from_object_store(objects.clone(), "/a/b/")?,
        &describe("x", 1),
        &Model::at(1),
    )?;
    assert_eq!(head_step(&Store::from_object_store(objects.clone(), "a/b")?)?, Some(1));
    let manifest = pollster::block_on(objects.get(&format!("a/b/{key}").into()))?;
    assert_eq!(manifest.attributes.get(&Attribute::ContentType), Some(&"application/json".into()));
    fails(Store::from_object_store(objects, "a/../b"), ErrorKind::InvalidInput, "base path");
    Ok(())
}

#[test]
fn a_reader_only_reads() -> Result<()> {
    let client = Flaky::default();
    save_steps(&client.store(), [1]);
    client.on_call(|call| {
        assert!(matches!(call.op, Op::Get | Op::List), "{call:?}");
        None
    });
    assert!(
        load_training_checkpoint_if_available(&client.store(), "test", &mut Model::blank())?
            .is_some()
    );
    Ok(())
}
