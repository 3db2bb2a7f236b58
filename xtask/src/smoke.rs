//! A quick proof that this machine trains and resumes: one line a check.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    checks::Checks,
    programs::{Run, build_programs, cargo, command, target},
    trainer::{TINY, Trainer, train_gpt},
};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Build for CUDA, and fail unless it computes
    #[arg(long)]
    require_cuda: bool,
    /// Build for Metal, and fail unless it computes
    #[arg(long)]
    require_metal: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let required = [("cuda", args.require_cuda), ("metal", args.require_metal)];
    let required: Vec<_> = required
        .into_iter()
        .filter_map(|(name, is_required)| is_required.then_some(name))
        .collect();
    let mut checks = Checks::default();
    let built = build_programs()?;
    resume(&mut checks, &built["train_gpt"])?;
    checks.run("i4", || Ok(((), command(&built["check_kernel"], "").read()?.trim().into())));
    checks.run("device", || {
        // The default build can say what is wrong with a machine; one for a GPU may not even start.
        let report = diagnose(&built["rekindle"], "doctor", &[])?;
        let is_there = |name: &&str| match *name {
            "cuda" => report["cuda"]["status"] == "not_built",
            _ => report["platform"]["system"] == "macos",
        };
        let mut rekindle = built["rekindle"].clone();
        if !required.is_empty() && required.iter().all(is_there) {
            let mut build = cargo("build -p rekindle-cli --no-default-features --features");
            let mut built = build
                .arg(required.join(","))
                .arg("--target-dir")
                .arg(target().join("gpu"))
                .executables()?;
            rekindle = built.remove("rekindle").context("the CLI was not built")?;
        }
        let report = diagnose(&rekindle, "smoke", &required)?;
        let devices = report["device_smoke"].as_array().into_iter().flatten();
        let names: Vec<_> = devices.filter_map(|device| device["device"].as_str()).collect();
        let speed = report["matmul_smoke"]["gflops"].as_f64().unwrap_or_default();
        Ok(((), format!("right values on {}, at {speed:.0} GFLOP/s", names.join(", "))))
    });
    checks.conclude()
}

/// The report, if it has no failure.
fn diagnose(rekindle: &Path, subcommand: &str, required: &[&str]) -> Result<Value> {
    let mut run = command(rekindle, subcommand);
    let output =
        run.arg("--json").args(required.iter().map(|name| format!("--require-{name}"))).output()?;
    let report: Value = serde_json::from_slice(&output.stdout).with_context(|| {
        format!("rekindle did not run: {}", String::from_utf8_lossy(&output.stderr).trim())
    })?;
    let failures: Vec<_> =
        report["failures"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    ensure!(output.status.success(), "{}", failures.join("; "));
    Ok(report)
}

fn resume(checks: &mut Checks, program: &Path) -> Result<()> {
    const STEPS: u64 = 200;
    let stores = tempfile::tempdir()?;
    let start = |store: &str, threads: &str| {
        let flags = format!("{TINY} --steps {STEPS} --save-every 5");
        let mut command = train_gpt(program, stores.path().join(store), &flags);
        // Only the CPU promises the same bits.
        Trainer::start(command.env("REKINDLE_DEVICE", "cpu").env("RAYON_NUM_THREADS", threads))
    };
    let unbroken = checks.run("train", || {
        let said = start("unbroken", "2")?.finish()?;
        let (loss, guessing) = (said.loss.context("no loss was printed")?, 256f64.ln());
        ensure!(loss < 0.75 * guessing, "the loss is still {loss}");
        Ok((
            said.state,
            format!("{STEPS} steps took the loss to {loss:.2}; guessing gives {guessing:.2}"),
        ))
    });
    let acknowledged = checks.run("kill", || {
        let mut trainer = start("killed", "2")?;
        trainer.await_saves(3)?;
        let said = trainer.kill()?;
        ensure!(said.state.is_none(), "the run ended before it was killed");
        let step = *said.saved.last().context("nothing was saved")?;
        Ok((step, format!("SIGKILL after the save of step {step}")))
    });
    let resumed = checks.run("resume", || {
        let said = start("killed", "1")?.finish()?;
        let step = said.resumed.context("the run started afresh")?;
        ensure!(Some(step) >= acknowledged, "it went back to step {step}");
        Ok((said.state, format!("from step {step}, on another number of threads")))
    });
    checks.run("compare", || {
        let (unbroken, resumed) =
            unbroken.flatten().zip(resumed.flatten()).context("a run did not end")?;
        ensure!(
            unbroken == resumed,
            "the unbroken run ended on {unbroken}, the resumed one on {resumed}"
        );
        Ok(((), format!("both ended on {resumed}")))
    });
    Ok(())
}
