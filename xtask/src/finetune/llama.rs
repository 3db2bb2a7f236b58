//! Holds `finetune_llama` against PEFT: its numbers, its resumes, its exports and its size.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::served::compare_logits;
use crate::{
    checks::Checks,
    imports::follow,
    programs::{Executables, Python, Run, command},
    trainer::{Trainer, train_gpt},
};

const PAIRS: &str = "crates/rekindle-weights/examples/finetune_llama/default.jsonl";
/// The logits of a real model reach 30, and are sums in another order there.
const LOGIT_TOLERANCE: f64 = 1e-3;
/// How much larger than the adapters and their two moments a checkpoint may be.
const MAX_SIZE_RATIO: f64 = 1.1;

struct Trial<'a> {
    model: &'a Path,
    steps: u64,
    programs: &'a Executables,
    scratch: &'a Path,
}

/// `steps` have to take long enough for two kills to come before the end.
pub fn check(model: &Path, steps: u64, programs: &Executables, checks: &mut Checks) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let trial = Trial { model, steps, programs, scratch: scratch.path() };

    // Ours goes first, since it downloads the model.
    let our_megabytes = peak_megabytes(&trial.example("f32", "f32"))?;
    let mut peft = Python::PEFT.script("lora.py")?;
    let their_megabytes = peak_megabytes(peft.arg(model).arg(PAIRS).arg(trial.path("job")))?;

    checks.say("peft", || follow(&programs["rekindle"], &trial.path("job")));
    checks.say("served", || trial.served());
    checks.say("size", || trial.size());
    checks.say("memory", || {
        let figures = format!("{our_megabytes:.0} MB, and PEFT {their_megabytes:.0} MB");
        ensure!(our_megabytes <= their_megabytes, "the run takes {figures}");
        Ok(format!("the whole run takes {figures}"))
    });
    for dtype in ["f32", "bf16"] {
        checks.say(dtype, || trial.killed_twice(dtype));
    }
    Ok(())
}

impl Trial<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.scratch.join(name)
    }

    fn example(&self, store: &str, dtype: &str) -> Command {
        let flags = format!("--steps {} --save-every 4 --dropout 0.1 --dtype {dtype}", self.steps);
        let mut example = train_gpt(&self.programs["finetune_llama"], self.path(store), &flags);
        example.arg("--model").arg(self.model);
        example.arg("--out").arg(self.path(&format!("{store}-adapter")));
        example.arg("--logits").arg(self.path(&format!("{store}-logits")));
        example
    }

    fn rekindle(&self, words: &str) -> Command {
        let mut rekindle = command(&self.programs["rekindle"], words);
        rekindle.arg(self.path("f32"));
        rekindle
    }

    fn served(&self) -> Result<String> {
        self.rekindle("export --merge").arg("--out").arg(self.path("merged")).read()?;
        let pairs = ["f32-adapter", "merged"]
            .map(|export| [export, "f32-logits"].map(|name| self.path(name)));
        compare_logits(&pairs, LOGIT_TOLERANCE)
    }

    fn size(&self) -> Result<String> {
        let head: Value = serde_json::from_str(&self.rekindle("show --json").read()?)?;
        let stored = head["size"].as_f64().context("the checkpoint has no size")?;
        let adapter = fs::metadata(self.path("f32-adapter/adapter_model.safetensors"))?.len();
        let ratio = stored / (3 * adapter) as f64;
        let figures = format!("a checkpoint is {ratio:.3}× the adapters with their moments");
        ensure!(ratio <= MAX_SIZE_RATIO, "{figures}");
        Ok(format!("{figures}, at {:.1} MB", stored / 1e6))
    }

    fn killed_twice(&self, dtype: &str) -> Result<String> {
        let unbroken = Trainer::start(&mut self.example(dtype, dtype))?.finish()?;
        let unbroken = unbroken.state.context("it printed no state")?;

        let start = || Trainer::start(&mut self.example(&format!("{dtype}-killed"), dtype));
        for _ in 0..2 {
            let mut doomed = start()?;
            doomed.await_saves(1)?;
            doomed.kill()?;
        }
        let said = start()?.finish()?;
        let step =
            said.resumed.filter(|step| *step < self.steps).context("it was not cut short")?;
        ensure!(said.state.as_ref() == Some(&unbroken), "{:?} is not {unbroken}", said.state);
        Ok(format!("killed twice, resumed at step {step}, and ended on {unbroken}"))
    }
}

fn peak_megabytes(program: &Command) -> Result<f64> {
    let mut python = Python::PEFT.script("peak_memory.py")?;
    python.arg(program.get_program()).args(program.get_args());
    Ok(python.read_quietly()?.trim().parse()?)
}
