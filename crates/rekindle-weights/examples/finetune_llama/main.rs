//! Fine-tunes a Llama with LoRA, and exports it for PEFT or for transformers.

mod chat;
#[path = "../common/mod.rs"]
mod common;
mod config;
mod data;
mod evaluate;
mod model;
mod recipe;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, safetensors};
use clap::{Parser, ValueEnum};
use common::console::{self, note, say};
use config::Config;
use data::Data;
use model::Llama;
use recipe::Recipe;
use rekindle::{
    checkpoint::{Checkpoint, ExportOptions},
    curves::Chart,
    nn::Lora,
    prelude::*,
    weights::{file_name, peft},
};
use serde::Deserialize;
use serde_json::json;

const VALIDATION_LOSS: &str = "val_loss";

/// Fine-tunes a Llama with LoRA, and exports it. Stop it at any moment, and start it again.
#[derive(Parser)]
struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// A branch, tag or commit on the hub [default: that of the store's checkpoint, or main]
    #[arg(long)]
    revision: Option<String>,
    /// Plain text, or JSON Lines of "prompt" and "completion" [default: questions about rekindle]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Where the checkpoints go
    #[arg(long, value_name = "DIR_OR_URL", default_value = "runs/finetune_llama")]
    store: PathBuf,
    /// The step to end at; raise it to extend a finished run
    #[arg(long, value_name = "N", default_value_t = 60)]
    steps: u64,
    /// The folder to export to [default: runs/adapter, or with --merge runs/merged]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Export a whole model with the adapters merged into it, and not the adapters alone
    #[arg(long)]
    merge: bool,
    /// Steps between validations, each of which is saved
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    save_every: u64,
    /// Samples in a step
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..))]
    batch: u64,
    /// What the base is held in; the adapters are f32 in either
    #[arg(long, default_value = "f32")]
    dtype: Precision,
    /// Compute each layer again in the backward pass, which saves memory and changes no bit
    #[arg(long)]
    gradient_checkpointing: bool,
    #[command(flatten)]
    recipe: recipe::Flags,
    /// Write a sample's `tokens` and their `logits` here, to check another runtime against
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

/// All that a model is built from.
struct ModelSpec {
    base: Base,
    config: Config,
    recipe: Recipe,
    device: Device,
}

/// One set of parameters, in a model that trains and in one that keeps no graph.
struct Built {
    params: Params,
    rng: Rng,
    training: Llama,
    evaluating: Llama,
}

fn main() -> ExitCode {
    console::run(|| finetune(&Args::parse()))
}

fn finetune(args: &Args) -> Result<ExitCode> {
    rekindle::nn::keep_freed_memory();
    let stop = StopSignal::install()?;
    let device = select_device()?;
    let store = Store::open(&args.store)?;
    let head = store.head().ok().flatten();
    let pretrained = common::source::locate(&args.model, args.revision.as_deref(), head.as_ref())?;
    let folder = pretrained.folder();
    let mut config = read_config(&folder.join(file_name::CONFIG))?;
    let tokenizer = common::tokenizer(folder)?;
    let data = Data::load(args.text.as_deref(), folder, &tokenizer, config.max_positions)?;

    let base = pretrained.open()?;
    // transformers uses such a head whatever the configuration says.
    if base.has_own_head() {
        config.is_tied &= head.as_ref().is_some_and(was_trained_tied);
    }
    let recipe = Recipe::new(&args.recipe, head.as_ref())?;
    let spec = ModelSpec { base, config, recipe, device: device.clone() };
    let Built { params, rng, mut training, evaluating } = spec.build(args.dtype)?;
    if args.gradient_checkpointing {
        training.recompute = Some(params.recompute(&rng));
    }

    let optimizer = AdamW::new(&params, spec.recipe.optimizer)?;
    let mut state = TrainingState::new(params, optimizer, rng)
        // The schedule ignores `--steps`, so an extended run equals one that was long from the start.
        .with_scheduler(Schedule::linear(0.1, 1., 10))
        .with_sampler(Sampler::shuffled(data.training.len(), 1, 0)?)
        .with_accumulation(args.batch)
        .with_clipping(Clipping::L2(1.))
        .with_config(&json!({ "model": spec.config, "text": data.digest()? }));
    let mut run = Checkpointer::new(&store, "finetune_llama")
        .every_steps(args.save_every)
        .keep_last(2)
        .keep(Keep::Lowest(1, VALIDATION_LOSS.into()))
        .on_stop(&stop)
        .on_commit(|saved| say(format_args!("saved step={}", saved.step)))
        .resume(&mut state)?;
    if run.resumed().is_some() {
        say(format_args!("resumed step={}", state.step()));
    } else {
        evaluate::show_answer("Before:", &evaluating, &data, &tokenizer, &device)?;
    }

    while state.step() < args.steps && !stop.requested() {
        for _ in 0..args.batch {
            let sample = &data.training[state.next_indices()?[0]];
            let (tokens, labels) = sample.tensors(&device)?;
            // Each token counts alike, whether its sample is long or short.
            state
                .train_step_weighted(sample.learnt() as f64, || training.loss(&tokens, &labels))?;
        }
        let step = state.step();
        note(format_args!("step {step}: loss {:.3}", state.update_loss().unwrap_or(f64::NAN)));
        if step % args.save_every == 0 || step == args.steps {
            let loss = evaluate::loss(&evaluating, &data.validation, &device)?;
            state.record(VALIDATION_LOSS, loss)?;
            note(format_args!("step {step}: validation loss {loss:.3}"));
        }
        run.save_if_due(&state)?;
    }
    run.finish(&state)?;
    if state.step() < args.steps {
        say(format_args!("stopped step={}", state.step()));
        return Ok(StopSignal::EXIT_CODE.into());
    }

    export(args, &store, &spec.base)?;
    if let Some(path) = &args.logits {
        let (tokens, _) = data.training[0].tensors(&device)?;
        safetensors::save(
            &HashMap::from([("logits", evaluating.logits(&tokens, 0)?), ("tokens", tokens)]),
            path,
        )?;
    }
    let history = run.history()?;
    for metric in ["loss", VALIDATION_LOSS] {
        note(Chart::new().run("finetune_llama", &history).metric(metric));
    }
    evaluate::show_answer("After:", &evaluating, &data, &tokenizer, &device)?;
    let (step, loss) = (state.step(), state.update_loss().unwrap_or(f64::NAN));
    say(format_args!("done step={step} loss={loss:.4} state={}", fingerprint(&state)?));
    Ok(ExitCode::SUCCESS)
}

fn read_config(path: &Path) -> Result<Config> {
    Config::parse(&common::read_text(path)?)
        .with_context(|| format!("cannot use {}", path.display()))
}

/// A run that has tied its head stays so.
fn was_trained_tied(head: &Checkpoint) -> bool {
    #[derive(Deserialize)]
    struct Stored {
        model: StoredModel,
    }
    #[derive(Deserialize)]
    struct StoredModel {
        is_tied: bool,
    }
    head.settings::<Stored>("config").is_ok_and(|stored| stored.model.is_tied)
}

impl ModelSpec {
    fn build(&self, precision: Precision) -> Result<Built> {
        let dtype = match precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
        };
        let rng = Rng::seeded(0);
        let params = Params::seeded(0, &self.device).with_base(self.base.clone());
        params.freeze(|name| !Lora::is_adapter(name));
        let lora = self.recipe.lora(&rng)?;
        let [training, evaluating] = [params.builder(), params.detached_builder()].map(|builder| {
            // Under this prefix the parameters have PEFT's names, so an imported adapter fits.
            let builder = builder.to_dtype(dtype).pp(peft::PREFIX);
            lora.apply_to(builder, |builder| Llama::new(&self.config, &builder))
        });
        let (training, evaluating) = (training?, evaluating?);

        // Some files repeat a tied head, or hold a table that the model computes.
        let mut unused = params.report().unused;
        unused.retain(|name| name != "lm_head.weight" && !name.ends_with("inv_freq"));
        ensure!(
            unused.is_empty(),
            "the model has weights that its config.json has no place for: {unused:?}"
        );
        Ok(Built { params, rng, training, evaluating })
    }
}

fn export(args: &Args, store: &Store, base: &Base) -> Result<()> {
    let default = if args.merge { "runs/merged" } else { "runs/adapter" };
    let out = args.out.as_deref().unwrap_or(Path::new(default));
    let head = store.checkpoint(&Pick::Head)?;
    let exported = if args.merge {
        head.export_merged(out, base, &ExportOptions::new())?
    } else {
        head.export_adapter(out, Some(base), &ExportOptions::new())?
    };
    note(format_args!("Exported step {} to {}", head.info().step, out.display()));
    for line in exported.notes {
        note(format_args!("Note: {line}."));
    }
    note(format_args!("The best checkpoint is {}@lowest:{VALIDATION_LOSS}", args.store.display()));
    Ok(())
}
