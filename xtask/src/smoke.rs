//! A quick proof that this machine trains and resumes: one line a check.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::{
    programs::{Run, cargo},
    trainer::{TINY, Trainer, train_gpt},
};

#[derive(clap::Args, Default)]
pub struct Args {}

pub fn run(_: &Args) -> Result<()> {
    // These are the targets that `cargo test --workspace` builds, so after it this costs nothing.
    let built = cargo("build --workspace --bins --examples").executables()?;
    let mut checks = Checks::default();
    resume(&mut checks, &built["train_gpt"])?;
    ensure!(checks.failed == 0, "{} of the checks failed", checks.failed);
    Ok(())
}

#[derive(Default)]
struct Checks {
    failed: usize,
}

impl Checks {
    /// `check` returns a result, and what to say of it.
    fn run<T>(&mut self, name: &str, check: impl FnOnce() -> Result<(T, String)>) -> Option<T> {
        let outcome = check();
        match &outcome {
            Ok((_, detail)) => println!("ok    {name:<8} {detail}"),
            Err(error) => println!("FAIL  {name:<8} {error:#}"),
        }
        self.failed += usize::from(outcome.is_err());
        outcome.ok().map(|(result, _)| result)
    }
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
