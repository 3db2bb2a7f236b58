//! Fine-tunes the top of a pretrained GPT-2, and exports it for transformers.

#[path = "../common/mod.rs"]
mod common;
mod model;

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor, safetensors};
use clap::Parser;
use common::{
    console::{self, note, say},
    hub, read,
};
use model::{Config, Gpt2};
use rekindle::{checkpoint::ExportOptions, prelude::*};
use serde_json::json;
use twox_hash::XxHash3_128;

const WINDOW: usize = 33;
const BATCH: usize = 2;
/// Its hash is in the checkpoints of every run that has learnt it, so it must never change.
const BUILT_IN: &str = include_str!("default.txt");

/// Fine-tunes the top of a pretrained GPT-2, and exports it for transformers. Stop it at any
/// moment, and start it again.
#[derive(Parser)]
struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "distilbert/distilgpt2")]
    model: PathBuf,
    /// Where a model from the hub is kept
    #[arg(long, value_name = "DIR", default_value = "runs/downloads")]
    downloads: PathBuf,
    /// The text to learn [default: a short piece of Rust]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Where the checkpoints go
    #[arg(long, value_name = "DIR_OR_URL", default_value = "runs/finetune_gpt2")]
    store: PathBuf,
    /// The folder to export to
    #[arg(long, value_name = "DIR", default_value = "runs/finetuned")]
    out: PathBuf,
    /// The step to end at; raise it to extend a finished run
    #[arg(long, value_name = "N", default_value_t = 40)]
    steps: u64,
    /// Steps between saves
    #[arg(long, value_name = "N", default_value_t = 10)]
    save_every: u64,
    /// How many blocks to train, from the top; the rest is frozen, and is stored only once
    #[arg(long, value_name = "N", default_value_t = 2)]
    top_layers: usize,
    /// Write the opening `tokens` and their `logits` here, to check another runtime against
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

fn main() -> ExitCode {
    console::run(|| finetune(&Args::parse()))
}

fn finetune(args: &Args) -> Result<ExitCode> {
    let stop = StopSignal::install()?;
    let device = select_device()?;
    let plain_copy = args.downloads.join(&args.model);
    let is_copied = !args.model.is_dir() && plain_copy.join(hub::WEIGHTS).exists();
    let folder =
        if is_copied { plain_copy } else { hub::folder(&args.model, Some(&args.downloads))? };
    let config: Config = serde_json::from_slice(&read(&folder.join(hub::CONFIG))?)
        .with_context(|| format!("{} is not a GPT-2", folder.display()))?;
    let tokens = tokenize(&folder, args.text.as_deref())?;

    let (params, rng) = (pretrained(&folder, &device)?, Rng::seeded(0));
    let top = config.n_layer.saturating_sub(args.top_layers)..config.n_layer;
    let trained = Vec::from_iter(top.map(|layer| format!(".h.{layer}.")).chain([".ln_f.".into()]));
    params.freeze(move |name| !trained.iter().any(|part| name.contains(part)));
    let model = Gpt2::new(&config, params.builder().pp("transformer"), rng.stream("dropout"))?;
    let lacking = params.report().seeded;
    ensure!(lacking.is_empty(), "{} lacks the weights {lacking:?}", folder.display());

    let optimizer = AdamW::new(&params, AdamConfig::new(1e-4))?;
    let text = XxHash3_128::oneshot(&serde_json::to_vec(&tokens)?);
    let mut state = TrainingState::new(params, optimizer, rng)
        .with_sampler(Sampler::shuffled(tokens.len() / WINDOW, BATCH, 0)?)
        .with_clipping(Clipping::L2(1.))
        .with_config(&json!({ "model": config, "text": format!("{text:032x}") }));
    let store = Store::open(&args.store)?;
    let mut run = Checkpointer::new(&store, "finetune_gpt2")
        .every_steps(args.save_every)
        .keep_last(2)
        .on_stop(&stop)
        .on_commit(|saved| say(format_args!("saved step={}", saved.step)))
        .resume(&mut state)?;

    let windows = |indices: &[usize]| {
        let tokens = indices.iter().flat_map(|index| &tokens[index * WINDOW..][..WINDOW]);
        Tensor::from_iter(tokens.copied(), &device)?.reshape((indices.len(), WINDOW))
    };
    if run.resumed().is_some() {
        say(format_args!("resumed step={}", state.step()));
    } else {
        let sample = windows(&[0])?;
        rekindle::train::check_gradients(state.params(), state.rng(), || model.loss(&sample))?;
    }
    while state.step() < args.steps && !stop.requested() {
        let loss = model.loss(&windows(&state.next_indices()?)?)?;
        state.backward_step(&loss)?;
        note(format_args!("step {}: loss {:.3}", state.step(), loss.to_scalar::<f32>()?));
        run.save_if_due(&state)?;
    }
    run.finish(&state)?;
    if state.step() < args.steps {
        say(format_args!("stopped step={}", state.step()));
        return Ok(StopSignal::EXIT_CODE.into());
    }

    export(&store, &folder, &args.out)?;
    if let Some(path) = &args.logits {
        let opening = windows(&[0])?;
        let tensors = [("logits", model.logits(&opening, false)?), ("tokens", opening)];
        safetensors::save(&HashMap::from(tensors), path)?;
    }
    let (step, loss) = (state.step(), state.loss().unwrap_or(f64::NAN));
    say(format_args!("done step={step} loss={loss:.4} state={}", fingerprint(&state)?));
    Ok(ExitCode::SUCCESS)
}

fn pretrained(folder: &Path, device: &Device) -> Result<Params> {
    let weights = safetensors::load_buffer(&read(&folder.join(hub::WEIGHTS))?, &Device::Cpu)?;
    // Some releases of GPT-2 have the prefix, and some do not.
    let rename = |name: &str| format!("transformer.{}", name.trim_start_matches("transformer."));
    let weights = weights.into_iter().map(|(name, tensor)| (rename(&name), tensor));
    Ok(Params::seeded(0, device).starting_from(weights))
}

fn tokenize(folder: &Path, text: Option<&Path>) -> Result<Vec<u32>> {
    let bytes = text.map_or_else(|| Ok(BUILT_IN.into()), read)?;
    let tokens = common::encode(&common::tokenizer(folder)?, &common::decode(&bytes))?;
    let (found, needed) = (tokens.len(), BATCH * WINDOW);
    ensure!(found >= needed, "the text has {found} tokens, and needs at least {needed}");
    Ok(tokens)
}

/// Makes `out` a folder that `from_pretrained` takes.
fn export(store: &Store, original: &Path, out: &Path) -> Result<()> {
    store.checkpoint(&Pick::Head)?.export(out.join(hub::WEIGHTS), &ExportOptions::new())?;
    for file in [hub::CONFIG, hub::TOKENIZER] {
        fs::write(out.join(file), read(&original.join(file))?)?;
    }
    note(format_args!("Exported to {}", out.display()));
    Ok(())
}
