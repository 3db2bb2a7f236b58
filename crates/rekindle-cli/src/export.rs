//! `rekindle export`.

use std::{fmt::Write, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{
    ArgGroup, Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use rekindle::{
    candle_core::DType,
    checkpoint::{Checkpoint, ExportOptions, Exported},
    weights::Base,
};
use serde_json::json;

use crate::{
    location::{Access, CHECKPOINT, Location, follow_head},
    output::Output,
    text::{self, count},
};

#[derive(Args)]
#[command(group = ArgGroup::new("folder").args(["adapter", "merge"]))]
pub struct Export {
    #[arg(help = CHECKPOINT)]
    store: Location,
    /// The safetensors file to write; with --adapter or --merge, the folder
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Write LoRA's adapters as a folder for PEFT
    #[arg(long, conflicts_with = "max_shard_size")]
    adapter: bool,
    /// Write the base with all that was trained in it, as a whole folder for transformers
    #[arg(long, requires = "base")]
    merge: bool,
    /// The folder of the model that was fine-tuned; its hash is checked
    #[arg(long, value_name = "DIR", requires = "folder")]
    base: Option<PathBuf>,
    /// Leave out frozen weights and buffers
    #[arg(long, conflicts_with = "folder")]
    trainable_only: bool,
    /// The component whose tensors to write
    #[arg(long, value_name = "NAME", default_value = rekindle::state::MODEL)]
    component: String,
    /// Cast floating-point tensors
    #[arg(long, value_parser = PossibleValuesParser::new(["f16", "bf16", "f32", "f64"]).try_map(|name| name.parse::<DType>()))]
    dtype: Option<DType>,
    /// Past this size, such as 5GB, write shards and an index
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    max_shard_size: Option<u64>,
    #[command(flatten)]
    access: Access,
}

impl Export {
    pub fn run(self, output: Output) -> Result<ExitCode> {
        let base = self.base.as_ref().map(Base::open).transpose()?;
        let (checkpoint, exported) = follow_head(|| {
            let checkpoint = self.access.checkpoint(&self.store)?;
            let exported = self.write(&checkpoint, base.as_ref())?;
            Ok((checkpoint, exported))
        })?;
        let mut value = serde_json::to_value(&exported)?;
        value["checkpoint"] = json!(checkpoint.info());
        output.done(&value, describe(&checkpoint, &exported)?)
    }

    fn write(&self, checkpoint: &Checkpoint, base: Option<&Base>) -> Result<Exported> {
        let options = self.options();
        let exported = match base {
            Some(base) if self.merge => checkpoint.export_merged(&self.out, base, &options),
            _ if self.adapter => checkpoint.export_adapter(&self.out, base, &options),
            _ => checkpoint.export(&self.out, &options),
        };
        Ok(exported?)
    }

    fn options(&self) -> ExportOptions {
        let mut options = ExportOptions::new().component(&self.component);
        if let Some(dtype) = self.dtype {
            options = options.dtype(dtype);
        }
        if let Some(size) = self.max_shard_size {
            options = options.max_shard_size(size);
        }
        if self.trainable_only {
            options = options.trainable_only();
        }
        options
    }
}

fn describe(checkpoint: &Checkpoint, exported: &Exported) -> Result<String> {
    let (tensors, step) = (count(exported.tensors, "tensor"), checkpoint.info().step);
    let mut text = format!("Wrote {tensors} ({}) of step {step} to", text::size(exported.size));
    for file in &exported.files {
        write!(text, "\n  {}", file.display())?;
    }
    if !exported.removed.is_empty() {
        text += "\nRemoved an earlier export's";
    }
    for file in &exported.removed {
        write!(text, "\n  {}", file.display())?;
    }
    for note in &exported.notes {
        write!(text, "\nNote: {note}.")?;
    }
    if checkpoint.info().abandoned {
        text += "\nThat checkpoint was abandoned by a rollback: the head does not descend from it.";
    }
    Ok(text)
}
