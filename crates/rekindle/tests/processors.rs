//! A run that has to end on the same bits on every processor.
//!
//! `cargo xtask processors` runs it under qemu, and also in parts that each resume on another one.

use std::{env, path::Path};

use anyhow::Result;
use rekindle::{
    candle_core::{self, DType, Device, Module, Tensor},
    data::{Loader, from_fn, rand::Rng as _},
    nn::{self, Conv2dConfig, Dropout, loss::CrossEntropy, ops, rotary_emb},
    prelude::*,
    state::fingerprint,
    train::{Ema, Muon, MuonConfig},
};

const STEPS: u64 = 24;
const FINGERPRINT: &str = "ed0e91ed49958fb79ec3848855f3685e";

// Sizes that are no multiple of a register's width.
const VOCABULARY: usize = 37;
const TOKENS: usize = 19;
const HEADS: usize = 3;
const HEAD_DIM: usize = 14;
const WIDTH: usize = HEADS * HEAD_DIM;
const BATCH: usize = 5;

/// It has a layer of each kind, whatever sense that makes.
struct Model {
    embedding: nn::Embedding,
    first_norm: nn::RmsNorm,
    qkv: nn::Linear,
    second_norm: nn::LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
    conv: nn::Conv2d,
    head: nn::Linear,
    dropout: Dropout,
}

impl Model {
    fn new(params: &Params, rng: &Rng) -> candle_core::Result<Self> {
        let builder = params.builder();
        let padded = Conv2dConfig { padding: 1, ..Conv2dConfig::default() };
        Ok(Self {
            embedding: nn::embedding(VOCABULARY, WIDTH, builder.pp("embedding"))?,
            first_norm: nn::rms_norm(WIDTH, 1e-5, builder.pp("block.first_norm"))?,
            qkv: nn::linear(WIDTH, 3 * WIDTH, builder.pp("block.qkv"))?,
            second_norm: nn::layer_norm(WIDTH, 1e-5, builder.pp("block.second_norm"))?,
            up: nn::linear(WIDTH, 300, builder.pp("block.up"))?,
            down: nn::linear(150, WIDTH, builder.to_dtype(DType::BF16).pp("block.down"))?,
            conv: nn::conv2d(1, 1, 3, padded, builder.pp("conv"))?,
            head: nn::linear(WIDTH, VOCABULARY, builder.pp("head"))?,
            dropout: Dropout::new(0.1, rng.stream("dropout"))?,
        })
    }

    fn attend(&self, xs: &Tensor) -> candle_core::Result<Tensor> {
        let qkv = self.qkv.forward(&self.first_norm.forward(xs)?)?;
        let qkv =
            qkv.reshape((BATCH, TOKENS, 3 * HEADS, HEAD_DIM))?.transpose(1, 2)?.chunk(3, 1)?;
        let (cos, sin) = rotary_emb::tables(TOKENS, HEAD_DIM, 1e4, &Device::Cpu)?;
        let q = rotary_emb::rope(&qkv[0], &cos, &sin)?;
        let k = rotary_emb::rope(&qkv[1], &cos, &sin)?;
        let attention = ops::Attention::new().causal().window(9).dropout(&self.dropout);
        attention.apply(&q, &k, &qkv[2])?.transpose(1, 2)?.reshape(xs.shape())
    }

    fn loss(&self, windows: &Tensor) -> candle_core::Result<Tensor> {
        let xs = self.embedding.forward(&windows.narrow(1, 0, TOKENS)?)?;
        let xs = (&xs + self.attend(&xs)?)?;
        let hidden = ops::swiglu(&self.up.forward(&self.second_norm.forward(&xs)?)?)?;
        let update = self.down.forward(&hidden.to_dtype(DType::BF16)?)?.to_dtype(DType::F32)?;
        let xs = (xs + self.dropout.forward(&update, true)?)?;
        let image = ops::gelu(&self.conv.forward(&xs.unsqueeze(1)?)?)?;
        let pooled = ops::avg_pool2d_with_padding(&image, 3, 1, 1)?.squeeze(1)?;
        let hidden = (ops::gelu_erf(&xs)? + ops::tanh(&pooled)?)?.flatten_to(1)?;

        let labels = windows.narrow(1, 1, TOKENS)?.flatten_all()?;
        let of_tokens =
            CrossEntropy::new().label_smoothing(0.1).of_head(&self.head, &hidden, &labels)?;
        let targets = ops::softmax_last_dim(&hidden.detach())?;
        of_tokens + nn::loss::binary_cross_entropy_with_logit(&hidden, &targets)?
    }
}

/// Resumes the run in `store`, and returns its fingerprint at `last_step`.
fn train(store: &Path, last_step: u64) -> Result<String> {
    let params = Params::seeded(7, &Device::Cpu);
    let rng = Rng::seeded(7);
    let model = Model::new(&params, &rng)?;
    let windows = from_fn(100, |_, rng| {
        Ok(Vec::from_iter((0..=TOKENS).map(|_| rng.random_range(0..VOCABULARY as u32))))
    });
    let is_hidden = |name: &str| name.starts_with("block.");
    let optimizer = Muon::new(&params, MuonConfig::new(0.02), is_hidden, AdamConfig::new(3e-3))?;
    let schedule = Schedule::warmup_cosine(3, 16, 1e-4).then_at(12, Schedule::polynomial(20, 1.5));
    let ema = Ema::new(&params, 0.9)?;
    let mut state = TrainingState::new(params, optimizer, rng)
        .with_data(Loader::new(windows).batch(BATCH).shuffled(7))
        .with_scheduler(schedule)
        .with_clipping(Clipping::L2(0.1))
        .with_ema(ema)
        .without_gradient_checks();

    let mut run = Checkpointer::open(store, "processors")?.resume(&mut state)?;
    while state.step() < last_step {
        let windows = state.next_batch()?;
        state.train_step(|| model.loss(&windows))?;
    }
    run.finish(&state)?;
    Ok(fingerprint(&state)?.to_string())
}

#[test]
fn a_whole_run_ends_on_the_known_fingerprint() -> Result<()> {
    assert_eq!(train(tempfile::tempdir()?.path(), STEPS)?, FINGERPRINT);
    Ok(())
}

#[test]
#[ignore = "`cargo xtask processors` runs each part on another processor"]
fn one_part_of_a_run_that_moves() -> Result<()> {
    let store = env::var("REKINDLE_PART_STORE")?;
    let part: u64 = env::var("REKINDLE_PART")?.parse()?;
    let parts: u64 = env::var("REKINDLE_PARTS")?.parse()?;
    let found = train(store.as_ref(), STEPS * part / parts)?;
    assert_eq!(found == FINGERPRINT, part == parts, "{found}");
    Ok(())
}
