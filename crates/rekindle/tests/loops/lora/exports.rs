//! An export is the trained model, or is refused.

use super::*;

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
