//! A Llama's `config.json`. A setting that the model does not implement is an error, since it would
//! otherwise compute something else in silence.

use std::{collections::BTreeMap, f64::consts::TAU};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// What has no effect on the logits.
const DESCRIPTIVE: [&str; 12] = [
    "architectures",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "dtype",
    "torch_dtype",
    "initializer_range",
    "is_llama_config",
    "pretraining_tp",
    "transformers_version",
    "transformers.js_config",
    "use_cache",
];

/// With transformers' defaults filled in.
#[derive(Clone, Debug, Serialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    pub max_positions: usize,
    pub norm_eps: f64,
    pub is_tied: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    rope_theta: f64,
    rope_scaling: Scaling,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase", deny_unknown_fields)]
enum Scaling {
    Default {},
    Linear {
        factor: f64,
    },
    /// It scales only past `max_positions`, which no sample reaches.
    Dynamic {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: f64,
    },
}

/// The file's settings that have not been taken yet.
struct Fields(BTreeMap<String, Value>);

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let mut fields = Fields(serde_json::from_str(text)?);
        fields.require("model_type", &json!("llama"))?;
        fields.require("hidden_act", &json!("silu"))?;
        fields.require("attention_dropout", &json!(0))?;
        fields.require("rope_interleaved", &json!(false))?;

        let width: usize = fields.take("hidden_size", 4096)?;
        let heads: usize = fields.take("num_attention_heads", 32)?;
        let (rope_theta, rope_scaling) = take_rope(&mut fields)?;
        let config = Self {
            vocabulary: fields.take("vocab_size", 32000)?,
            width,
            mlp_width: fields.take("intermediate_size", 11008)?,
            layers: fields.take("num_hidden_layers", 32)?,
            heads,
            key_heads: fields.take("num_key_value_heads", heads)?,
            head_dim: fields.take("head_dim", width / heads.max(1))?,
            max_positions: fields.take("max_position_embeddings", 2048)?,
            norm_eps: fields.take("rms_norm_eps", 1e-6)?,
            is_tied: fields.take("tie_word_embeddings", false)?,
            attention_bias: fields.take("attention_bias", false)?,
            mlp_bias: fields.take("mlp_bias", false)?,
            rope_theta,
            rope_scaling,
        };

        let mut unknown = fields.0;
        unknown.retain(|key, value| {
            !value.is_null() && !key.starts_with('_') && !DESCRIPTIVE.contains(&key.as_str())
        });
        ensure!(
            unknown.is_empty(),
            "it sets {}, which this example does not implement",
            json!(unknown)
        );
        Ok(config)
    }

    /// The angle by which each pair of a head's dimensions turns from one position to the next.
    pub fn rope_frequencies(&self) -> Vec<f32> {
        let exponents =
            (0..self.head_dim).step_by(2).map(|index| index as f64 / self.head_dim as f64);
        exponents
            .map(|exponent| self.rope_scaling.apply(self.rope_theta.powf(-exponent)) as f32)
            .collect()
    }
}

/// transformers 5 has all of rope in `rope_parameters`, and earlier ones have two settings.
fn take_rope(fields: &mut Fields) -> Result<(f64, Scaling)> {
    let theta = fields.take("rope_theta", 10_000.)?;
    let parameters = fields.take("rope_parameters", BTreeMap::new())?;
    let scaling = fields.take("rope_scaling", BTreeMap::new())?;
    let mut rope = Fields(parameters.into_iter().chain(scaling).collect());

    let theta = rope.take("rope_theta", theta)?;
    let kind = rope.take("type", json!("default"))?;
    rope.0.entry("rope_type".into()).or_insert(kind);
    let scaling = serde_json::from_value(json!(rope.0)).context(
        "it sets a `rope_scaling` or `rope_parameters` that this example does not implement",
    )?;
    Ok((theta, scaling))
}

impl Scaling {
    fn apply(self, frequency: f64) -> f64 {
        match self {
            Self::Default {} | Self::Dynamic { .. } => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_max_position_embeddings,
            } => {
                // Slow turns are stretched by the whole factor, fast ones not at all.
                let turns = original_max_position_embeddings * frequency / TAU;
                let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor))
                    .clamp(0., 1.);
                frequency * (kept + (1. - kept) / factor)
            }
        }
    }
}

impl Fields {
    fn take<T: for<'a> Deserialize<'a>>(&mut self, key: &str, default: T) -> Result<T> {
        match self.0.remove(key) {
            None | Some(Value::Null) => Ok(default),
            Some(value) => {
                serde_json::from_value(value).with_context(|| format!("its `{key}` is not valid"))
            }
        }
    }

    /// Takes a setting of which only one value is implemented.
    fn require(&mut self, key: &str, implemented: &Value) -> Result<()> {
        let found = self.take(key, implemented.clone())?;
        let is_same_number = found.is_number() && found.as_f64() == implemented.as_f64();
        if found != *implemented && !is_same_number {
            bail!("its `{key}` is {found}, and this example implements only {implemented}");
        }
        Ok(())
    }
}
