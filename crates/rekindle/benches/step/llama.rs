//! A Llama in the shape of `SmolLM2-135M`, with random weights.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use rekindle::nn::{
    Embedding, Linear, Recompute, RmsNorm, linear_no_bias,
    loss::CrossEntropy,
    ops::{sdpa, silu_mul},
    rms_norm,
    rotary_emb::{self, rope},
};

pub const VOCABULARY: usize = 49152;
const WIDTH: usize = 576;
const MLP_WIDTH: usize = 1536;
const HEAD_DIM: usize = 64;
const KEY_HEADS: usize = 3;
const LAYERS: usize = 30;

pub struct Llama {
    tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
    recompute: Option<Recompute>,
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
}

/// The operations of the matrix products in a step of LoRA, without any that are recomputed.
pub fn operations(tokens: usize) -> usize {
    let layer = 2 * WIDTH * (WIDTH + KEY_HEADS * HEAD_DIM) + 3 * WIDTH * MLP_WIDTH;
    // A frozen weight has one product in each pass. Causal attention has six, over half of the keys.
    let per_token = 4 * (LAYERS * layer + VOCABULARY * WIDTH) + LAYERS * 6 * tokens * WIDTH;
    tokens * per_token
}

impl Llama {
    pub fn new(builder: VarBuilder, length: usize, recompute: Option<Recompute>) -> Result<Self> {
        let small = Init::Randn { mean: 0., stdev: 0.02 };
        let tokens = builder.get_with_hints((VOCABULARY, WIDTH), "tokens", small)?;
        let mut layers = Vec::new();
        for layer in 0..LAYERS {
            layers.push(Layer::new(builder.pp("layers").pp(layer))?);
        }
        let (cos, sin) = rotary_emb::tables(length, HEAD_DIM, 1e5, builder.device())?;
        Ok(Self {
            layers,
            norm: rms_norm(WIDTH, 1e-5, builder.pp("norm"))?,
            head: Linear::new(tokens.clone(), None),
            tokens: Embedding::new(tokens, WIDTH),
            cos,
            sin,
            recompute,
        })
    }

    pub fn loss(&self, windows: &Tensor) -> Result<Tensor> {
        let length = windows.dim(1)? - 1;
        let mut xs = self.tokens.forward(&windows.narrow(1, 0, length)?)?;
        for layer in &self.layers {
            let layer = layer.clone();
            let block = move |[xs, cos, sin]: [&Tensor; 3]| layer.forward(xs, cos, sin);
            let inputs = [&xs, &self.cos, &self.sin];
            xs = match &self.recompute {
                Some(recompute) => recompute.run(inputs, block)?,
                None => block(inputs)?,
            };
        }
        let labels = windows.narrow(1, 1, length)?;
        CrossEntropy::new().of_head(&self.head, &xs.apply(&self.norm)?, &labels)
    }
}

impl Layer {
    fn new(builder: VarBuilder) -> Result<Self> {
        let linear = |inputs, outputs, name| linear_no_bias(inputs, outputs, builder.pp(name));
        Ok(Self {
            attention_norm: rms_norm(WIDTH, 1e-5, builder.pp("input_layernorm"))?,
            q: linear(WIDTH, WIDTH, "q_proj")?,
            k: linear(WIDTH, KEY_HEADS * HEAD_DIM, "k_proj")?,
            v: linear(WIDTH, KEY_HEADS * HEAD_DIM, "v_proj")?,
            out: linear(WIDTH, WIDTH, "o_proj")?,
            mlp_norm: rms_norm(WIDTH, 1e-5, builder.pp("post_attention_layernorm"))?,
            gate: linear(WIDTH, MLP_WIDTH, "gate_proj")?,
            up: linear(WIDTH, MLP_WIDTH, "up_proj")?,
            down: linear(MLP_WIDTH, WIDTH, "down_proj")?,
        })
    }

    fn forward(&self, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = xs.dims3()?;
        let normed = xs.apply(&self.attention_norm)?;
        let heads =
            |linear| normed.apply(linear)?.reshape((batch, length, (), HEAD_DIM))?.transpose(1, 2);
        let q = rope(&heads(&self.q)?, cos, sin)?;
        let k = rope(&heads(&self.k)?, cos, sin)?;
        let mixed = sdpa(&q, &k, &heads(&self.v)?, None, true, (HEAD_DIM as f32).powf(-0.5), 1.)?;
        let xs = (xs + mixed.transpose(1, 2)?.reshape(xs.shape())?.apply(&self.out)?)?;

        let normed = xs.apply(&self.mlp_norm)?;
        let hidden = silu_mul(&normed.apply(&self.gate)?, &normed.apply(&self.up)?)?;
        xs + hidden.apply(&self.down)?
    }
}
