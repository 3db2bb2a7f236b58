//! The adapters' and the optimizer's settings.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use rekindle::{
    checkpoint::{Checkpoint, ErrorKind},
    nn::Lora,
    prelude::*,
    state::MODEL,
    weights::{LoraSettings, ModelSettings, peft::Matrix},
};

const ALL_LINEAR: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// A setting that is not given is that of the store's checkpoint. So an adapter that was imported
/// goes on as it was trained, with no flags.
#[derive(Args)]
pub struct Flags {
    /// The adapters' rank [default: 8]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// An adapter's output is scaled by alpha / rank [default: 16]
    #[arg(long)]
    alpha: Option<f64>,
    /// The dropout on an adapter's input [default: 0]
    #[arg(long, value_name = "P")]
    dropout: Option<f32>,
    /// The layers to adapt, such as `q_proj,v_proj` [default: all in the blocks]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    targets: Option<Vec<String>>,
    /// The learning rate, after a warm-up of 10 steps [default: 0.001]
    #[arg(long)]
    lr: Option<f64>,
}

pub struct Recipe {
    rank: usize,
    alpha: f64,
    dropout: f32,
    targets: Vec<String>,
    pub optimizer: AdamConfig,
}

impl Recipe {
    pub fn new(flags: &Flags, head: Option<&Checkpoint>) -> Result<Self> {
        let mut recipe = Self {
            rank: 8,
            alpha: 16.,
            dropout: 0.,
            targets: ALL_LINEAR.map(String::from).into(),
            optimizer: AdamConfig::new(1e-3).weight_decay(0.),
        };
        if let Some(head) = head {
            recipe.take_from(head)?;
        }
        Ok(Self {
            rank: flags.rank.unwrap_or(recipe.rank),
            alpha: flags.alpha.unwrap_or(recipe.alpha),
            dropout: flags.dropout.unwrap_or(recipe.dropout),
            targets: flags.targets.clone().unwrap_or(recipe.targets),
            optimizer: flags.lr.map_or(recipe.optimizer, |lr| recipe.optimizer.lr(lr)),
        })
    }

    fn take_from(&mut self, head: &Checkpoint) -> Result<()> {
        match head.settings("optimizer") {
            // An adapter may have been imported without one.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            stored => self.optimizer = stored?,
        }
        let model: ModelSettings = head.settings(MODEL)?;
        let Some(LoraSettings { alpha, dropout, targets, .. }) = model.lora else { return Ok(()) };
        (self.alpha, self.dropout) = (alpha, dropout);

        let mut layers = BTreeSet::new();
        for (name, tensor) in &head.describe().components[MODEL].tensors {
            if let Some(matrix) = Matrix::parse(name).filter(|matrix| matrix.is_down) {
                self.rank = tensor.shape.first().copied().unwrap_or(self.rank);
                layers.insert(matrix.layer.to_owned());
            }
        }
        // An import has no targets, so each of its layers is one.
        self.targets = Vec::from_iter(if targets.is_empty() { layers } else { targets });
        Ok(())
    }

    pub fn lora(&self, rng: &Rng) -> Result<Lora> {
        let dropout = Dropout::new(self.dropout, rng.stream("dropout"))?;
        Ok(Lora::new(self.rank, &self.targets).alpha(self.alpha).dropout(dropout))
    }
}
