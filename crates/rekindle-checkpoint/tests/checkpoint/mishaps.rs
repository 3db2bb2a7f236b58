//! Saves, commands and restarts at random, while somebody deletes, damages and recreates files.
//!
//! One rule holds throughout: a save that returned `Ok` can be restored unless it was touched
//! afterwards, and no command deletes the last sound checkpoint.

use std::{collections::BTreeSet, fs, path::PathBuf};

use crate::support::*;

struct World {
    rng: fastrand::Rng,
    path: PathBuf,
    store: Store,
    /// Writers that were paused or fenced stay here, and go on saving.
    runs: Vec<Run>,
    last_step: u64,
    tally: Tally,
}

/// Shows that the seeds reach the cases that matter.
#[derive(Debug, Default)]
struct Tally {
    saves: usize,
    fences: usize,
    refused_prunes: usize,
    prunes: usize,
    drops: usize,
}

impl World {
    fn act(&mut self) {
        match self.rng.u8(..20) {
            0..=7 => self.save(),
            8..=10 => self.restart(),
            11..=14 => self.run_a_command(),
            15..=18 => self.spoil_something(),
            _ => self.make_the_store_anew(),
        }
    }

    fn save(&mut self) {
        let Some(newest) = self.runs.len().checked_sub(1) else { return self.restart() };
        let index = if self.rng.u8(..4) == 0 { self.rng.usize(..=newest) } else { newest };
        self.last_step += 1;
        let sound_before = self.sound();
        match self.runs[index].save(&Model::at(self.last_step)) {
            Ok(saved) => {
                self.tally.saves += 1;
                assert!(self.sound().contains(&saved.id), "{saved:?}");
            }
            Err(error) => {
                self.tally.fences += usize::from(error.kind() == ErrorKind::Fenced);
                assert!(self.sound().is_superset(&sound_before), "after {error}");
            }
        }
    }

    fn restart(&mut self) {
        let sound_before = self.sound();
        let checkpointer = writer(&self.store).keep_last(self.rng.usize(1..=3));
        let mut model = Model::blank();
        if let Ok(run) = checkpointer.fall_back_on_damage().resume(&mut model) {
            match run.resumed() {
                Some(resumed) => assert_eq!(model.whole_step(), resumed.checkpoint.step),
                None => assert!(sound_before.is_empty()),
            }
            self.runs.push(run);
        }
        assert!(self.sound().is_superset(&sound_before));
    }

    fn run_a_command(&mut self) {
        let sound_before = self.sound();
        let listed = self.store.list().unwrap_or_default();
        let pick = self.rng.choice(listed).map_or(Pick::Head, |info| Pick::Id(info.id));
        match self.rng.u8(..8) {
            0 => _ = self.store.rollback(&pick),
            1 => _ = self.store.repair(&Pick::Head),
            2 => _ = self.store.pin(&pick),
            3 | 4 => return self.drop_one(&pick, &sound_before),
            _ => return self.prune(&sound_before),
        }
        assert!(self.sound().is_superset(&sound_before));
    }

    fn drop_one(&mut self, pick: &Pick, sound_before: &BTreeSet<String>) {
        let dropped = self.store.drop_checkpoint(pick);
        self.tally.drops += usize::from(dropped.is_ok());
        let sound = self.sound();
        assert_eq!(sound.is_empty(), sound_before.is_empty(), "{dropped:?}");
        // Damage to another checkpoint can stop the sweep that follows the drop.
        let says_dropped = match &dropped {
            Ok(_) => true,
            Err(error) => error.to_string().contains("the checkpoints are dropped"),
        };
        for lost in sound_before.difference(&sound) {
            assert!(says_dropped && *pick == Pick::Id(lost.clone()), "{lost}: {dropped:?}");
        }
    }

    fn prune(&mut self, sound_before: &BTreeSet<String>) {
        let pruned = self.store.prune(&[Keep::Last(self.rng.usize(1..=2))]);
        let sound = self.sound();
        assert_eq!(sound.is_empty(), sound_before.is_empty(), "{pruned:?}");
        match pruned {
            Ok(dropped) => {
                self.tally.prunes += usize::from(!dropped.is_empty());
                let is_dropped = |id: &String| dropped.iter().any(|info| info.id == *id);
                assert!(sound_before.difference(&sound).all(is_dropped));
            }
            Err(error) => {
                self.tally.refused_prunes += usize::from(error.kind() == ErrorKind::Corrupt)
            }
        }
    }

    fn spoil_something(&mut self) {
        let checkpoints = self.path.join("checkpoints");
        if !checkpoints.exists() {
            return;
        }
        let Some((file, bytes)) = self.rng.choice(files(checkpoints)) else { return };
        match self.rng.u8(..4) {
            0 => fs::remove_file(&file).unwrap(),
            1 => fs::remove_dir_all(file.parent().unwrap()).unwrap(),
            2 => fs::write(&file, &bytes[..bytes.len() / 2]).unwrap(),
            _ if bytes.is_empty() => {}
            _ => flip_last_bit(&file),
        }
    }

    fn make_the_store_anew(&mut self) {
        if self.path.exists() {
            fs::remove_dir_all(&self.path).unwrap();
        }
        self.restart();
    }

    /// The listed checkpoints that restore to the right values.
    fn sound(&self) -> BTreeSet<String> {
        let mut sound = BTreeSet::new();
        for info in self.store.list().unwrap_or_default() {
            let mut model = Model::blank();
            let checkpoint = self.store.checkpoint(&Pick::Id(info.id.clone()));
            if checkpoint.and_then(|checkpoint| checkpoint.restore(&mut model)).is_ok() {
                assert_eq!(model.whole_step(), info.step);
                sound.insert(info.id);
            }
        }
        sound
    }
}

#[test]
fn a_save_can_be_restored_and_no_command_deletes_the_last_sound_checkpoint() -> Result<()> {
    let mut tally = Tally::default();
    for seed in 0..24 {
        println!("seed {seed}");
        let parent = tempdir()?;
        let path = parent.path().join("store");
        let mut world = World {
            rng: fastrand::Rng::with_seed(seed),
            store: Store::open(&path)?,
            path,
            runs: Vec::new(),
            last_step: 0,
            tally,
        };
        for _ in 0..40 {
            world.act();
        }
        tally = world.tally;
    }
    let counts = [tally.saves, tally.fences, tally.prunes, tally.refused_prunes, tally.drops];
    assert!(counts.iter().all(|count| *count >= 5), "{tally:?}");
    Ok(())
}
