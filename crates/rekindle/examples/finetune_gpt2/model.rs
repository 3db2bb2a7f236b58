//! GPT-2, with the names and layouts of its Hugging Face weights.

use candle_core::{D, Module, ModuleT, Result, Tensor};
use candle_nn::{Embedding, Linear, VarBuilder, ops::softmax};
use rekindle::{
    prelude::*,
    state::Stream,
    train::{LayerNorm, layer_norm},
};
use serde::{Deserialize, Serialize};

/// The part of `config.json` that the model needs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    pub layer_norm_epsilon: f64,
    pub resid_pdrop: f32,
}

pub struct Gpt2 {
    wte: Embedding,
    wpe: Tensor,
    blocks: Vec<Block>,
    ln_f: LayerNorm,
}

struct Block {
    ln_1: LayerNorm,
    c_attn: Linear,
    attn_proj: Linear,
    ln_2: LayerNorm,
    c_fc: Linear,
    mlp_proj: Linear,
    dropout: Dropout,
    heads: usize,
}

impl Gpt2 {
    pub fn new(config: &Config, builder: VarBuilder, masks: Stream) -> Result<Self> {
        let Config { vocab_size, n_positions, n_embd, n_layer, layer_norm_epsilon, .. } = *config;
        let block = |layer| Block::new(config, builder.pp("h").pp(layer), masks.clone());
        Ok(Self {
            wte: candle_nn::embedding(vocab_size, n_embd, builder.pp("wte"))?,
            wpe: builder.get((n_positions, n_embd), "wpe.weight")?,
            blocks: (0..n_layer).map(block).collect::<Result<_>>()?,
            ln_f: layer_norm(n_embd, layer_norm_epsilon, builder.pp("ln_f"))?,
        })
    }

    /// The mean loss of predicting each token of the windows from those before it.
    pub fn loss(&self, windows: &Tensor) -> Result<Tensor> {
        let length = windows.dim(1)? - 1;
        let logits = self.logits(&windows.narrow(1, 0, length)?, true)?.flatten_to(1)?;
        candle_nn::loss::cross_entropy(&logits, &windows.narrow(1, 1, length)?.flatten_all()?)
    }

    pub fn logits(&self, tokens: &Tensor, train: bool) -> Result<Tensor> {
        let length = tokens.dim(1)?;
        let mask = Tensor::tril2(length, self.wpe.dtype(), tokens.device())?.log()?;
        let embedded = self.wte.forward(tokens)?.broadcast_add(&self.wpe.narrow(0, 0, length)?)?;
        let xs =
            self.blocks.iter().try_fold(embedded, |xs, block| block.forward(&xs, &mask, train))?;
        xs.apply(&self.ln_f)?.apply(&Linear::new(self.wte.embeddings().clone(), None))
    }
}

impl Block {
    fn new(config: &Config, builder: VarBuilder, masks: Stream) -> Result<Self> {
        let width = config.n_embd;
        let norm = |name| layer_norm(width, config.layer_norm_epsilon, builder.pp(name));
        // GPT-2 keeps its matrices transposed.
        let linear = |inputs: usize, outputs: usize, name| -> Result<Linear> {
            let builder = builder.pp(name);
            let weight = builder.get((inputs, outputs), "weight")?;
            Ok(Linear::new(weight.t()?, Some(builder.get(outputs, "bias")?)))
        };
        Ok(Self {
            ln_1: norm("ln_1")?,
            c_attn: linear(width, 3 * width, "attn.c_attn")?,
            attn_proj: linear(width, width, "attn.c_proj")?,
            ln_2: norm("ln_2")?,
            c_fc: linear(width, 4 * width, "mlp.c_fc")?,
            mlp_proj: linear(4 * width, width, "mlp.c_proj")?,
            dropout: Dropout::new(config.resid_pdrop, masks)?,
            heads: config.n_head,
        })
    }

    fn forward(&self, xs: &Tensor, mask: &Tensor, train: bool) -> Result<Tensor> {
        let attended = self.attend(&xs.apply(&self.ln_1)?, mask)?.apply(&self.attn_proj)?;
        let xs = (xs + self.dropout.forward_t(&attended, train)?)?;
        let mixed = xs.apply(&self.ln_2)?.apply(&self.c_fc)?.gelu()?.apply(&self.mlp_proj)?;
        xs + self.dropout.forward_t(&mixed, train)?
    }

    fn attend(&self, xs: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, length, width) = xs.dims3()?;
        let head_width = width / self.heads;
        let all = xs.apply(&self.c_attn)?.reshape((batch, length, 3, self.heads, head_width))?;
        let part = |index| all.get_on_dim(2, index)?.transpose(1, 2)?.contiguous();
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / (head_width as f64).sqrt())?;
        let mixed = softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&part(2)?)?;
        mixed.transpose(1, 2)?.reshape(xs.shape())
    }
}
