//! How far the run had come: its step, its schedule, and whatever else it noted.

use rekindle_checkpoint::{Result, raw::Foreign};
use rekindle_state::raw::encode;
use serde_json::json;

use crate::{
    item::Item,
    optimizer::Optimizer,
    parts::{Part, Parts},
    some_of,
};

const STEP_KEYS: [&str; 4] = ["global_step", "step", "iter_num", "iteration"];
/// About the most bytes of plain values that a manifest is given.
const EXTRAS_BUDGET: usize = 1 << 20;

/// Adds the loop's state, and returns its step.
pub fn add_loop(
    root: &Item,
    optimizer: Option<&Optimizer>,
    parts: &mut Parts,
    foreign: &mut Foreign,
) -> Result<u64> {
    let mut sources = Vec::new();
    for key in STEP_KEYS {
        sources.push((syvain(root).unwrap_or(root).count_at(key)?, key));
    }
    sources.push((optimizer.map_or(Ok(None), Optimizer::steps)?, "the optimizer's count"));
    if let [scheduler] = &parts.schedulers[..] {
        sources.push((scheduler.item.count_at("last_epoch")?, "the scheduler's last_epoch"));
    }
    let Some((step, source)) = sources.into_iter().find_map(|(step, source)| Some((step?, source)))
    else {
        foreign
            .notes
            .extend(optimizer.map(|_| "the source records no step, so this is step 0".into()));
        return Ok(0);
    };
    parts.others.retain(|part| part.path != source);
    foreign.set_step(step);
    foreign.carried.push(format!("the step: {step}, from {source}"));
    let position = json!({ "step": step, "batches": step, "pending_batches": 0, "loss": null, "gradient_norm": null });
    foreign.add_component("loop", None, None, Some(position));
    Ok(step)
}

/// Our schedules are functions of the step, so only a plateau has state to carry. For the others
/// the component is empty: it makes a program that has no schedule fail to resume.
pub fn add_scheduler(scheduler: &Part, step: u64, foreign: &mut Foreign) -> Result<()> {
    let item = scheduler.item;
    if let Some(without_gain) = item.count_at("num_bad_epochs")? {
        let best =
            encode(&item.number_at("best")?.filter(|best| best.is_finite())).unwrap_or_default();
        let cooldown_left = item.count_at("cooldown_counter")?.unwrap_or(0);
        let progress = json!({ "best": best, "without_gain": without_gain, "cooldown_left": cooldown_left, "cuts": 0 });
        foreign.add_component("scheduler", Some("plateau"), None, Some(progress));
        foreign.carried.push("the scheduler's progress towards its next cut".into());
        foreign.notes.push(
            "the program supplies the `Plateau`, and the rate as it has been cut so far".into(),
        );
        return Ok(());
    }
    foreign.add_component("scheduler", None, None, None);
    foreign
        .notes
        .push("the program supplies the kind of schedule, which goes on from the step".into());
    match item.count_at("last_epoch")? {
        Some(position) if position != step => foreign.notes.push(format!(
            "the scheduler stood at {position}, and ours go by the step, {step}: give the schedule in steps"
        )),
        _ => foreign.carried.push(format!("the scheduler's position: {step}")),
    }
    Ok(())
}

/// Takes over the names that syvain-training-utils gives a checkpoint.
pub fn add_run(root: &Item, foreign: &mut Foreign) -> Result<()> {
    let Some(run) = syvain(root) else { return Ok(()) };
    let text = |key| run.get(key).and_then(Item::text).unwrap_or_default();
    foreign.set_run(text("experiment_slug"), text("run_id"));
    if !foreign.is_weights_only() {
        foreign.label = Some(text("checkpoint_label").to_owned()).filter(|label| !label.is_empty());
        if let (Some(stage), Some(step)) =
            (run.count_at("curriculum_stage")?, run.count_at("curriculum_step")?)
        {
            foreign.set_curriculum(stage, step);
            foreign.carried.push(format!("the curriculum: stage {stage}, step {step}"));
        }
    }
    Ok(())
}

/// Keeps plain values for people to read, and reports the rest as left out.
pub fn add_extras(parts: Parts, foreign: &mut Foreign) {
    let Parts { weights, optimizers, schedulers, others } = parts;
    let mut lost = Vec::from_iter(weights.into_iter().chain(optimizers).map(|part| part.path));
    let (mut budget, mut kept) = (EXTRAS_BUDGET, Vec::new());
    for part in schedulers.into_iter().chain(others).filter(|part| !matches!(part.item, Item::None))
    {
        let mut left = budget.saturating_sub(part.path.len());
        if part.is_rng() {
            foreign.left_out.push(format!(
                "{:?}: PyTorch's random state, which only PyTorch can use",
                part.path
            ));
        } else if let Some(value) = part.item.to_json(&mut left) {
            foreign.add_extra(part.path.clone(), value);
            kept.push(part.path);
            budget = left;
        } else {
            lost.push(part.path);
        }
    }
    if !kept.is_empty() {
        foreign.notes.push(format!("kept only for `rekindle show --json`: {}", some_of(kept)));
    }
    if !lost.is_empty() {
        foreign.left_out.push(some_of(lost));
    }
}

fn syvain(root: &Item) -> Option<&Item> {
    root.get("checkpoint").filter(|run| run.get("experiment_slug").is_some())
}
