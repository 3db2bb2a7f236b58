//! Gives all of a model's adapters one rank and one scale, without changing what they compute.
//!
//! vLLM ignores PEFT's `rank_pattern` and `alpha_pattern`. So smaller adapters are padded with zeros,
//! and a scale that differs goes into `B`.

use candle_core::DType;
use serde_json::{Value as Json, json};

use super::{
    TrainedModel,
    entry::{Adapter, Change, Entry},
};

pub struct OneScale {
    pub rank: usize,
    pub scale: f64,
}

impl OneScale {
    /// Returns `None` if there is no adapter.
    pub fn of<'a>(adapters: impl Iterator<Item = Adapter<'a>> + Clone) -> Option<Self> {
        let rank = adapters.clone().map(|adapter| adapter.rank).max()?;
        let scales = adapters.map(|adapter| adapter.scale);
        let scale = scales.max_by(|left, right| left.abs().total_cmp(&right.abs()))?;
        Some(Self { rank, scale })
    }

    /// Puts the rank and the scale into PEFT's configuration, which has to be an object.
    pub fn set_in(&self, mut config: Json) -> Json {
        config["r"] = json!(self.rank);
        config["lora_alpha"] = alpha_json(self.scale * self.rank as f64);
        config["use_rslora"] = json!(false);
        config["rank_pattern"] = json!({});
        config["alpha_pattern"] = json!({});
        config
    }

    /// An adapter's two matrices, `A` first.
    pub fn entries<'a>(&self, model: &TrainedModel, adapter: &Adapter<'a>) -> [Entry<'a>; 2] {
        let factor = if adapter.scale == self.scale { 1. } else { adapter.scale / self.scale };
        [(adapter.down, 0, 1.), (adapter.up, 1, factor)].map(|(name, dim, factor)| {
            let mut entry = Entry::stored(name, &model.tensors[name]);
            if adapter.rank != self.rank || factor != 1. {
                entry.shape[dim] = self.rank;
                entry.change = Change::Pad { dim, factor };
            }
            // The product with the factor would be rounded in 16 bits.
            if factor != 1. && entry.dtype.size_in_bytes() < 4 {
                entry.dtype = DType::F32;
            }
            entry
        })
    }
}

/// Some servers take only a whole number for alpha, so one that is whole but for rounding is made so.
fn alpha_json(alpha: f64) -> Json {
    let nearest = alpha.round();
    let is_whole = (alpha - nearest).abs() <= alpha.abs() * 1e-12 && nearest.abs() < 1e15;
    if is_whole { json!(nearest as i64) } else { json!(alpha) }
}
