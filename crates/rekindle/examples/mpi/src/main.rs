//! Data-parallel training, in which each rank keeps the optimizer's state for its own rows only.
//!
//! The weights are replicated, the moments are sliced, and BatchNorm's statistics and the dropout
//! stream are private. Kill any rank, start the job again, and it ends on the same bits.

mod collectives;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use collectives::{all_gather, join_rows, sum};
use mpi::topology::SimpleCommunicator;
use rekindle::nn::Dropout;
use rekindle_checkpoint::{
    Checkpointer, Components, Ranks, Value,
    runtime::{Rank, StopSignal, select_device},
};
use rekindle_train::{
    AdamConfig, AdamW, Gradients, Optimizer, Params, Rates, Rng, Sampler,
    candle_core::{DType, Tensor},
    candle_nn::{self, Init},
    state::{Placement, fingerprint},
};

const SAMPLES: usize = 4800;
/// Over all ranks.
const BATCH: usize = 48;
const INPUTS: usize = 16;
const WIDTH: usize = 250;

/// Data-parallel training with a sharded optimizer. Start it with mpirun.
#[derive(Parser)]
struct Args {
    /// Where the checkpoints go; every rank has to reach it
    #[arg(long, value_name = "DIR_OR_URL", default_value = "runs/train_mpi")]
    store: PathBuf,
    /// The step to end at
    #[arg(long, value_name = "N", default_value_t = 300)]
    steps: u64,
    /// Steps between saves
    #[arg(long, value_name = "N", default_value_t = 50)]
    save_every: u64,
}

struct Trainer {
    weights: Params,
    /// This rank's rows of each weight. They are copies, and are not saved.
    rows: Params,
    optimizer: AdamW,
    rng: Rng,
    sampler: Sampler,
    step: u64,
}

fn main() -> Result<ExitCode> {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("rekindle=warn"));
    let args = Args::parse();
    let stop = StopSignal::install()?;
    // rekindle has threads, but none of them calls MPI.
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).context("MPI is in use")?;
    train(&args, &universe.world(), &stop).inspect_err(|error| {
        // Finalising MPI would wait for the other ranks.
        let _ = writeln!(io::stderr(), "error: {error}");
        std::process::exit(1)
    })
}

fn train(args: &Args, world: &SimpleCommunicator, stop: &StopSignal) -> Result<ExitCode> {
    let rank = Rank::from_env()?;
    let device = select_device()?;
    let say = move |line: String| {
        if rank.index() == 0 {
            // A closed pipe is no reason to stop training.
            let _ = writeln!(io::stdout(), "{line}");
        }
    };
    let pids = all_gather(world, &[std::process::id()]).concat();
    say(format!("started pids={}", Vec::from_iter(pids.iter().map(u32::to_string)).join(",")));

    let inputs = Rng::seeded(0).stream("data").randn((SAMPLES, INPUTS), DType::F32, &device)?;
    let targets = inputs.sin()?.mean_keepdim(1)?;
    let weights = Params::seeded(0, &device);
    let rng = Rng::seeded(0).for_rank(rank.index());
    let hidden = candle_nn::linear(INPUTS, WIDTH, weights.builder().pp("hidden"))?;
    let norm = candle_nn::batch_norm(WIDTH, 1e-5, weights.builder().pp("norm"))?;
    let head = candle_nn::linear(WIDTH, 1, weights.builder().pp("head"))?;
    let dropout = Dropout::new(0.1, rng.stream("dropout"))?;

    // This rank's share of the batch's mean.
    let loss = |rows: &Tensor| {
        let xs = inputs.index_select(rows, 0)?.apply(&hidden)?.apply_t(&norm, true)?.relu()?;
        let predictions = xs.apply_t(&dropout, true)?.apply(&head)?;
        (predictions - targets.index_select(rows, 0)?)?.sqr()?.sum_all()? / BATCH as f64
    };

    let mut trainer = Trainer::new(weights.clone(), rng.clone(), rank)?;
    let mut run = Checkpointer::open(&args.store, "train_mpi")?
        .every_steps(args.save_every)
        .keep_last(2)
        .on_stop(stop)
        .on_commit(move |saved| say(format!("saved step={}", saved.step)))
        .resume_with_ranks(
            Ranks::new(rank, |bytes| Ok(all_gather(world, bytes))),
            &mut trainer.state(),
        )?;
    if let Some(resumed) = run.resumed() {
        say(format!(
            "resumed step={} reassigned={}",
            trainer.step,
            resumed.report.reassigned.join(",")
        ));
    } else {
        let rows = Tensor::arange(0, BATCH as u32, &device)?;
        rekindle_train::check_gradients(&weights, &rng, || loss(&rows))?;
    }

    while trainer.step < args.steps && !run.stop_requested() {
        let own = Tensor::from_iter(
            trainer.sampler.next_indices().into_iter().map(|row| row as u32),
            &device,
        )?;
        trainer.update(&loss(&own)?, rank, world)?;
        run.save_if_due(&trainer.state())?;
    }
    run.finish(&trainer.state())?;
    if trainer.step < args.steps {
        say(format!("stopped step={}", trainer.step));
        return Ok(StopSignal::EXIT_CODE.into());
    }
    let states = all_gather(world, fingerprint(&trainer.state())?.to_string().as_bytes());
    say(format!("done step={} state={}", trainer.step, fingerprint(&Value(states))?));
    Ok(ExitCode::SUCCESS)
}

impl Trainer {
    fn new(weights: Params, rng: Rng, rank: Rank) -> Result<Self> {
        let rows = Params::seeded(0, weights.device());
        for (name, weight) in weights.trainable() {
            let (total, own) = (weight.dim(0)?, rank.share(weight.dim(0)?));
            rows.builder().get_with_hints(
                [&[own.len()], &weight.dims()[1..]].concat(),
                &name,
                Init::Const(1.),
            )?;
            rows.place(&name, Placement::Sliced { dim: 0, start: own.start, total });
        }
        let optimizer = AdamW::new(&rows, AdamConfig::new(1e-3))?;
        let sampler =
            Sampler::shuffled(SAMPLES, BATCH, 0)?.for_rank(rank.index(), rank.world_size())?;
        Ok(Self { weights, rows, optimizer, rng, sampler, step: 0 })
    }

    fn state(&mut self) -> Components<'_> {
        Components::new()
            .with("model", &mut self.weights)
            .with("optimizer", &mut self.optimizer)
            .with("rng", &mut self.rng)
            .with("sampler", &mut self.sampler)
            .with_step(&mut self.step)
    }

    /// Sums the gradients, updates this rank's rows, and shares the result.
    fn update(&mut self, loss: &Tensor, rank: Rank, world: &SimpleCommunicator) -> Result<()> {
        let (local, rows, mut summed) =
            (Gradients::of(loss, &self.weights)?, self.rows.trainable(), Gradients::default());
        for (name, weight, gradient) in local.iter() {
            let own = rank.share(weight.dim(0)?);
            let own_rows = |whole: &Tensor| whole.narrow(0, own.start, own.len());
            rows[name].set(&own_rows(weight)?)?;
            summed.insert(name, &rows[name], &own_rows(&sum(world, gradient)?)?)?;
        }
        self.optimizer.step(&summed, Rates::CONSTANT)?;
        for (name, weight, _) in local.iter() {
            weight.set(&join_rows(world, &rows[name], weight)?)?;
        }
        self.step += 1;
        Ok(())
    }
}
