//! Fine-tunes distilgpt2 with and without a kill, and loads the export in transformers.

use anyhow::{Context, Result, ensure};

use crate::{
    checks::Checks,
    programs::{Python, Run, build_programs, command, tools},
    trainer::{Trainer, train_gpt},
};

const TOLERANCE: f64 = 1e-3;

pub fn run() -> Result<()> {
    let programs = build_programs()?;
    let scratch = tempfile::tempdir()?;
    let path = |name: &str| scratch.path().join(name);
    let start = |name: &str| {
        let mut example =
            train_gpt(&programs["finetune_gpt2"], path(name), "--steps 9 --save-every 3");
        example.arg("--downloads").arg(tools().join("models"));
        Trainer::start(example.arg("--out").arg(path("export")).arg("--logits").arg(path("logits")))
    };

    let mut checks = Checks::default();
    checks.say("resume", || {
        let unbroken = start("unbroken")?.finish()?.state.context("it printed no state")?;
        let mut doomed = start("broken")?;
        doomed.await_saves(1)?;
        doomed.kill()?;
        let said = start("broken")?.finish()?;
        let step = said.resumed.filter(|step| *step < 9).context("it was not cut short")?;
        ensure!(said.state.as_ref() == Some(&unbroken), "{:?} is not {unbroken}", said.state);
        Ok(format!("killed, resumed at step {step}, and ended on {unbroken}"))
    });
    let compare = |folder| -> Result<f64> {
        let mut python = Python::TORCH.script("transformers_logits.py")?;
        Ok(python.arg(folder).arg(path("logits")).read()?.trim().parse()?)
    };
    checks.say("export", || {
        let distance = compare(path("export"))?;
        ensure!(distance <= TOLERANCE, "transformers' logits differ by {distance:e}");
        Ok(format!("transformers' logits lie within {distance:.1e}"))
    });
    checks.say("shards", || {
        let mut export = command(&programs["rekindle"], "export --max-shard-size 100MB --out");
        export.arg(path("shards/model.safetensors")).arg(path("broken")).read()?;
        std::fs::copy(path("export/config.json"), path("shards/config.json"))?;
        let distance = compare(path("shards"))?;
        ensure!(distance <= TOLERANCE, "transformers' logits differ by {distance:e}");
        Ok(format!("with an index, within {distance:.1e}"))
    });
    checks.conclude()
}
