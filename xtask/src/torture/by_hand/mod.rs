//! Files are deleted, damaged and put back by hand, between and under trainers and commands.
//!
//! The rule: a save that was reported can be restored unless it was touched afterwards, and no
//! command deletes the last sound checkpoint.

mod commands;
mod damage;
mod scene;
mod training;
mod view;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use scene::Scene;

use super::Programs;

/// Then each sound checkpoint is restored, and a new store is begun.
const ROUNDS_PER_STORE: usize = 10;
/// How many rounds may be added, until every case has come up.
const SPARE_ROUNDS: usize = 200;

/// What a run has to come across, or it would pass without having tested it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Case {
    PruneWithOnlyOlderOnesSound,
    PruneWithBitFlippedInReusedShard,
    SaveAfterUnlistedDirectoryWasRemoved,
    StartOnDamagedHead,
    RepairOfDamagedLog,
}

const CASES: [Case; 5] = [
    Case::PruneWithOnlyOlderOnesSound,
    Case::PruneWithBitFlippedInReusedShard,
    Case::SaveAfterUnlistedDirectoryWasRemoved,
    Case::StartOnDamagedHead,
    Case::RepairOfDamagedLog,
];

pub fn run(programs: &Programs, count: usize, rng: &mut Rng) -> Result<String> {
    let mut untested = BTreeSet::from(CASES);
    let mut rounds = 0;
    let mut events = 0;
    while rounds < count || !untested.is_empty() {
        ensure!(rounds < count + SPARE_ROUNDS, "these never came up: {untested:?}");
        let mut scene = Scene::new(programs)?;
        let played = play(&mut scene, rng);
        played.with_context(|| format!("after\n  {}\n", scene.events.join("\n  ")))?;
        untested.retain(|case| !scene.cases.contains(case));
        rounds += ROUNDS_PER_STORE;
        events += scene.events.len();
    }
    Ok(format!("nothing sound was lost in {rounds} rounds, with {events} harms, runs and commands"))
}

fn play(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    for _ in 0..ROUNDS_PER_STORE {
        // Timing decides how many numbers a round draws, and should not change the next round.
        round(scene, &mut rng.fork())?;
    }
    training::restore_each(scene)
}

fn round(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    match rng.u8(..10) {
        0 => training::replace_under_trainer(scene, rng)?,
        1..7 => training::harm_under_trainer(scene, rng)?,
        _ => training::train_and_kill(scene, rng)?,
    }
    for _ in 0..rng.u8(..3) {
        scene.harm_checkpoint(rng)?;
    }
    if rng.u8(..4) == 0 {
        scene.harm_log(rng)?;
    }
    commands::verify(scene)?;
    for _ in 0..rng.u8(1..4) {
        commands::run_any(scene, rng)?;
    }
    recover(scene, rng)
}

/// Does what the errors advise, and ends with a sound head and log.
fn recover(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    if !scene.view.head()?.is_sound() {
        training::start_on_damaged_head(scene)?;
    }
    let sound = rng.choice(scene.view.sound()).cloned();
    match sound {
        None => scene.put_back()?,
        Some(_) if rng.u8(..5) == 0 => scene.put_back()?,
        Some(_) if scene.damage.is_in_log() => commands::repair(scene)?,
        Some(sound) if !scene.view.head()?.is_sound() => commands::roll_back(scene, &sound)?,
        Some(_) => {}
    }
    let head = scene.view.head()?;
    ensure!(head.is_sound(), "the head still lacks {:?}", head.bad_files);
    Ok(())
}
