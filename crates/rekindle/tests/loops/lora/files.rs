//! Which files an export writes, replaces and leaves alone.

use super::*;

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
