//! `train_gpt_mpi`: beside one process, through the recipe for `mpirun`, and with one rank cut off.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{mpirun, relay::Relay};
use crate::{
    checks::Checks,
    servers::{Minio, await_that},
    torture::{Place, Programs},
    trainer::{TINY, Trainer},
};

/// Enough for a signal or a cut to come well before the end.
const STEPS: u64 = 300;
const COMPARED_STEPS: u64 = 50;
const LOSS_TOLERANCE: f64 = 1e-5;
/// In seconds.
const TIMEOUT: u64 = 5;
/// For the ranks to notice a timeout, and for `mpirun` to end them.
const TIME_TO_END: Duration = Duration::from_secs(5);

struct Job<'a> {
    example: &'a Path,
    programs: &'a Programs,
}

pub fn check(example: &Path, programs: &Programs, minio: &Minio, checks: &mut Checks) {
    let job = Job { example, programs };
    checks.say("follow", || job.follow_one_process());
    let unbroken = checks.run("unbroken", || {
        let state = job.finish(&Place::new(programs, None)?)?;
        Ok((state.clone(), format!("4 ranks of the GPT end on {state}")))
    });
    let unbroken = unbroken.unwrap_or_default();
    for signal in ["TERM", "USR1"] {
        checks.say("mpirun", || job.stop_through_recipe(signal, &unbroken));
    }
    // Rank 0 decides on the others' silence, and they wait twice as long for its own.
    for (rank, flags, cause, seconds) in [
        (2, "--tolerate-outages 0", "the share of rank 2 was not written", TIMEOUT),
        (0, "--tolerate-outages 0", "rank 0 has not said", 2 * TIMEOUT),
        (2, "--tolerate-outages 12", "rank 2", TIMEOUT + 12),
    ] {
        checks.say("cut", || {
            let place = Place::new(programs, Some(minio))?;
            let taken = job.cut_off(&place, rank, flags, cause)?;
            ensure!(taken < Duration::from_secs(seconds) + TIME_TO_END, "it ended after {taken:.0?}");
            ensure!(job.finish(&place)? == unbroken, "the restart ended on other bits");
            Ok(format!("rank {rank} lost MinIO in mid-save, the job ended in {taken:.1?}, and its restart on the same bits"))
        });
    }
}

impl Job<'_> {
    fn start(&self, launcher: &str, place: &Place, ranks: usize, flags: &str) -> Result<Trainer> {
        let mut mpirun = mpirun(launcher);
        mpirun.args(["-n", &ranks.to_string()]).arg(self.example).args(words(place, flags));
        Trainer::start(place.reach(&mut mpirun))
    }

    /// The state that four ranks end on.
    fn finish(&self, place: &Place) -> Result<String> {
        let mut job = self.start("mpirun", place, 4, &format!("--steps {STEPS}"))?;
        job.finish()?.state.context("it printed no state")
    }

    fn follow_one_process(&self) -> Result<String> {
        let losses = |ranks| -> Result<Vec<f64>> {
            let place = Place::new(self.programs, None)?;
            let flags = format!("--steps {COMPARED_STEPS} --dropout 0");
            self.start("mpirun", &place, ranks, &flags)?.finish()?;
            let series = place.rekindle("metrics", "")?["series"]["loss"].take();
            let points: Vec<(u64, f64)> = serde_json::from_value(series)?;
            ensure!(
                points.len() as u64 == COMPARED_STEPS,
                "{ranks} ranks have {} losses",
                points.len()
            );
            Ok(points.into_iter().map(|(_, loss)| loss).collect())
        };
        let alone = losses(1)?;
        let mut largest = 0_f64;
        for ranks in [2, 3, 4] {
            for (found, expected) in losses(ranks)?.iter().zip(&alone) {
                largest = largest.max((found - expected).abs());
            }
        }
        ensure!(largest <= LOSS_TOLERANCE, "the losses differ by {largest:e}");
        Ok(format!(
            "on 2, 3 and 4 ranks, {COMPARED_STEPS} losses lie within {largest:.1e} of one process's"
        ))
    }

    fn stop_through_recipe(&self, signal: &str, unbroken: &str) -> Result<String> {
        let place = Place::new(self.programs, None)?;
        let flags = format!("--steps {STEPS} --save-every 3");
        let mut job = self.start("docs/recipes/mpirun.sh", &place, 4, &flags)?;
        job.await_saves(1)?;
        job.signal(signal)?;
        job.fail("exit status: 75")?;
        let step = job.said.stopped.context("it did not say where it stopped")?;
        ensure!(place.require_sound(Some(step))? == Some(step), "step {step} is not the head");
        ensure!(self.finish(&place)? == unbroken, "the restart ended on other bits");
        Ok(format!(
            "SIG{signal} to the recipe saved step {step}, and the restart ended on the same bits"
        ))
    }

    /// Returns how long the job went on after the cut.
    fn cut_off(&self, place: &Place, rank: usize, flags: &str, cause: &str) -> Result<Duration> {
        let mut mpirun = mpirun("mpirun");
        let flags = format!("--steps {STEPS} --save-every 5 --timeout {TIMEOUT} {flags}");
        let mut relays = Vec::new();
        for index in 0..4 {
            let relay = Relay::start(place.port.context("the store is not on MinIO")?)?;
            if index > 0 {
                mpirun.arg(":");
            }
            mpirun.args([
                "-n",
                "1",
                "env",
                &format!("AWS_ENDPOINT_URL=http://127.0.0.1:{}", relay.port),
            ]);
            mpirun.arg(self.example).args(words(place, &flags));
            relays.push(relay);
        }
        let mut job = Trainer::start(place.reach(&mut mpirun))?;
        job.await_saves(1)?;
        relays[rank].cut_in_next_save();
        await_that("the job ends", || job.has_ended())?;
        let taken = relays[rank].cut_at().context("the job ended before the cut")?.elapsed();
        job.fail(cause)?;
        place.require_sound(job.said.acknowledged())?;
        Ok(taken)
    }
}

fn words(place: &Place, flags: &str) -> Vec<String> {
    let flags = format!("{TINY} {flags} --store");
    flags.split_whitespace().chain([place.location.as_str()]).map(String::from).collect()
}
