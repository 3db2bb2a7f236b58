//! Runs the recipes for SLURM and torchrun under the real ones, in a network namespace with only loopback.

mod cluster;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use cluster::{Cluster, Job};

use crate::{
    checks::Checks,
    mpi,
    programs::{Python, Run, build_programs, command, prepend_path, workspace},
    servers::await_that,
    trainer::{TINY, Trainer},
};

/// Each is seconds' worth, so that a signal comes well before the end.
const SOLO_STEPS: u64 = 1000;
const RANKED_STEPS: u64 = 600;

#[derive(clap::Args, Default)]
pub struct Args {
    /// `train_gpt`, `train_gpt_mpi` and Python, which the task passes to itself within the namespace
    #[arg(long, hide = true, num_args = 3)]
    within: Vec<PathBuf>,
}

struct Trial<'a> {
    cluster: Cluster,
    solo: &'a Path,
    ranked: &'a Path,
    python: &'a Path,
}

pub fn is_installed() -> bool {
    command("slurmd", "-V").output().is_ok()
}

/// It needs root, for the namespace and for `slurmd`.
pub fn is_permitted() -> bool {
    command("unshare", "--net true").output().is_ok_and(|output| output.status.success())
}

pub fn run(args: &Args) -> Result<()> {
    let [solo, ranked, python] = &args.within[..] else { return run_in_namespace() };
    let trial = Trial { cluster: Cluster::start()?, solo, ranked, python };
    let mut checks = Checks::default();
    checks.say("warning", || trial.requeue("warned", 4, "scancel", "--signal USR1"));
    checks.say("requeue", || trial.requeue("unwarned", 4, "scontrol", "requeue"));
    checks.say("one task", || trial.requeue("alone", 1, "scancel", "--batch --signal TERM"));
    checks.say("cancel", || trial.cancel());
    checks.say("failure", || trial.fail());
    for signal in ["TERM", "USR1"] {
        checks.say("torchrun", || trial.requeue_with_torchrun(signal));
        checks.say("torchrun", || trial.stop_torchrun(signal));
    }
    checks.conclude()
}

fn run_in_namespace() -> Result<()> {
    ensure!(
        is_installed() && is_permitted(),
        "this needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2"
    );
    let programs = build_programs()?;
    let mut within = command("unshare", "--net");
    // Not `current_exe`, which a build of the workspace may have replaced by now.
    within.arg(&programs["xtask"]).args(["slurm", "--within"]);
    within.arg(&programs["train_gpt"]);
    within.arg(&mpi::build_examples()?["train_gpt_mpi"]);
    within.arg(Python::PEFT.install()?).run()
}

impl Trial<'_> {
    fn sbatch(&self, tasks: usize) -> Command {
        let mut sbatch = self.cluster.command("sbatch", &format!("--parsable --ntasks {tasks}"));
        sbatch.arg(recipe("slurm.sbatch")).env("RAYON_NUM_THREADS", "1");
        sbatch.env("OMPI_MCA_mpi_yield_when_idle", "1");
        sbatch
    }

    fn train(&self, store: &str, tasks: usize) -> Result<Job<'_>> {
        let mut sbatch = self.sbatch(tasks);
        sbatch.arg(if tasks == 1 { self.solo } else { self.ranked }).args(flags(tasks));
        // A space shows that the recipe keeps each argument whole.
        self.cluster.submit(sbatch.arg("--store").arg(format!("{store} store")))
    }

    /// Has a program of SLURM's interrupt a job, which then has to come back.
    fn requeue(&self, store: &str, tasks: usize, program: &str, words: &str) -> Result<String> {
        let unbroken = states(&self.train(&format!("unbroken on {tasks}"), tasks)?, 0)?;
        let job = self.train(store, tasks)?;
        await_lines(&job, "saved step=", 1)?;
        job.control(program, words)?;
        ensure!(states(&job, 1)? == unbroken, "it ended on other bits:\n{}", job.output());
        let step = step_in(&job, "resumed step=")?;
        ensure!(step < steps(tasks), "it was not cut short");
        if program == "scancel" {
            ensure!(step_in(&job, "stopped step=")? == step, "it lost steps:\n{}", job.output());
        }
        Ok(format!(
            "after `{program} {words}`, {tasks} task(s) came back at step {step}, and ended on the same bits"
        ))
    }

    fn cancel(&self) -> Result<String> {
        let job = self.train("cancelled", 1)?;
        await_lines(&job, "saved step=", 1)?;
        job.control("scancel", "")?;
        let state = job.await_end()?;
        ensure!(state == "CANCELLED" && job.field("Restarts") == "0", "it is {state}");
        Ok(format!(
            "a cancelled job saved step {}, and stayed cancelled",
            step_in(&job, "stopped step=")?
        ))
    }

    fn fail(&self) -> Result<String> {
        let job = self.cluster.submit(self.sbatch(2).args(["sh", "-c", "exit 3"]))?;
        let state = job.await_end()?;
        ensure!(state == "FAILED" && job.field("Restarts") == "0", "it is {state}");
        Ok("a job that fails is not requeued".into())
    }

    /// We bring no transport for torchrun's workers, so here each trains alone, in a store of its own.
    fn add_torchrun(&self, launcher: &mut Command, store: &str) -> Result<()> {
        launcher.env("PATH", prepend_path(self.python.parent().context("Python has no folder")?)?);
        launcher.args(["--master-addr", "127.0.0.1", "--nproc-per-node", "2", "--"]);
        launcher.args(["sh", "-c", r#"exec "$@" --store "$0-$RANK""#]);
        launcher.arg(self.cluster.path(store)).arg(self.solo).args(flags(1));
        Ok(())
    }

    fn requeue_with_torchrun(&self, signal: &str) -> Result<String> {
        let unbroken = states(&self.train("unbroken on 1", 1)?, 0)?;
        // Two tasks stand for two nodes.
        let mut sbatch = self.sbatch(2);
        self.add_torchrun(sbatch.arg(recipe("torchrun.sh")), &format!("inside-{signal}"))?;
        let job = self.cluster.submit(&mut sbatch)?;
        await_lines(&job, "saved step=10\n", 4)?;
        job.control("scancel", &format!("--signal {signal}"))?;
        ensure!(
            states(&job, 1)? == vec![unbroken[0].clone(); 4],
            "it ended on other bits:\n{}",
            job.output()
        );
        ensure!(
            job.output().matches("stopped step=").count() == 4,
            "not all stopped:\n{}",
            job.output()
        );
        Ok(format!(
            "inside SLURM, 2 × 2 workers saved on SIG{signal}, came back, and ended on the same bits"
        ))
    }

    fn stop_torchrun(&self, signal: &str) -> Result<String> {
        let mut launcher = self.cluster.command(&recipe("torchrun.sh").to_string_lossy(), "");
        self.add_torchrun(&mut launcher, signal)?;
        launcher.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut job = Trainer::start(&mut launcher)?;
        while job.said.saved.iter().filter(|step| **step == 10).count() < 2 {
            let count = job.said.saved.len();
            job.await_saves(count + 1)?;
            ensure!(job.said.saved.len() > count, "it has ended: {:?}", job.finish());
        }
        job.signal(signal)?;
        job.fail("exit status: 75")?;
        let step = job.said.stopped.context("no worker said where it stopped")?;
        ensure!(job.said.saved.contains(&step), "step {step} was not saved");
        Ok(format!("SIG{signal} to the recipe saved step {step}, and it exited with 75"))
    }
}

fn recipe(name: &str) -> PathBuf {
    workspace().join("docs/recipes").join(name)
}

fn steps(tasks: usize) -> u64 {
    if tasks == 1 { SOLO_STEPS } else { RANKED_STEPS }
}

fn flags(tasks: usize) -> Vec<String> {
    format!("{TINY} --steps {} --save-every 10", steps(tasks))
        .split(' ')
        .map(String::from)
        .collect()
}

fn await_lines(job: &Job, text: &str, count: usize) -> Result<()> {
    await_that(text, || job.output().matches(text).count() >= count).with_context(|| job.output())
}

fn step_in(job: &Job, prefix: &str) -> Result<u64> {
    let output = job.output();
    let step = output.lines().find_map(|line| line.strip_prefix(prefix)?.parse().ok());
    step.with_context(|| format!("it never said {prefix:?}:\n{output}"))
}

/// Waits until the job has completed, and returns each state that it has printed.
fn states(job: &Job, restarts: u32) -> Result<Vec<String>> {
    let state = job.await_end().with_context(|| job.output())?;
    let output = job.output();
    ensure!(state == "COMPLETED", "the job is {state}:\n{output}");
    ensure!(
        job.field("Restarts") == restarts.to_string(),
        "it did not restart {restarts} time(s):\n{output}"
    );
    let states =
        Vec::from_iter(output.lines().filter_map(|line| Some(line.split_once("state=")?.1.into())));
    ensure!(!states.is_empty(), "it printed no state:\n{output}");
    Ok(states)
}
