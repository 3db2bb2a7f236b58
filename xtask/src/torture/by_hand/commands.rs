//! The commands, and what each has to do on a store that may be damaged.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::{Case, damage::Harm, scene::Scene, view::Checkpoint};
use crate::torture::place::Reply;

pub fn run_any(scene: &mut Scene, rng: &mut Rng) -> Result<()> {
    let target = rng.choice(&scene.view.0).context("there is no checkpoint")?.clone();
    match rng.u8(..8) {
        0..3 => prune(scene, 1),
        3 => prune(scene, 2),
        4 => sweep(scene),
        5 => roll_back(scene, &target),
        6 => repair(scene),
        _ => toggle_pin(scene, &target),
    }
}

/// It has to name exactly the checkpoints that are damaged.
pub fn verify(scene: &mut Scene) -> Result<()> {
    let reply = run_without_dropping(scene, "verify --all", "")?;
    if scene.damage.is_in_log() {
        ensure!(!reply.is_ok, "it has passed a damaged log");
        return Ok(());
    }
    let damage = reply.json["damage"].as_array();
    let damage = damage.with_context(|| format!("it said {}", reply.json))?;
    let found = BTreeSet::from_iter(damage.iter().map(|entry| entry["checkpoint_id"].as_str()));
    let damaged = scene.view.0.iter().filter(|checkpoint| !checkpoint.is_sound());
    let expected = BTreeSet::from_iter(damaged.map(|checkpoint| Some(checkpoint.id.as_str())));
    ensure!(found == expected, "it found damage in {found:?}, and not in {expected:?}");
    require_outcome(scene, &reply, expected.is_empty())
}

/// It has to refuse, unless all that it keeps is sound or known to be damaged.
pub fn prune(scene: &mut Scene, keep: usize) -> Result<()> {
    let before = scene.view.clone();
    let reply = run(scene, &format!("prune --keep-last {keep}"), "")?;
    if reply.is_ok {
        for kept in &scene.view.0 {
            let is_known = kept.is_sound() || kept.is_marked_damaged;
            ensure!(is_known, "it overlooked damage to {:?}", kept.bad_files);
        }
        return Ok(());
    }
    scene.view.require_nothing_dropped_since(&before)?;
    if before.0.iter().all(Checkpoint::is_sound) {
        return require_outcome(scene, &reply, true);
    }

    let head = before.head()?;
    if !head.is_sound() && !before.sound().is_empty() {
        scene.cases.insert(Case::PruneWithOnlyOlderOnesSound);
    }
    for key in &head.bad_files {
        if head.reuses(key) && scene.damage.harm_to(key) == Some(Harm::FlipBit) {
            scene.cases.insert(Case::PruneWithBitFlippedInReusedShard);
        }
    }
    Ok(())
}

/// It has to succeed exactly if the target is sound.
pub fn roll_back(scene: &mut Scene, target: &Checkpoint) -> Result<()> {
    let reply = run_without_dropping(scene, "rollback", &target.pick())?;
    require_outcome(scene, &reply, target.is_sound())?;
    if reply.is_ok {
        let head = scene.view.head()?;
        ensure!(head.id == target.id && head.is_sound(), "the head is now {head:?}");
    }
    Ok(())
}

/// It has to find a sound head if there is one, whatever has become of the log.
pub fn repair(scene: &mut Scene) -> Result<()> {
    let has_sound_one = !scene.view.sound().is_empty();
    let reply = run_without_dropping(scene, "rollback --repair", "")?;
    if !reply.is_ok {
        ensure!(!has_sound_one, "it said {}", reply.json);
        return Ok(());
    }
    if scene.damage.is_in_log() {
        scene.cases.insert(Case::RepairOfDamagedLog);
    }
    scene.damage.forget_log();
    scene.whole_since = scene.pointer()?;
    ensure!(scene.view.head()?.is_sound(), "the new head is damaged");
    for kept in &scene.view.0 {
        ensure!(kept.is_marked_damaged != kept.is_sound(), "it has misjudged {kept:?}");
    }
    Ok(())
}

pub fn toggle_pin(scene: &mut Scene, target: &Checkpoint) -> Result<()> {
    let words = if target.is_pinned { "pin --undo" } else { "pin" };
    let reply = run_without_dropping(scene, words, &target.pick())?;
    require_outcome(scene, &reply, true)
}

/// With no rule, a prune deletes only what nothing needs.
fn sweep(scene: &mut Scene) -> Result<()> {
    run_without_dropping(scene, "prune", "")?;
    Ok(())
}

fn run_without_dropping(scene: &mut Scene, words: &str, pick: &str) -> Result<Reply> {
    let before = scene.view.clone();
    let reply = run(scene, words, pick)?;
    scene.view.require_nothing_dropped_since(&before)?;
    Ok(reply)
}

fn run(scene: &mut Scene, words: &str, pick: &str) -> Result<Reply> {
    scene.events.push(format!("rekindle {words} STORE{pick}"));
    let reply = scene.place.try_rekindle(words, pick)?;
    let before = scene.refresh()?;
    scene.view.require_no_loss_since(&before)?;
    Ok(reply)
}

/// A damaged log is a reason for any command to refuse.
fn require_outcome(scene: &Scene, reply: &Reply, should_succeed: bool) -> Result<()> {
    let is_excused = !reply.is_ok && scene.damage.is_in_log();
    ensure!(reply.is_ok == should_succeed || is_excused, "it said {}", reply.json);
    Ok(())
}
