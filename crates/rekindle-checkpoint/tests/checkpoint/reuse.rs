//! A tensor that has not changed is pointed to, and not written again.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
};

use crate::support::*;

const LAYER: usize = 1 << 16;

/// Twenty layers, of which only the last trains.
struct Layers(Vec<Var>, Role);

impl Stateful for Layers {
    fn state(&self) -> state::Result<State> {
        Ok(self.0.iter().enumerate().fold(State::new(), |state, (index, layer)| {
            let role = if index == 19 { Role::Trainable } else { self.1 };
            state.tensor(format!("layer.{index}"), layer, role)
        }))
    }

    fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
        Ok(())
    }
}

fn layers(role: Role, factor: f32) -> Result<Layers> {
    let layer = |index| Var::from_vec(vec![factor * index as f32; LAYER], LAYER, CPU);
    Ok(Layers((1..=20).map(layer).collect::<Result<_, _>>()?, role))
}

fn size(directory: &Path) -> usize {
    files(directory).values().map(Vec::len).sum()
}

#[test]
fn with_95_percent_unchanged_a_save_writes_little_more_than_what_changed() -> Result<()> {
    // Unchanged weights are found by their content, so they need not be declared frozen.
    for role in [Role::Frozen, Role::Trainable] {
        let (directory, mut model) = (tempdir()?, layers(role, 1.)?);
        let store = Store::open(&directory)?;
        writer(&store).resume(&mut model)?.save(&model)?;
        let mut run = writer(&store).resume(&mut model)?;
        model.0[19].set(&model.0[19].neg()?)?;
        let before = size(directory.path());
        run.save(&model)?;
        let (written, changed) = (size(directory.path()) - before, LAYER * size_of::<f32>());
        assert!((changed..changed + changed / 10).contains(&written), "{written} for {changed}");

        store.prune(&[Keep::Last(1)])?;
        let mut restored = layers(role, 0.)?;
        store.head()?.unwrap().restore(&mut restored)?;
        assert_eq!(state::fingerprint(&restored)?, state::fingerprint(&model)?);
    }
    Ok(())
}

#[test]
fn a_full_rewrite_needs_no_older_file() -> Result<()> {
    let (directory, mut model) = (tempdir()?, layers(Role::Frozen, 1.)?);
    let store = Store::open(&directory)?;
    let mut run = writer(&store).resume(&mut model)?;
    let first = run.save(&model)?;
    run.save_with(&model, &SaveOptions::new().full_rewrite())?;
    fs::remove_dir_all(directory.path().join("checkpoints").join(first.id))?;
    assert_eq!(store.verify(&Pick::Head)?.damage, []);
    Ok(())
}

/// The shard of a [`Model`]'s frozen tensor, in the directory of its first checkpoint.
fn frozen_shard(store: impl AsRef<Path>, first: &CheckpointInfo) -> PathBuf {
    directory_of(store, first).join("model-r0000-01.safetensors")
}

#[test]
fn a_save_mends_a_damaged_frozen_shard_for_every_checkpoint() -> Result<()> {
    record_warnings();
    // One byte is in the header, and one in the tensor.
    for from_end in [60, 1] {
        let directory = tempdir()?;
        let store = Store::open(&directory)?;
        let mut run = start(writer(&store));
        let shard = frozen_shard(&directory, &run.save(&Model::at(1))?);
        run.save(&Model::at(2))?;
        let sound = fs::read(&shard)?;
        let mut damaged = sound.clone();
        damaged[sound.len() - from_end] ^= 1;
        fs::write(&shard, damaged)?;
        assert_eq!(store.verify_all()?.damage.len(), 2);

        run.save(&Model::at(3))?;
        assert_eq!(fs::read(&shard)?, sound);
        assert_eq!(store.verify_all()?.damage, []);
        assert_eq!(warnings_with(&[&shard.display().to_string(), "written again from memory"]), 1);
    }
    Ok(())
}

#[test]
fn finish_mends_damage_that_came_after_the_last_save() -> Result<()> {
    for last_step in [1, 2] {
        let directory = tempdir()?;
        let store = Store::open(&directory)?;
        let mut run = start(writer(&store));
        let shard = frozen_shard(&directory, &run.save(&Model::at(1))?);
        if last_step == 2 {
            run.save(&Model::at(2))?;
        }
        flip_last_bit(&shard);
        assert!(run.finish(&Model::at(last_step))?.is_none());
        assert_eq!(store.verify_all()?.damage, []);
    }
    Ok(())
}

#[test]
fn a_damaged_shard_that_memory_holds_only_part_of_is_left_for_a_new_one() -> Result<()> {
    for is_found_by_finish in [false, true] {
        // All the layers share a shard, and the last of them changes.
        let (directory, mut model) = (tempdir()?, layers(Role::Trainable, 1.)?);
        let store = Store::open(&directory)?;
        let mut run = writer(&store).resume(&mut model)?;
        let shard = weight_shard(&directory, &run.save(&model)?);
        model.0[19].set(&model.0[19].neg()?)?;
        if is_found_by_finish {
            run.save(&model)?;
        }
        let mut bytes = fs::read(&shard)?;
        bytes[LAYER] ^= 1;
        fs::write(&shard, bytes)?;

        let head = run.finish(&model)?.unwrap();
        assert_eq!(store.verify(&Pick::Id(head.id))?.damage, []);
        let mut restored = layers(Role::Trainable, 0.)?;
        store.head()?.unwrap().restore(&mut restored)?;
        assert_eq!(state::fingerprint(&restored)?, state::fingerprint(&model)?);
    }
    Ok(())
}

#[test]
fn each_save_reads_back_a_bounded_share_and_the_next_goes_on_from_there() -> Result<()> {
    const MIB: u64 = 1 << 20;
    // 95 MiB are frozen, and 5 MiB train.
    let layer = |index| Var::from_vec(vec![index as f32; 5 << 18], 5 << 18, CPU);
    let mut model = Layers((1..=20).map(layer).collect::<Result<_, _>>()?, Role::Frozen);
    let client = Flaky::default();
    let store = client.store();
    let mut run = writer(&store).resume(&mut model)?;
    run.save(&model)?;
    let mut objects = client.contents();
    let (_, frozen) = objects.iter_mut().max_by_key(|(_, bytes)| bytes.len()).unwrap();
    let mut damaged = frozen.to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    *frozen = damaged.into();
    client.replace_contents(&objects);

    for is_mended in [false, true] {
        model.0[19].set(&(model.0[19].as_tensor() + 100.)?)?;
        client.bytes_read.store(0, Ordering::Relaxed);
        run.save(&model)?;
        let read = client.bytes_read.load(Ordering::Relaxed);
        assert!((60 * MIB..=64 * MIB).contains(&read), "{read}");
        assert_eq!(store.verify(&Pick::Head)?.damage.is_empty(), is_mended);
    }
    Ok(())
}
