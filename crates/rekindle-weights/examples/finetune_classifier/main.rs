//! Fine-tunes a BERT as a classifier of texts, and exports it for transformers.

#[path = "../common/mod.rs"]
mod common;
mod data;
mod model;

use std::{collections::HashMap, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use candle_core::{Device, safetensors};
use clap::Parser;
use common::console::{self, note, say};
use data::Data;
use model::{Classifier, Config};
use rekindle::{
    checkpoint::ExportOptions,
    nn::{Lora, loss::cross_entropy},
    prelude::*,
    weights::{Task, file_name},
};
use serde_json::json;

/// Samples in a step.
const BATCH: u64 = 6;

/// Fine-tunes a BERT as a classifier of texts, and exports it for transformers. Stop it at any
/// moment, and start it again.
#[derive(Parser)]
struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(
        long,
        value_name = "NAME_OR_DIR",
        default_value = "sentence-transformers/all-MiniLM-L6-v2"
    )]
    model: PathBuf,
    /// A branch, tag or commit on the hub [default: that of the store's checkpoint, or main]
    #[arg(long)]
    revision: Option<String>,
    /// JSON Lines of "text" and "label" [default: reports of trouble with a training run]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Where the checkpoints go
    #[arg(long, value_name = "DIR_OR_URL", default_value = "runs/finetune_classifier")]
    store: PathBuf,
    /// The folder to export to
    #[arg(long, value_name = "DIR", default_value = "runs/classifier")]
    out: PathBuf,
    /// The step to end at; raise it to extend a finished run
    #[arg(long, value_name = "N", default_value_t = 40)]
    steps: u64,
    /// Steps between saves
    #[arg(long, value_name = "N", default_value_t = 10)]
    save_every: u64,
    /// Write the first sample's `tokens` and their `logits` here, to check another runtime against
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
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
    let config_path = pretrained.folder().join(file_name::CONFIG);
    let config = Config::parse(&common::read_text(&config_path)?)
        .with_context(|| format!("cannot use {}", config_path.display()))?;
    let tokenizer = common::tokenizer(pretrained.folder())?;
    let data = Data::load(args.data.as_deref(), &tokenizer, config.max_position_embeddings)?;

    let base = pretrained.open()?;
    let (params, model) = build(&base, &config, data.labels.len(), &device)?;
    let loss_of = |index| {
        let (tokens, label) = data.tensors(index, &device)?;
        cross_entropy(&model.logits(&tokens)?, &label)
    };

    let optimizer = AdamW::new(&params, AdamConfig::new(1e-3))?;
    let mut state = TrainingState::new(params, optimizer, Rng::seeded(0))
        .with_sampler(Sampler::shuffled(data.samples.len(), 1, 0)?)
        .with_accumulation(BATCH)
        .with_clipping(Clipping::L2(1.))
        .with_config(&json!({ "labels": data.labels, "data": data.digest()? }));
    let mut run = Checkpointer::new(&store, "finetune_classifier")
        .every_steps(args.save_every)
        .keep_last(2)
        .on_stop(&stop)
        .on_commit(|saved| say(format_args!("saved step={}", saved.step)))
        .resume(&mut state)?;
    if run.resumed().is_some() {
        say(format_args!("resumed step={}", state.step()));
    }

    while state.step() < args.steps && !stop.requested() {
        for _ in 0..BATCH {
            let index = state.next_indices()?[0];
            state.train_step(|| loss_of(index))?;
        }
        note(format_args!(
            "step {}: loss {:.3}",
            state.step(),
            state.update_loss().unwrap_or(f64::NAN)
        ));
        run.save_if_due(&state)?;
    }
    run.finish(&state)?;
    if state.step() < args.steps {
        say(format_args!("stopped step={}", state.step()));
        return Ok(StopSignal::EXIT_CODE.into());
    }

    let options = ExportOptions::new().task(Task::SequenceClassification).labels(&data.labels);
    let exported = store.checkpoint(&Pick::Head)?.export_merged(&args.out, &base, &options)?;
    note(format_args!("Exported to {}", args.out.display()));
    for line in exported.notes {
        note(format_args!("Note: {line}."));
    }
    if let Some(path) = &args.logits {
        let (tokens, _) = data.tensors(0, &device)?;
        let tensors = [("logits", model.logits(&tokens)?), ("tokens", tokens)];
        safetensors::save(&HashMap::from(tensors), path)?;
    }
    let loss = state.update_loss().unwrap_or(f64::NAN);
    say(format_args!("done step={} loss={loss:.4} state={}", state.step(), fingerprint(&state)?));
    Ok(ExitCode::SUCCESS)
}

/// The adapters, the pooler and a new head train. The rest stays in the base's files.
fn build(
    base: &Base,
    config: &Config,
    labels: usize,
    device: &Device,
) -> Result<(Params, Classifier)> {
    // A BERT that was saved with a head has its body under `bert`, and an early one has other names
    // for its norms. A head that it has is for other labels, so ours must not start from that.
    let prefix =
        if base.tensors().keys().any(|name| name.starts_with("bert.")) { "bert." } else { "" };
    let has_gamma = base.tensors().keys().any(|name| name.ends_with("LayerNorm.gamma"));
    let params =
        Params::seeded(0, device).with_base(base.clone()).with_pretrained_names(move |name| {
            let Some(in_body) = name.strip_prefix("bert.") else { return format!("new.{name}") };
            let name = format!("{prefix}{in_body}");
            if !has_gamma {
                return name;
            }
            name.replace("LayerNorm.weight", "LayerNorm.gamma")
                .replace("LayerNorm.bias", "LayerNorm.beta")
        });
    let is_on_top =
        |name: &str| name.starts_with("classifier.") || name.starts_with("bert.pooler.");
    params.declare_new(is_on_top);
    params.freeze(move |name| !Lora::is_adapter(name) && !is_on_top(name));

    let lora = Lora::new(8, ["query", "value"]).alpha(16.);
    let model = lora.apply_to(params.builder(), |builder| {
        Classifier::new(config, labels, &builder.pp("bert"), builder.pp("classifier"))
    })?;
    Ok((params, model))
}
