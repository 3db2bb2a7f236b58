//! The trainers, and what each has to do on a store that may be damaged.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::{
    Case, commands,
    damage::{Damage, Harm},
    scene::Scene,
    view::View,
};
use crate::{
    torture::{model_with_reuse, replace},
    trainer::Trainer,
};

/// Kills a trainer at any point of a save. The head and the log have to be sound.
pub fn train_and_kill(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    let trainer = start(scene, rng)?;
    let before = kill(scene, trainer)?;
    scene.view.require_no_loss_since(&before)?;
    require_new_ones_sound(scene, &before)
}

/// Harms a file under a trainer, whose later saves must not rely on it.
pub fn harm_under_trainer(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    let mut trainer = start(scene, rng)?;
    trainer.pause()?;
    let before = scene.refresh()?;
    scene.view.require_no_loss_since(&before)?;
    let head = scene.view.head()?.clone();
    let reused = head.sound_files.iter().find(|key| head.reuses(key));
    let reused = reused.context("the head reuses no shard")?;
    match rng.u8(..6) {
        0 => scene.harm(Harm::Remove, reused, rng)?,
        1 => scene.harm(Harm::RemoveDirectory, reused, rng)?,
        2 => scene.harm(Harm::Empty, reused, rng)?,
        3 => scene.harm(Harm::FlipBit, reused, rng)?,
        _ => scene.harm_checkpoint(rng)?,
    }
    let is_unlisted = scene.view.0.iter().all(|checkpoint| checkpoint.reuses(reused));
    if is_unlisted && scene.damage.harm_to(reused) == Some(Harm::RemoveDirectory) {
        scene.cases.insert(Case::SaveAfterUnlistedDirectoryWasRemoved);
    }

    // The save in flight may have looked at the file already. Two more, and it has been dropped.
    scene.events.push("let the trainer go on, and kill it".into());
    trainer.unpause()?;
    trainer.await_step(head.step + 3)?;
    let before = kill(scene, trainer)?;
    require_new_ones_sound(scene, &before)?;
    scene.view.require_no_loss_since(&before)
}

pub fn replace_under_trainer(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    let trainer = start(scene, rng)?;
    scene.events.push("delete the store, run another job, and let the first go on".into());
    replace::replace_under(trainer, scene.programs, &scene.place, rng)?;
    scene.damage = Damage::new(&scene.place.location);
    scene.whole_since = 1;
    scene.refresh()?;
    require_new_ones_sound(scene, &View::default())
}

/// A trainer has to refuse a damaged head, name the file, and drop nothing.
pub fn start_on_damaged_head(scene: &mut Scene) -> Result<()> {
    scene.events.push("start a trainer on the damaged head".into());
    let head = scene.view.head()?.clone();
    let mut trainer = scene.programs.train_with_reuse(&scene.place, head.step + 3)?;
    trainer.fail("error: ")?;
    let is_named = head.bad_files.iter().any(|key| trainer.has_noted(key));
    ensure!(is_named || scene.damage.is_in_log(), "it named none of {:?}", head.bad_files);
    let before = scene.refresh()?;
    scene.view.require_no_loss_since(&before)?;
    scene.view.require_nothing_dropped_since(&before)?;
    scene.cases.insert(Case::StartOnDamagedHead);
    Ok(())
}

/// Trains on from each checkpoint that counts as sound, to the unbroken run's bits.
pub fn restore_each(scene: &mut Scene) -> Result<()> {
    let view = scene.view.clone();
    let steps = view.0.iter().map(|checkpoint| checkpoint.step + 1).max().unwrap_or(1);
    let unbroken = Some(scene.programs.unbroken_with_reuse(steps)?);
    // Each run would drop the checkpoints that are still to be tried.
    for checkpoint in view.sound() {
        if !checkpoint.is_pinned {
            commands::toggle_pin(scene, checkpoint)?;
        }
    }
    for checkpoint in view.sound() {
        commands::roll_back(scene, checkpoint)?;
        scene.events.push(format!("train to step {steps}"));
        let flags = format!("{} --steps {steps}", model_with_reuse());
        let said = scene.programs.train(&scene.place, &flags)?.finish()?;
        ensure!(said.resumed == Some(checkpoint.step), "it resumed from {:?}", said.resumed);
        ensure!(said.state == unbroken, "it ended on {:?}, and not on {unbroken:?}", said.state);
        scene.refresh()?;
    }
    Ok(())
}

/// Returns at any point of a save, and after at least two.
fn start(scene: &mut Scene, rng: &mut Rng) -> Result<Trainer> {
    scene.events.push("start a trainer".into());
    let head = scene.view.0.last().map(|head| head.step);
    let mut trainer = scene.programs.train_with_reuse(&scene.place, u64::MAX)?;
    trainer.await_step(head.unwrap_or(0) + rng.u64(2..5))?;
    let resumed = trainer.said.resumed;
    ensure!(resumed == head, "it resumed from {resumed:?}, and the head was {head:?}");
    thread::sleep(Duration::from_micros(rng.u64(..30_000)));
    Ok(trainer)
}

/// Returns the view from before.
fn kill(scene: &mut Scene, trainer: Trainer) -> Result<View> {
    let acknowledged = trainer.kill()?.acknowledged();
    let before = scene.refresh()?;
    let head = scene.view.head()?.step;
    ensure!(Some(head) >= acknowledged, "{acknowledged:?} was saved, but the head is {head}");
    Ok(before)
}

/// Nothing has touched a checkpoint that is newer than `before`, so it has to be sound.
fn require_new_ones_sound(scene: &Scene, before: &View) -> Result<()> {
    for new in scene.view.0.iter().filter(|checkpoint| before.find(&checkpoint.id).is_none()) {
        ensure!(new.is_sound(), "{} was committed, but needs {:?}", new.id, new.bad_files);
    }
    Ok(())
}
