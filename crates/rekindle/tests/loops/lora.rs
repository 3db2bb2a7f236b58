//! Adapters on a base that is not stored: resumed, refused and exported.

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

#[test]
fn only_the_adapters_are_stored_and_a_base_may_move_or_be_sharded() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let recipe = Recipe { dtype, ..USUAL };
        let (store, output) = recipe.train(&base_folder(1)?)?;
        let stored = Vec::from_iter(head(&store).tensors("model", CPU)?.into_keys());
        assert!(stored.len() == 2 && stored.iter().all(|name| Lora::is_adapter(name)));

        let (network, mut state) = recipe.build(&sharded_folder(1)?)?;
        assert_ne!(values(&network.output()?), values(&output));
        Checkpointer::new(&store, "test").resume(&mut state)?;
        assert_eq!(values(&network.output()?), values(&output));
    }
    Ok(())
}

#[test]
fn another_base_dtype_or_alpha_is_refused_by_name() -> Result<()> {
    let (base, other) = (base_folder(1)?, base_folder(2)?);
    let (store, _) = USUAL.train(&base)?;

    let resumed = Checkpointer::new(&store, "test").resume(&mut USUAL.build(&other)?.1);
    let message = resumed.unwrap_err().to_string();
    for folder in [&base, &other] {
        assert!(message.contains(folder.path().to_str().unwrap()), "{message}");
    }

    let refused = |recipe: Recipe| refusal(&store, &mut recipe.build(&base).unwrap().1);
    assert_eq!(refused(Recipe { alpha: 7., ..USUAL }), ["model.lora.alpha"]);
    assert_eq!(refused(Recipe { dtype: DType::BF16, ..USUAL }), ["model.base.dtypes"]);
    Ok(())
}

#[test]
fn a_checkpoint_gives_its_settings_as_typed_values() -> Result<()> {
    let checkpoint = head(&USUAL.train(&base_folder(1)?)?.0);
    let model: ModelSettings = checkpoint.settings("model")?;
    assert_eq!(model.lora.unwrap().alpha, 6.);
    let optimizer: AdamConfig = checkpoint.settings("optimizer")?;
    assert_eq!(optimizer, AdamConfig::new(0.05).weight_decay(0.01));
    let error = checkpoint.settings::<SgdConfig>("optimizer").unwrap_err();
    assert!(error.to_string().contains("momentum"), "{error}");
    Ok(())
}

#[test]
fn a_base_that_is_cut_changed_or_incomplete_is_an_error() -> Result<()> {
    let folder = base_folder(1)?;
    let file = folder.path().join("model.safetensors");
    let params = Params::seeded(1, CPU).with_base(Base::open(&folder)?);
    params.freeze(|_| true);
    let message = params.builder().get(3, "typo").unwrap_err().to_string();
    assert!(message.contains("typo"), "{message}");

    safetensors::save(&weights(2)?, &file)?;
    let message = Network::new(&params.builder()).err().unwrap().to_string();
    assert!(message.contains("has changed since it was opened"), "{message}");

    let bytes = fs::read(&file)?;
    for length in [0, 7, 20, bytes.len() - 1] {
        fs::write(&file, &bytes[..length])?;
        assert!(Base::open(&folder).unwrap_err().to_string().contains("cut short"));
    }

    let sharded = sharded_folder(1)?;
    fs::remove_file(sharded.path().join("head.weight.safetensors"))?;
    assert!(Base::open(&sharded).unwrap_err().to_string().contains("head.weight.safetensors"));
    Ok(())
}

#[test]
fn a_merged_folder_computes_what_the_adapted_model_did() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let (store, output) = Recipe { trains_head: true, ..USUAL }.train(&base)?;
    let export = |out: &Path, base: &TempDir| {
        head(&store).export_merged(out, &Base::open(base).unwrap(), &ExportOptions::new())
    };
    assert_eq!(export(out.path(), &base_folder(2)?).unwrap_err().kind(), ErrorKind::Mismatch);
    assert_eq!(export(base.path(), &base).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(fs::read_dir(&out)?.count(), 0);

    export(out.path(), &base)?;
    let merged = safetensors::load(out.path().join("model.safetensors"), CPU)?;
    assert_eq!(merged.len(), LAYERS.len());
    let network = Network::new(&VarBuilder::from_tensors(merged, DType::F32, CPU))?;
    let differences = values(&(network.output()? - output)?);
    assert!(differences.iter().all(|difference| difference.abs() < 1e-5), "{differences:?}");
    assert_eq!(read_json(out.path().join("config.json"))["torch_dtype"], "float32");
    assert_eq!(fs::read_to_string(out.path().join("tokenizer.json"))?, "the base's");
    Ok(())
}

#[test]
fn an_adapter_folder_has_the_names_and_settings_of_peft_and_comes_back_in() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let (store, _) = Recipe { trains_head: true, ..USUAL }.train(&base)?;
    head(&store).export_adapter(&out, None, &ExportOptions::new())?;

    let names = ["block.q_proj.lora_A", "block.q_proj.lora_B", "head"]
        .map(|layer| format!("base_model.model.{layer}.weight"));
    assert_eq!(names_in(out.path().join("adapter_model.safetensors")), names);
    let config = read_json(out.path().join("adapter_config.json"));
    assert_eq!((&config["r"], &config["lora_alpha"]), (&json!(2), &json!(6)));
    assert_eq!(config["target_modules"], json!(["q_proj"]));
    assert_eq!(config["modules_to_save"], json!(["head"]));
    assert_eq!(config["base_model_name_or_path"], base.path().to_str().unwrap());

    let imported = Store::memory();
    rekindle::torch::Source::open(out.path())?.import(&imported, &Default::default())?;
    assert_eq!(head(&imported).settings::<Json>("model")?["lora"]["alpha"], 6.);
    Ok(())
}

#[test]
fn a_plain_export_with_adapters_does_not_pass_for_the_model() -> Result<()> {
    let params = Params::seeded(1, CPU);
    params.freeze(|name| !Lora::is_adapter(name));
    Lora::new(2, ["head"]).apply(|| Network::new(&params.builder()))?;
    let store = saved(&mut Components::new().with("model", params))?;

    let folder = tempdir()?;
    let refused =
        head(&store).export(folder.path().join("model.safetensors"), &ExportOptions::new());
    assert!(refused.unwrap_err().to_string().contains("only part of"));
    let out = folder.path().join("tensors.safetensors");
    let exported = head(&store).export(&out, &ExportOptions::new())?;
    assert!(exported.notes[0].contains("transformers would ignore the adapters"));
    assert_eq!(names_in(&out).len(), LAYERS.len() + 2);

    head(&store).export(&out, &ExportOptions::new().trainable_only())?;
    assert_eq!(names_in(&out), ["head.lora_A.weight", "head.lora_B.weight"]);
    Ok(())
}

#[test]
fn a_model_with_other_names_than_its_base_is_exported_under_those_of_the_base() -> Result<()> {
    let folder = base_folder(1)?;
    let base = Base::open(&folder)?;
    let params = Params::seeded(1, CPU)
        .with_base(base.clone())
        .with_pretrained_names(|name| name.replacen("mine.", "", 1));
    params.freeze(|name| name.contains("block") && !Lora::is_adapter(name));
    let network = Lora::new(2, ["q_proj"]).apply(|| Network::new(&params.builder().pp("mine")))?;
    let optimizer = AdamW::new(&params, AdamConfig::new(0.1))?;
    let mut state = TrainingState::new(params, optimizer, Rng::seeded(1));
    for _ in 0..3 {
        state.backward_step(&network.output()?.sqr()?.mean_all()?)?;
    }
    let checkpoint = saved(&mut state)?.checkpoint(&Pick::Head)?;

    let out = tempdir()?;
    checkpoint.export_merged(&out, &base, &ExportOptions::new())?;
    let merged = safetensors::load(out.path().join("model.safetensors"), CPU)?;
    assert_eq!(merged.len(), LAYERS.len());
    let served = Network::new(&VarBuilder::from_tensors(merged, DType::F32, CPU))?;
    let distance = (served.output()? - network.output()?)?.abs()?.max_all()?.to_scalar::<f32>()?;
    assert!(distance < 1e-5, "{distance}");

    let out = tempdir()?;
    checkpoint.export_adapter(&out, None, &ExportOptions::new())?;
    let names = names_in(out.path().join("adapter_model.safetensors"));
    assert_eq!(names[0], "base_model.model.block.q_proj.lora_A.weight");
    assert_eq!(names[2], "base_model.model.head.weight");
    Ok(())
}

#[test]
fn an_export_never_replaces_or_removes_what_it_has_not_written() -> Result<()> {
    let base = sharded_folder(1)?;
    let (store, _) = USUAL.train(&base)?;
    let checkpoint = head(&store);
    let merge = |out: &Path| {
        checkpoint.export_merged(out, &Base::open(&base).unwrap(), &ExportOptions::new())
    };
    let before = contents(base.path());
    let out = base.path().join("model.safetensors");
    assert!(checkpoint.export(&out, &ExportOptions::new()).is_err());
    assert!(checkpoint.export(&out, &ExportOptions::new().trainable_only()).is_err());
    assert!(checkpoint.export_adapter(&base, None, &ExportOptions::new()).is_err());
    assert!(merge(base.path()).is_err());
    assert_eq!(contents(base.path()), before);

    for name in
        ["model.safetensors", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    {
        let out = tempdir()?;
        fs::copy(base.path().join("head.weight.safetensors"), out.path().join(name))?;
        let before = contents(out.path());
        let message = merge(out.path()).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("is in the way"), "{message}");
        assert_eq!(contents(out.path()), before);
    }
    Ok(())
}

#[test]
fn an_export_replaces_an_earlier_one_unless_that_was_edited_or_is_the_base() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let merge = |store: &Store, base: &Path, dtype| {
        head(store).export_merged(
            &out,
            &Base::open(base).unwrap(),
            &ExportOptions::new().dtype(dtype),
        )
    };
    let (store, _) = USUAL.train(&base)?;
    merge(&store, base.path(), DType::BF16)?;
    fs::write(out.path().join(".rekindle-export-killed"), "half a file")?;
    merge(&store, base.path(), DType::F32)?;
    assert_eq!(
        Vec::from_iter(contents(out.path()).into_keys()),
        ["config.json", "model.safetensors", "tokenizer.json"]
    );
    assert_eq!(read_json(out.path().join("config.json"))["torch_dtype"], "float32");

    let (second_run, _) = USUAL.train(&out)?;
    let message = merge(&second_run, out.path(), DType::F32).unwrap_err().to_string();
    assert!(message.contains("is the base itself"), "{message}");

    // The files that only the earlier base had must not stay beside the new weights.
    let bare = sharded_folder(1)?;
    merge(&USUAL.train(&bare)?.0, bare.path(), DType::F32)?;
    assert_eq!(Vec::from_iter(contents(out.path()).into_keys()), ["model.safetensors"]);

    merge(&store, base.path(), DType::F32)?;
    fs::write(out.path().join("config.json"), r#"{"edited": true}"#)?;
    assert!(
        merge(&store, base.path(), DType::F32).unwrap_err().to_string().contains("config.json")
    );
    assert_eq!(read_json(out.path().join("config.json"))["edited"], true);
    Ok(())
}

#[test]
fn a_name_that_promises_something_else_is_refused() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let checkpoint = head(&USUAL.train(&base)?.0);
    let part = ExportOptions::new().trainable_only();
    for name in ["model.gguf", "MODEL.GGUF", "weights.pt", "model.safetensors"] {
        let path = out.path().join(name);
        assert!(checkpoint.export(&path, &part).is_err(), "{name}");
        assert!(checkpoint.export_adapter(&path, None, &ExportOptions::new()).is_err(), "{name}");
        assert!(
            checkpoint.export_merged(&path, &Base::open(&base)?, &ExportOptions::new()).is_err()
        );
    }
    assert!(contents(out.path()).is_empty());
    Ok(())
}

#[test]
fn the_default_merge_of_a_bf16_run_keeps_a_small_change_and_says_so() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let (store, _) = Recipe { dtype: DType::BF16, alpha: 0.01, ..USUAL }.train(&base)?;
    let stored = head(&store).tensors("model", CPU)?;
    let trained = (stored["block.q_proj.lora_B.weight"]
        .matmul(&stored["block.q_proj.lora_A.weight"])?
        * 0.005)?;
    let norm =
        |tensor: &Tensor| values(tensor).iter().map(|value| value * value).sum::<f32>().sqrt();
    let lost_share = |options| -> Result<(f32, String)> {
        let exported = head(&store).export_merged(&out, &Base::open(&base)?, &options)?;
        let merged = safetensors::load(out.path().join("model.safetensors"), CPU)?;
        let [merged, own] =
            [merged, weights(1)?].map(|all| all["block.q_proj.weight"].to_dtype(DType::F32));
        Ok((norm(&((merged? - own?)? - &trained)?) / norm(&trained), exported.notes.concat()))
    };
    let (lost, notes) = lost_share(ExportOptions::new())?;
    assert!(lost < 1e-3 && notes.contains("written in f32"), "{lost}: {notes}");
    let (lost, notes) = lost_share(ExportOptions::new().dtype(DType::BF16))?;
    assert!(lost > 0.3 && notes.contains(&format!("{:.1}%", 100. * lost)), "{lost}: {notes}");
    Ok(())
}

#[test]
fn an_edited_configuration_or_tokenizer_is_another_base() -> Result<()> {
    for (name, edited) in [("config.json", r#"{"rope_theta": 1}"#), ("tokenizer.json", "another")] {
        let (base, out) = (base_folder(1)?, tempdir()?);
        let (store, _) = USUAL.train(&base)?;
        let merge =
            || head(&store).export_merged(&out, &Base::open(&base).unwrap(), &ExportOptions::new());
        let saved_again =
            "\u{feff}{\r\n\"transformers_version\": \"5\", \"torch_dtype\":\"bfloat16\"}";
        fs::write(base.path().join("config.json"), saved_again)?;
        merge()?;

        fs::write(base.path().join(name), edited)?;
        let error = merge().unwrap_err();
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(name), "{error}");
        let setting = format!("model.base.{name}");
        assert_eq!(refusal(&store, &mut USUAL.build(&base)?.1), [&*setting]);
        Checkpointer::new(&store, "test")
            .allow_change(setting)
            .resume(&mut USUAL.build(&base)?.1)?;

        fs::remove_file(base.path().join(name))?;
        assert_eq!(merge().unwrap_err().kind(), ErrorKind::Mismatch);
        fs::write(base.path().join(name), b"caf\xe9")?;
        let message = Base::open(&base).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("not valid UTF-8"), "{message}");
    }
    Ok(())
}

#[test]
fn an_adapter_of_ours_that_is_imported_trains_only_on_its_own_base() -> Result<()> {
    let (base, other, out) = (base_folder(1)?, base_folder(2)?, tempdir()?);
    head(&USUAL.train(&base)?.0).export_adapter(&out, None, &ExportOptions::new())?;
    let store = Store::memory();
    rekindle::torch::Source::open(out.path())?.import(&store, &Default::default())?;

    let build = |base: &Path| -> Result<Params> {
        let params = Params::seeded(1, CPU).with_base(Base::open(base)?);
        params.freeze(|name| !Lora::is_adapter(name));
        let builder = params.builder().pp(peft::PREFIX);
        Lora::new(2, ["q_proj"]).alpha(6.).apply_to(builder, |builder| Network::new(&builder))?;
        Ok(params)
    };
    assert_eq!(
        refusal(&store, &mut build(other.path())?),
        ["model.base.hash", "model.base.source"]
    );
    let merged =
        head(&store).export_merged(tempdir()?, &Base::open(&other)?, &ExportOptions::new());
    assert_eq!(merged.unwrap_err().kind(), ErrorKind::Mismatch);
    Checkpointer::new(&store, "test").resume(&mut build(sharded_folder(1)?.path())?)?;
    fs::write(base.path().join("tokenizer.json"), "another")?;
    assert_eq!(refusal(&store, &mut build(base.path())?), ["model.base.tokenizer.json"]);
    Ok(())
}

#[test]
fn adapters_of_several_ranks_and_alphas_are_written_with_one_scale() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let params = Params::seeded(1, CPU).with_base(Base::open(&base)?);
    params.freeze(|name| !Lora::is_adapter(name));
    let recipes = [(LAYERS[0], 2, 6.), (LAYERS[1], 4, 1.)];
    for (layer, rank, alpha) in recipes {
        let build = |builder: VarBuilder| nn::linear_no_bias(WIDTH, WIDTH, builder.pp(layer));
        Lora::new(rank, [layer]).alpha(alpha).apply_to(params.builder(), build)?;
    }
    for (name, var) in params.trainable() {
        var.set(&Rng::seeded(1).stream(&name).randn(var.shape(), DType::F32, CPU)?)?;
    }
    let checkpoint = head(&saved(&mut params.clone())?);
    checkpoint.export_adapter(&out, None, &ExportOptions::new())?;

    let config = read_json(out.path().join("adapter_config.json"));
    assert_eq!((&config["r"], &config["lora_alpha"]), (&json!(4), &json!(12)));
    assert_eq!((&config["rank_pattern"], &config["alpha_pattern"]), (&json!({}), &json!({})));
    let stored = checkpoint.tensors("model", CPU)?;
    let written = safetensors::load(out.path().join("adapter_model.safetensors"), CPU)?;
    let update = |all: &HashMap<String, Tensor>, layer: &str, scale: f64| {
        all[&format!("{layer}.lora_B.weight")].matmul(&all[&format!("{layer}.lora_A.weight")])?
            * scale
    };
    for (layer, rank, alpha) in recipes {
        let served = update(&written, &format!("{}.{layer}", peft::PREFIX), 3.)?;
        let differences = values(&(served - update(&stored, layer, alpha / rank as f64)?)?);
        assert!(differences.iter().all(|difference| difference.abs() < 1e-5), "{layer}");
    }
    Ok(())
}

#[test]
fn a_head_that_the_served_class_would_not_run_is_refused() -> Result<()> {
    let (base, out) = (tempdir()?, tempdir()?);
    let square = Tensor::ones((4, 4), DType::F32, CPU)?;
    let names = ["encoder.query.weight", "pooler.dense.weight"];
    safetensors::save(
        &names.map(|name| (name, square.clone())).into(),
        base.path().join("model.safetensors"),
    )?;
    fs::write(
        base.path().join("config.json"),
        r#"{"model_type": "bert", "architectures": ["BertModel"]}"#,
    )?;
    let merge = |layers: &[&str], options: ExportOptions| -> Result<_> {
        let mut params = Params::seeded(1, CPU).with_base(Base::open(&base)?);
        for layer in layers {
            nn::linear_no_bias(4, 4, params.builder().pp(layer))?;
        }
        Ok(head(&saved(&mut params)?).export_merged(&out, &Base::open(&base)?, &options)?)
    };
    let refusal = |layers, options| merge(layers, options).unwrap_err().to_string();
    assert!(
        refusal(&["encoder.query", "classifier"], ExportOptions::new()).contains("pooler.dense")
    );
    assert!(refusal(&["encoder.query", "my_head"], ExportOptions::new()).contains("my_head"));
    let whole = ["encoder.query", "pooler.dense", "classifier"];
    assert!(refusal(&whole, ExportOptions::new().labels(["yes", "no"])).contains("2 labels"));

    merge(&["encoder.query", "my_head"], ExportOptions::new().task(Task::Custom))?;
    assert!(names_in(out.path().join("model.safetensors")).contains(&"my_head.weight".into()));
    merge(&["encoder.query", "classifier"], ExportOptions::new().task(Task::TokenClassification))?;
    assert_eq!(
        names_in(out.path().join("model.safetensors")),
        ["bert.encoder.query.weight", "classifier.weight"]
    );
    assert_eq!(
        read_json(out.path().join("config.json"))["architectures"],
        json!(["BertForTokenClassification"])
    );
    Ok(())
}

#[test]
fn a_new_classifier_does_not_inherit_the_meaning_of_the_old_one() -> Result<()> {
    let (base, out) = (tempdir()?, tempdir()?);
    let head_weight = Tensor::ones((2, 4), DType::F32, CPU)?;
    head_weight.save_safetensors("score.weight", base.path().join("model.safetensors"))?;
    let config = json!({
        "model_type": "llama",
        "architectures": ["LlamaForSequenceClassification"],
        "id2label": { "0": "clean", "1": "toxic" },
        "problem_type": "multi_label_classification",
    });
    fs::write(base.path().join("config.json"), config.to_string())?;
    for (prefix, label, has_problem_type) in [("", "clean", true), ("new.", "LABEL_0", false)] {
        let mut params = Params::seeded(1, CPU)
            .with_base(Base::open(&base)?)
            .with_pretrained_names(move |name| format!("{prefix}{name}"));
        nn::linear_no_bias(4, 2, params.builder().pp("score"))?;
        head(&saved(&mut params)?).export_merged(
            &out,
            &Base::open(&base)?,
            &ExportOptions::new(),
        )?;
        let served = read_json(out.path().join("config.json"));
        assert_eq!(served["id2label"]["0"], label);
        assert_eq!(served.get("problem_type").is_some(), has_problem_type);
    }
    Ok(())
}

#[test]
fn a_file_of_the_users_stays_theirs_and_a_folder_export_stays_whole() -> Result<()> {
    let (base, bare, out) = (base_folder(1)?, sharded_folder(1)?, tempdir()?);
    fs::copy(base.path().join("tokenizer.json"), out.path().join("tokenizer.json"))?;
    let merge = |base: &TempDir| -> Result<_> {
        Ok(head(&USUAL.train(base)?.0).export_merged(
            &out,
            &Base::open(base)?,
            &ExportOptions::new(),
        )?)
    };
    merge(&base)?;
    let plain = head(&saved(&mut Regression::adamw()?)?)
        .export(out.path().join("model.safetensors"), &ExportOptions::new());
    assert!(plain.unwrap_err().to_string().contains("config.json"));

    assert!(merge(&bare)?.notes.concat().contains("tokenizer.json\" is not the base's"));
    assert_eq!(
        Vec::from_iter(contents(out.path()).into_keys()),
        ["model.safetensors", "tokenizer.json"]
    );
    Ok(())
}

/// Imports an adapter of ones for `layer`, as PEFT would have saved it with this configuration.
fn imported(layer: &str, [outputs, inputs]: [usize; 2], config: Json) -> Result<Checkpoint> {
    let folder = tempdir()?;
    let kind = if layer.contains("table") { LayerKind::Embedding } else { LayerKind::Linear };
    let mut tensors = HashMap::new();
    for (name, shape) in [(kind.down(), (1, inputs)), (kind.up(), (outputs, 1))] {
        tensors.insert(
            format!("{}.{layer}.{name}", peft::PREFIX),
            Tensor::ones(shape, DType::F32, CPU)?,
        );
    }
    safetensors::save(&tensors, folder.path().join("adapter_model.safetensors"))?;
    fs::write(folder.path().join("adapter_config.json"), config.to_string())?;
    let store = Store::memory();
    rekindle::torch::Source::open(folder.path())?.import(&store, &Default::default())?;
    Ok(head(&store))
}

#[test]
fn an_import_is_refused_where_its_export_would_be_another_model() -> Result<()> {
    let (base, out) = (base_folder(1)?, tempdir()?);
    let merge = |checkpoint: &Checkpoint, base: &TempDir| {
        checkpoint.export_merged(&out, &Base::open(base).unwrap(), &ExportOptions::new())
    };
    let refusal = |checkpoint: &Checkpoint, base| merge(checkpoint, base).unwrap_err().to_string();
    let untargeted = imported("head", [WIDTH; 2], json!({ "target_modules": ["q_proj"] }))?;
    assert!(refusal(&untargeted, &base).contains("does not target"));

    let causal = imported("head", [WIDTH; 2], json!({ "task_type": "CAUSAL_LM" }))?;
    let other_task = ExportOptions::new().task(Task::FeatureExtraction);
    assert!(causal.export_adapter(tempdir()?, None, &other_task).is_err());
    // It records no base, and each merge into its base would add it again.
    merge(&causal, &base)?;
    assert!(refusal(&causal, &out).contains("is the base itself"));

    let unknown = tempdir()?;
    let table = Tensor::ones((7, 4), DType::F32, CPU)?;
    table.save_safetensors("body.table.weight", unknown.path().join("model.safetensors"))?;
    let config =
        json!({ "model_type": "new", "architectures": ["NewForCausalLM"], "vocab_size": 7 });
    fs::write(unknown.path().join("config.json"), config.to_string())?;
    assert!(
        refusal(&imported("body.table", [4, 7], json!({}))?, &unknown).contains("cannot untie")
    );
    Ok(())
}
