//! Adapters on a base that is not stored: resumed, refused and exported.

mod exports;
mod files;
mod resume;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
};

use candle_core::safetensors;
use candle_nn::VarBuilder;
use rekindle::{
    checkpoint::{Checkpoint, ErrorKind, ExportOptions},
    nn::{self, Lora},
    weights::{
        ModelSettings, Task,
        peft::{self, LayerKind},
    },
};
use serde_json::{Value as Json, json};
use tempfile::{TempDir, tempdir};

use crate::*;

const WIDTH: usize = 32;
const LAYERS: [&str; 3] = ["block.q_proj", "block.k_proj", "head"];

fn weights(seed: u64) -> Result<HashMap<String, Tensor>> {
    let stream = Rng::seeded(seed).stream("weights");
    let mut weights = HashMap::new();
    for layer in LAYERS {
        let weight = (stream.randn((WIDTH, WIDTH), DType::F32, CPU)? * 0.2)?;
        weights.insert(format!("{layer}.weight"), weight.to_dtype(DType::BF16)?);
    }
    Ok(weights)
}

fn base_folder(seed: u64) -> Result<TempDir> {
    let folder = tempdir()?;
    safetensors::save(&weights(seed)?, folder.path().join("model.safetensors"))?;
    fs::write(folder.path().join("config.json"), r#"{"torch_dtype": "bfloat16"}"#)?;
    fs::write(folder.path().join("tokenizer.json"), "the base's")?;
    Ok(folder)
}

/// The same weights, with a file for each.
fn sharded_folder(seed: u64) -> Result<TempDir> {
    let folder = tempdir()?;
    let mut weight_map = HashMap::new();
    for (name, weight) in weights(seed)? {
        let file = format!("{name}.safetensors");
        weight.save_safetensors(&name, folder.path().join(&file))?;
        weight_map.insert(name, file);
    }
    let index = json!({ "weight_map": weight_map }).to_string();
    fs::write(folder.path().join("model.safetensors.index.json"), index)?;
    Ok(folder)
}

struct Network(Vec<nn::Linear>);

impl Network {
    fn new(builder: &VarBuilder) -> candle_core::Result<Self> {
        let layers = LAYERS.map(|layer| nn::linear_no_bias(WIDTH, WIDTH, builder.pp(layer)));
        layers.into_iter().collect::<Result<_, _>>().map(Self)
    }

    fn output(&self) -> Result<Tensor> {
        let inputs = Rng::seeded(9).stream("inputs").randn((3, WIDTH), DType::F32, CPU)?;
        let mut xs = inputs.to_dtype(self.0[0].weight().dtype())?;
        for layer in &self.0 {
            xs = layer.forward(&xs)?.tanh()?;
        }
        Ok(xs.to_dtype(DType::F32)?)
    }
}

#[derive(Clone, Copy)]
struct Recipe {
    dtype: DType,
    alpha: f64,
    trains_head: bool,
}

const USUAL: Recipe = Recipe { dtype: DType::F32, alpha: 6., trains_head: false };

impl Recipe {
    fn build(self, base: impl AsRef<Path>) -> Result<(Network, TrainingState<AdamW>)> {
        let params = Params::seeded(1, CPU).with_base(Base::open(base)?);
        params.freeze(move |name| {
            let is_trained = Lora::is_adapter(name) || (self.trains_head && name == "head.weight");
            !is_trained
        });
        let lora = Lora::new(2, ["q_proj"]).alpha(self.alpha);
        let network = lora.apply(|| Network::new(&params.builder().to_dtype(self.dtype)))?;
        let optimizer = AdamW::new(&params, AdamConfig::new(0.05))?;
        Ok((network, TrainingState::new(params, optimizer, Rng::seeded(1))))
    }

    /// A store after three steps, and what the network then computes.
    fn train(self, base: impl AsRef<Path>) -> Result<(Store, Tensor)> {
        let (network, mut state) = self.build(base)?;
        for _ in 0..3 {
            state.backward_step(&network.output()?.sqr()?.mean_all()?)?;
        }
        Ok((saved(&mut state)?, network.output()?))
    }
}

fn head(store: &Store) -> Checkpoint {
    store.head().unwrap().unwrap()
}

fn names_in(file: impl AsRef<Path>) -> Vec<String> {
    let mut names = Vec::from_iter(safetensors::load(file, CPU).unwrap().into_keys());
    names.sort();
    names
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.file_name().display().to_string(), fs::read(entry.path()).unwrap()))
        .collect()
}

fn read_json(path: impl AsRef<Path>) -> Json {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}
