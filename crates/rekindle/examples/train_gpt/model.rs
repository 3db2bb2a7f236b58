//! A small GPT over bytes.

use candle_core::{D, Module, ModuleT, Result, Tensor};
use candle_nn::{Embedding, Init, Linear, VarBuilder, linear, ops::softmax};
use rekindle::{
    prelude::*,
    state::Stream,
    train::{LayerNorm, layer_norm},
};
use serde::Serialize;

const VOCABULARY: usize = 256;

#[derive(Clone, Copy, Serialize)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub context: usize,
    pub dropout: f32,
}

pub struct Gpt {
    tokens: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
    /// Minus infinity wherever a position would look ahead.
    causal_mask: Tensor,
}

struct Block {
    attention_norm: LayerNorm,
    query_key_value: Linear,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    mlp_in: Linear,
    mlp_out: Linear,
    dropout: Dropout,
    heads: usize,
}

impl Gpt {
    pub fn new(shape: &Shape, builder: VarBuilder, masks: Stream) -> Result<Self> {
        let Shape { layers, width, context, .. } = *shape;
        let small = Init::Randn { mean: 0., stdev: 0.1 };
        let tokens = builder.get_with_hints((VOCABULARY, width), "tokens.weight", small)?;
        let block = |layer| Block::new(shape, builder.pp("blocks").pp(layer), masks.clone());
        let looks_ahead =
            |cell| if cell % context > cell / context { f32::NEG_INFINITY } else { 0. };
        let causal_mask =
            Tensor::from_iter((0..context * context).map(looks_ahead), builder.device())?;
        Ok(Self {
            positions: builder.get_with_hints((context, width), "positions.weight", small)?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            norm: layer_norm(width, 1e-5, builder.pp("norm"))?,
            head: Linear::new(tokens.clone(), None),
            tokens: Embedding::new(tokens, width),
            causal_mask: causal_mask.reshape((context, context))?,
        })
    }

    /// The mean loss of predicting each byte of the windows from those before it.
    pub fn loss(&self, windows: &Tensor) -> Result<Tensor> {
        let length = windows.dim(1)? - 1;
        let logits = self.logits(&windows.narrow(1, 0, length)?, true)?;
        candle_nn::loss::cross_entropy(
            &logits.flatten_to(1)?,
            &windows.narrow(1, 1, length)?.flatten_all()?,
        )
    }

    /// Continues `text` by `count` bytes.
    pub fn sample(&self, mut text: Vec<u8>, count: usize, stream: &Stream) -> Result<Vec<u8>> {
        const TEMPERATURE: f64 = 0.7;
        for _ in 0..count {
            let recent = &text[text.len().saturating_sub(self.positions.dim(0)?)..];
            let tokens = Tensor::from_iter(
                recent.iter().map(|&byte| u32::from(byte)),
                self.positions.device(),
            )?;
            let logits =
                self.logits(&tokens.unsqueeze(0)?, false)?.get(0)?.get(recent.len() - 1)?;
            let gumbel_noise = stream.rand_like(&logits)?.log()?.neg()?.log()?.neg()?;
            text.push(
                ((logits / TEMPERATURE)? + gumbel_noise)?.argmax(0)?.to_scalar::<u32>()? as u8
            );
        }
        Ok(text)
    }

    fn logits(&self, tokens: &Tensor, train: bool) -> Result<Tensor> {
        let length = tokens.dim(1)?;
        let mask = self.causal_mask.narrow(0, 0, length)?.narrow(1, 0, length)?;
        let embedded =
            self.tokens.forward(tokens)?.broadcast_add(&self.positions.narrow(0, 0, length)?)?;
        let xs =
            self.blocks.iter().try_fold(embedded, |xs, block| block.forward(&xs, &mask, train))?;
        xs.apply(&self.norm)?.apply(&self.head)
    }
}

impl Block {
    fn new(shape: &Shape, builder: VarBuilder, masks: Stream) -> Result<Self> {
        let width = shape.width;
        Ok(Self {
            attention_norm: layer_norm(width, 1e-5, builder.pp("attention_norm"))?,
            query_key_value: linear(width, 3 * width, builder.pp("query_key_value"))?,
            attention_out: linear(width, width, builder.pp("attention_out"))?,
            mlp_norm: layer_norm(width, 1e-5, builder.pp("mlp_norm"))?,
            mlp_in: linear(width, 4 * width, builder.pp("mlp_in"))?,
            mlp_out: linear(4 * width, width, builder.pp("mlp_out"))?,
            dropout: Dropout::new(shape.dropout, masks)?,
            heads: shape.heads,
        })
    }

    fn forward(&self, xs: &Tensor, mask: &Tensor, train: bool) -> Result<Tensor> {
        let attended = self.attend(&xs.apply(&self.attention_norm)?, mask)?;
        let xs = (xs + self.dropout.forward_t(&attended, train)?)?;
        let mixed = xs.apply(&self.mlp_norm)?.apply(&self.mlp_in)?.relu()?.apply(&self.mlp_out)?;
        xs + self.dropout.forward_t(&mixed, train)?
    }

    fn attend(&self, xs: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, length, width) = xs.dims3()?;
        let head_width = width / self.heads;
        let all = xs.apply(&self.query_key_value)?;
        let part = |index: usize| {
            let part = all.narrow(2, index * width, width)?;
            part.reshape((batch, length, self.heads, head_width))?.transpose(1, 2)?.contiguous()
        };
        let scores = (part(0)? / (head_width as f64).sqrt())?.matmul(&part(1)?.t()?)?;
        // `softmax_last_dim` is faster, but has no backward pass.
        let mixed = softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&part(2)?)?;
        mixed.transpose(1, 2)?.reshape((batch, length, width))?.apply(&self.attention_out)
    }
}
