//! Llama, under transformers' names. It knows nothing of LoRA.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use rekindle::nn::{
    Embedding, Linear, Recompute, RmsNorm, embedding, linear_b, linear_no_bias,
    loss::CrossEntropy,
    ops::{sdpa, silu_mul},
    rms_norm,
    rotary_emb::rope,
};

use super::config::Config;

pub struct Llama {
    tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    rope_frequencies: Tensor,
    /// Activation checkpointing around each layer.
    pub recompute: Option<Recompute>,
}

#[derive(Clone)]
struct Layer {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_dim: usize,
}

impl Llama {
    pub fn new(config: &Config, builder: &VarBuilder) -> Result<Self> {
        let body = builder.pp("model");
        let tokens = embedding(config.vocabulary, config.width, body.pp("embed_tokens"))?;
        let mut layers = Vec::new();
        for layer in 0..config.layers {
            layers.push(Layer::new(config, &body.pp("layers").pp(layer))?);
        }
        let head = if config.is_tied {
            Linear::new(tokens.embeddings().clone(), None)
        } else {
            linear_no_bias(config.width, config.vocabulary, builder.pp("lm_head"))?
        };
        Ok(Self {
            tokens,
            layers,
            norm: rms_norm(config.width, config.norm_eps, body.pp("norm"))?,
            head,
            rope_frequencies: Tensor::new(config.rope_frequencies(), builder.device())?,
            recompute: None,
        })
    }

    /// The mean loss of predicting `labels`, which are the next tokens, or -100 where none counts.
    pub fn loss(&self, tokens: &Tensor, labels: &Tensor) -> Result<Tensor> {
        CrossEntropy::new().of_head(&self.head, &self.hidden(tokens)?, labels)
    }

    /// The logits from position `start` on.
    pub fn logits(&self, tokens: &Tensor, start: usize) -> Result<Tensor> {
        let hidden = self.hidden(tokens)?;
        hidden.narrow(1, start, hidden.dim(1)? - start)?.apply(&self.head)?.to_dtype(DType::F32)
    }

    fn hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        let mut xs = self.tokens.forward(tokens)?;
        let positions = Tensor::arange(0., tokens.dim(1)? as f32, tokens.device())?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&self.rope_frequencies)?;
        let cos = angles.cos()?.to_dtype(xs.dtype())?;
        let sin = angles.sin()?.to_dtype(xs.dtype())?;
        for layer in &self.layers {
            xs = match &self.recompute {
                Some(recompute) => {
                    let layer = layer.clone();
                    recompute
                        .run([&xs, &cos, &sin], move |[xs, cos, sin]| layer.forward(xs, cos, sin))?
                }
                None => layer.forward(&xs, &cos, &sin)?,
            };
        }
        xs.apply(&self.norm)
    }
}

impl Layer {
    fn new(config: &Config, builder: &VarBuilder) -> Result<Self> {
        let &Config { width, mlp_width, heads, key_heads, head_dim, norm_eps, .. } = config;
        let attention = |inputs, outputs, name| {
            linear_b(inputs, outputs, config.attention_bias, builder.pp("self_attn").pp(name))
        };
        let mlp = |inputs, outputs, name| {
            linear_b(inputs, outputs, config.mlp_bias, builder.pp("mlp").pp(name))
        };
        Ok(Self {
            attention_norm: rms_norm(width, norm_eps, builder.pp("input_layernorm"))?,
            q: attention(width, heads * head_dim, "q_proj")?,
            k: attention(width, key_heads * head_dim, "k_proj")?,
            v: attention(width, key_heads * head_dim, "v_proj")?,
            out: attention(heads * head_dim, width, "o_proj")?,
            mlp_norm: rms_norm(width, norm_eps, builder.pp("post_attention_layernorm"))?,
            gate: mlp(width, mlp_width, "gate_proj")?,
            up: mlp(width, mlp_width, "up_proj")?,
            down: mlp(mlp_width, width, "down_proj")?,
            head_dim,
        })
    }

    fn forward(&self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = xs.dims3()?;
        let normed = xs.apply(&self.attention_norm)?;
        let heads = |linear| {
            normed.apply(linear)?.reshape((batch, length, (), self.head_dim))?.transpose(1, 2)
        };
        let q = rope(&heads(&self.q)?, cos, sin)?;
        let k = rope(&heads(&self.k)?, cos, sin)?;
        let scale = (self.head_dim as f32).powf(-0.5);
        let mixed = sdpa(&q, &k, &heads(&self.v)?, None, true, scale, 1.)?;
        let mixed = mixed.transpose(1, 2)?.reshape((batch, length, ()))?;
        let xs = (xs + mixed.apply(&self.out)?)?;

        let normed = xs.apply(&self.mlp_norm)?;
        let hidden = silu_mul(&normed.apply(&self.gate)?, &normed.apply(&self.up)?)?;
        xs + hidden.apply(&self.down)?
    }
}
