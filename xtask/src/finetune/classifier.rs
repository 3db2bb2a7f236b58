//! Runs `finetune_classifier` with and without a kill, and serves its exports in Python.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::served::compare_logits;
use crate::{
    checks::Checks,
    programs::{Executables, Python, Run, command},
    trainer::{Trainer, train_gpt},
};

const DATA: &str = "crates/rekindle-weights/examples/finetune_classifier/default.jsonl";
const STEPS: u64 = 40;
const TOLERANCE: f64 = 1e-4;

pub fn check(
    model: &Path,
    min_accuracy: f64,
    programs: &Executables,
    checks: &mut Checks,
) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let path = |name: &str| scratch.path().join(name);
    let start = |store: &str| {
        let flags = format!("--steps {STEPS} --save-every 3");
        let mut example = train_gpt(&programs["finetune_classifier"], path(store), &flags);
        example.arg("--model").arg(model).arg("--out").arg(path("merged"));
        Trainer::start(example.arg("--logits").arg(path("logits")))
    };

    checks.say("resume", || {
        let unbroken = start("unbroken")?.finish()?.state.context("it printed no state")?;
        let mut doomed = start("broken")?;
        doomed.await_saves(1)?;
        doomed.kill()?;
        let said = start("broken")?.finish()?;
        let step = said.resumed.filter(|step| *step < STEPS).context("it was not cut short")?;
        ensure!(said.state.as_ref() == Some(&unbroken), "{:?} is not {unbroken}", said.state);
        Ok(format!("killed, resumed at step {step}, and ended on {unbroken}"))
    });
    checks.say("pipeline", || {
        ensure!(path("merged/1_Pooling/config.json").exists(), "the pooling stage was not copied");
        let mut python = Python::PEFT.script("classify.py")?;
        let printed = python.arg(path("merged")).arg(DATA).arg(path("logits")).read_quietly()?;
        let (distance, accuracy) =
            printed.trim().split_once(' ').context("it printed no figures")?;
        let (distance, accuracy): (f64, f64) = (distance.parse()?, accuracy.parse()?);
        let figures =
            format!("scores within {distance:.1e}, and {:.0}% of the texts right", 100. * accuracy);
        ensure!(distance <= TOLERANCE && accuracy >= min_accuracy, "{figures}");
        Ok(figures)
    });
    checks.say("served", || {
        for (flags, out) in [("--adapter", "adapter"), ("--merge --max-shard-size 20KB", "shards")]
        {
            let mut export = command(&programs["rekindle"], &format!("export {flags} --out"));
            export.arg(path(out)).arg(path("broken")).read_quietly()?;
        }
        let pairs = ["adapter", "shards"].map(|export| [path(export), path("logits")]);
        compare_logits(&pairs, TOLERANCE)
    });
    Ok(())
}
