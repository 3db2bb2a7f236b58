//! Does to real trainers what clusters do, and checks the promises after each blow.

mod disk;
mod kills;
mod network;
mod pinner;
mod place;
mod proxy;

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result};
use fastrand::Rng;
pub use place::Place;

use crate::{
    checks::Checks,
    programs::build_programs,
    servers::Minio,
    trainer::{Trainer, train_gpt},
};

#[derive(clap::Args)]
pub struct Args {
    /// SIGKILLs, on each kind of store
    #[arg(long, value_name = "N", default_value_t = 1000)]
    kills: usize,
    /// Races of two writers, on each kind of store
    #[arg(long, value_name = "N", default_value_t = 200)]
    races: usize,
    /// Decides the delays and the faults [default: a new one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Args {
    pub const SHORT: Self = Self { kills: 60, races: 15, seed: Some(1) };
}

pub fn run(args: &Args) -> Result<()> {
    let (programs, seed) = (&Programs(build_programs()?), args.seed.unwrap_or(fastrand::u64(..)));
    println!("seed {seed}");
    let (mut minio, rng, mut checks) =
        (Minio::start()?, &mut Rng::with_seed(seed), Checks::default());
    for server in [None, Some(&minio)] {
        checks.say("kills", || kills::kill(programs, server, args.kills, rng));
        checks.say("races", || kills::race(programs, server, args.races, rng));
    }
    checks.say("proxy", || network::through_proxy(programs, &minio, rng));
    checks.say("restart", || network::restart_in_mid_save(programs, &mut minio));
    checks.say("refusal", || network::refusals(programs, &minio));
    checks.say("syncs", || disk::sync_order(programs));
    checks.say("full", || disk::full(programs));
    checks.conclude()
}

pub struct Programs(pub HashMap<String, PathBuf>);

impl Programs {
    fn train(&self, place: &Place, flags: &str) -> Result<Trainer> {
        let mut command = train_gpt(&self.0["train_gpt"], &place.location, flags);
        Trainer::start(place.reach(command.env("REKINDLE_DEVICE", "cpu")))
    }

    /// Where a run ends that nothing disturbs.
    fn unbroken(&self, model: &str, steps: u64) -> Result<String> {
        let mut trainer =
            self.train(&Place::new(self, None)?, &format!("{model} --steps {steps}"))?;
        trainer.finish()?.state.context("the unbroken run printed no state")
    }
}
