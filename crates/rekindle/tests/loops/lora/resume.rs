//! What a checkpoint records of its base and its adapters, and what a resume checks.

use super::*;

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
