//! BERT with a classifier, under the names of transformers' `BertForSequenceClassification`.

use anyhow::ensure;
use candle_core::{IndexOp, Module, Result, Tensor};
use candle_nn::VarBuilder;
use rekindle::nn::{
    Embedding, LayerNorm, Linear, embedding, layer_norm, linear,
    ops::{gelu_erf, sdpa},
};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    hidden_act: String,
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
    vocab_size: usize,
    type_vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    pub max_position_embeddings: usize,
    layer_norm_eps: f64,
}

pub struct Classifier {
    words: Embedding,
    positions: Embedding,
    token_types: Embedding,
    norm: LayerNorm,
    layers: Vec<Layer>,
    pooler: Linear,
    head: Linear,
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Residual,
    intermediate: Linear,
    output: Residual,
    heads: usize,
}

/// A projection that is added to its block's input, and then normalized.
struct Residual {
    dense: Linear,
    norm: LayerNorm,
}

impl Config {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let config: Self = serde_json::from_str(text)?;
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        let found = (&*config.model_type, &*config.hidden_act, positions, config.is_decoder);
        ensure!(
            found == ("bert", "gelu", "absolute", false),
            "this example takes a BERT encoder with GELU and absolute positions, and its \
             model_type, hidden_act, position_embedding_type and is_decoder are {found:?}"
        );
        Ok(config)
    }
}

impl Classifier {
    /// `body` gives the pretrained layers, and `head` the new one.
    pub fn new(
        config: &Config,
        labels: usize,
        body: &VarBuilder,
        head: VarBuilder,
    ) -> Result<Self> {
        let width = config.hidden_size;
        let tables = body.pp("embeddings");
        let table = |count, name| embedding(count, width, tables.pp(name));
        let mut layers = Vec::new();
        for layer in 0..config.num_hidden_layers {
            layers.push(Layer::new(config, &body.pp("encoder.layer").pp(layer))?);
        }
        Ok(Self {
            words: table(config.vocab_size, "word_embeddings")?,
            positions: table(config.max_position_embeddings, "position_embeddings")?,
            token_types: table(config.type_vocab_size, "token_type_embeddings")?,
            norm: layer_norm(width, config.layer_norm_eps, tables.pp("LayerNorm"))?,
            layers,
            pooler: linear(width, width, body.pp("pooler.dense"))?,
            head: linear(width, labels, head)?,
        })
    }

    /// `tokens` are `(batch, length)`, with no padding.
    pub fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let positions = Tensor::arange(0, tokens.dim(1)? as u32, tokens.device())?;
        let embedded =
            (self.words.forward(tokens)? + self.token_types.forward(&tokens.zeros_like()?)?)?;
        let mut xs =
            embedded.broadcast_add(&self.positions.forward(&positions)?)?.apply(&self.norm)?;
        for layer in &self.layers {
            xs = layer.forward(&xs)?;
        }
        let first_token = xs.i((.., 0))?;
        first_token.apply(&self.pooler)?.tanh()?.apply(&self.head)
    }
}

impl Layer {
    fn new(config: &Config, builder: &VarBuilder) -> Result<Self> {
        let &Config { hidden_size: width, intermediate_size: inner_width, .. } = config;
        let projection = |name| linear(width, width, builder.pp("attention.self").pp(name));
        Ok(Self {
            query: projection("query")?,
            key: projection("key")?,
            value: projection("value")?,
            attention_output: Residual::new(config, width, &builder.pp("attention.output"))?,
            intermediate: linear(width, inner_width, builder.pp("intermediate.dense"))?,
            output: Residual::new(config, inner_width, &builder.pp("output"))?,
            heads: config.num_attention_heads,
        })
    }

    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let (batch, length, width) = xs.dims3()?;
        let split =
            |linear| xs.apply(linear)?.reshape((batch, length, self.heads, ()))?.transpose(1, 2);
        let (query, key, value) = (split(&self.query)?, split(&self.key)?, split(&self.value)?);
        let scale = (query.dim(3)? as f32).powf(-0.5);
        let mixed = sdpa(&query, &key, &value, None, false, scale, 1.)?;
        let mixed = mixed.transpose(1, 2)?.reshape((batch, length, width))?;
        let xs = self.attention_output.forward(&mixed, xs)?;
        self.output.forward(&gelu_erf(&xs.apply(&self.intermediate)?)?, &xs)
    }
}

impl Residual {
    fn new(config: &Config, inputs: usize, builder: &VarBuilder) -> Result<Self> {
        Ok(Self {
            dense: linear(inputs, config.hidden_size, builder.pp("dense"))?,
            norm: layer_norm(config.hidden_size, config.layer_norm_eps, builder.pp("LayerNorm"))?,
        })
    }

    fn forward(&self, hidden: &Tensor, input: &Tensor) -> Result<Tensor> {
        (hidden.apply(&self.dense)? + input)?.apply(&self.norm)
    }
}
