//! `train_mpi`: killed in mid-save, signalled on one rank, and resharded.

use std::{path::Path, thread, time::Instant};

use anyhow::{Context, Result, bail, ensure};

use super::mpirun;
use crate::{
    checks::Checks,
    servers::Minio,
    torture::{Place, Programs},
    trainer::{self, Trainer},
};

const STEPS: u64 = 120;

pub fn check(
    example: &Path,
    programs: &Programs,
    minio: &Minio,
    checks: &mut Checks,
) -> Result<()> {
    let job = Job(example);
    let unbroken = checks.run("unbroken", || {
        let said = job.start(&Place::new(programs, None)?, 4, STEPS, 20)?.finish()?;
        said.state
            .map(|state| (state.clone(), format!("4 ranks end on {state}")))
            .context("it printed no state")
    });
    for (name, server) in [("local", None), ("s3", Some(minio))] {
        let place = Place::new(programs, server)?;
        checks.say(name, || job.survive_kills(&place, unbroken.as_ref()));
        checks.say(name, || job.reshard(&place));
    }
    checks.say("signal", || job.stop_on_one_signal(&Place::new(programs, None)?));
    Ok(())
}

struct Job<'a>(&'a Path);

impl Job<'_> {
    fn start(&self, place: &Place, ranks: usize, steps: u64, save_every: u64) -> Result<Trainer> {
        let mut mpirun = mpirun("mpirun");
        mpirun.args(["-n", &ranks.to_string()]).arg(self.0);
        mpirun.args([format!("--steps={steps}"), format!("--save-every={save_every}")]);
        Trainer::start(place.reach(mpirun.args(["--store", &place.location])))
    }

    /// Kills one rank at a time, until two kills have left a save half done.
    fn survive_kills(&self, place: &Place, unbroken: Option<&String>) -> Result<String> {
        let (mut kills, mut torn) = (0, 0);
        while torn < 2 {
            ensure!(kills < 25, "{kills} kills did not hit two saves");
            let mut job = self.start(place, 4, STEPS, 1)?;
            job.await_saves(1)?;
            let started = Instant::now();
            job.await_saves(2)?;
            thread::sleep(started.elapsed().mul_f64(0.3 + 0.6 * fastrand::f64()));
            signal(&job, (kills + 2) % 4, "KILL")?;
            job.fail("")?;
            let head = place.require_sound(job.said.acknowledged())?.context("there is no head")?;
            let next = format!("checkpoints/step-{:08}", head + 1);
            torn += usize::from(place.keys()?.iter().any(|key| key.starts_with(&next)));
            kills += 1;
        }
        let state = self.start(place, 4, STEPS, 20)?.finish()?.state;
        ensure!(state.is_some() && state.as_ref() == unbroken, "it ended on {state:?}");
        place.require_no_litter()?;
        Ok(format!("the same state after {kills} kills, {torn} of them in mid-save"))
    }

    /// Each job restores the last one's checkpoint, and saves the same step in its own slices.
    fn reshard(&self, place: &Place) -> Result<String> {
        let (first, _) = place.checkpoints()?.pop().context("there is no head")?;
        place.rekindle("pin", "")?;
        for ranks in [3, 2, 1] {
            ensure!(
                self.start(place, ranks, STEPS, 20)?.finish()?.resumed == Some(STEPS),
                "it did not resume"
            );
            let diff = place.rekindle(&format!("diff {}@{first}", place.location), "")?;
            let differing =
                ["tensors", "values"].iter().flat_map(|key| diff[key].as_array()).flatten();
            if let Some(shared) = differing
                .filter_map(|entry| entry["name"].as_str())
                .find(|name| !name.contains('@'))
            {
                bail!("{shared} has changed on {ranks} ranks");
            }
            ensure!(
                place.rekindle("show", "")?["world_size"] == ranks,
                "{ranks} ranks did not save"
            );
            place.rekindle("rollback", &format!("@{first}"))?;
        }
        Ok("4 ranks' checkpoint is restored exactly on 3, 2 and 1".into())
    }

    fn stop_on_one_signal(&self, place: &Place) -> Result<String> {
        let mut job = self.start(place, 4, u64::MAX, 7)?;
        job.await_saves(1)?;
        signal(&job, 3, "USR1")?;
        job.fail("exit status: 75")?;
        let head = place.require_sound(job.said.acknowledged())?;
        ensure!(
            head.is_some() && head == job.said.stopped,
            "it stopped at {:?}, and saved {head:?}",
            job.said.stopped
        );
        Ok(format!("a signal to rank 3 saved and stopped all at step {}", head.unwrap_or_default()))
    }
}

fn signal(job: &Trainer, rank: usize, name: &str) -> Result<()> {
    let pid = job.said.pids.get(rank).context("the job has not started")?;
    trainer::signal(*pid, name)
}
