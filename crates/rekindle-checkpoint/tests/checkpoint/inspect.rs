//! Verifying, describing, comparing and exporting.

use std::{fs, sync::Arc};

use parking_lot::Mutex;

use crate::support::*;

fn floats(values: &[f32]) -> Tensor {
    Tensor::new(values, CPU).unwrap()
}

#[test]
fn verify_names_the_file_of_any_flipped_bit_cut_or_loss() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let mut state = Tensors(vec![("same", floats(&[1.; 40])), ("changes", floats(&[2.; 4]))]);
    let mut run = writer(&store).keep_last(2).resume(&mut state)?;
    // The first shard stays for `same`, with old values of `changes` that nothing names.
    for value in [3., 4., 5.] {
        state.0[1].1 = floats(&[value; 4]);
        run.save(&state)?;
    }
    let mut sound = files(directory.path().join("checkpoints"));
    assert_eq!(sound.len(), 5);
    sound.insert(record_path(&directory, 4), fs::read(record_path(&directory, 4))?);
    for (path, bytes) in sound {
        let key = path.strip_prefix(&directory)?.to_str().unwrap();
        let is_named =
            || store.verify_all().unwrap().damage.iter().any(|d| d.message.contains(key));
        for index in (0..bytes.len()).rev().step_by(if key.ends_with(".json") { 7 } else { 1 }) {
            let mut flipped = bytes.clone();
            flipped[index] ^= 1 << (index % 8);
            fs::write(&path, flipped)?;
            assert!(is_named(), "{key} at {index}");
        }
        fs::write(&path, &bytes[..bytes.len() - 1])?;
        assert!(is_named(), "{key} cut");
        fs::remove_file(&path)?;
        assert!(is_named(), "{key} removed");
        fs::write(&path, bytes)?;
    }
    let found = store.verify_all()?;
    assert_eq!((found.checkpoints.len(), found.damage), (2, vec![]));
    Ok(())
}

#[test]
fn progress_runs_from_nothing_to_all_for_saves_restores_and_verifies() -> Result<()> {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = reports.clone();
    let store =
        Store::memory().on_progress(move |p| seen.lock().push((p.writing, p.done, p.total)));
    save_steps(&store, [1]);
    head_step(&store)?;
    assert_eq!(store.verify(&Pick::Head)?.damage, []);
    reports.lock().retain(|(_, done, total)| [0, *total].contains(done));
    let transfer = |writing| [(writing, 0, 48), (writing, 48, 48)];
    assert_eq!(*reports.lock(), [true, false, false].map(transfer).concat());
    Ok(())
}

#[test]
fn diff_says_what_was_added_removed_reshaped_and_by_how_much_changed() -> Result<()> {
    let inf = f32::NEG_INFINITY;
    let side = |tensors, lr| {
        let mut parts = (Tensors(tensors), Settings(serde_json::json!({ "lr": lr, "eps": 1 })));
        saved(&mut Components::new().with("model", &mut parts.0).with("optimizer", &mut parts.1))
    };
    let shared = || [("same", floats(&[1.]))].into_iter();
    let a = [("moved", floats(&[3., 4., inf])), ("gone", floats(&[1.])), ("grown", floats(&[1.]))];
    let b =
        [("moved", floats(&[3., 5., inf])), ("new", floats(&[1.])), ("grown", floats(&[1., 2.]))];
    let (a, b) = (side(shared().chain(a).collect(), 1), side(shared().chain(b).collect(), 2));

    let diff = a.diff(&b)?;
    let row = |t: &TensorDiff| {
        (t.name.clone(), t.a.is_some(), t.b.is_some(), t.max_abs.zip(t.relative_l2))
    };
    let expected = [
        ("model:gone".into(), true, false, None),
        ("model:grown".into(), true, true, None),
        ("model:moved".into(), true, true, Some((1., 0.2))),
        ("model:new".into(), false, true, None),
    ];
    assert_eq!(
        (Vec::from_iter(diff.tensors.iter().map(row)), diff.equal_tensors),
        (expected.into(), 1)
    );
    let values = serde_json::json!([{ "name": "optimizer.lr", "a": 1, "b": 2 }]);
    assert_eq!(serde_json::to_value(&diff.values)?, values);
    assert!(a.diff(&a)?.is_empty());
    assert_eq!(a.describe().components["model"].tensors["moved"].shape, [3]);
    Ok(())
}

#[test]
fn an_export_loads_in_candle_whole_cast_or_in_shards() -> Result<()> {
    let (directory, tied) = (tempdir()?, floats(&[1., 2., 3.]));
    let ids = Tensor::new(&[7i64], CPU)?;
    let checkpoint = saved(&mut Tensors(vec![("a", tied.clone()), ("b", tied), ("ids", ids)]));
    let out = directory.path().join("new/model.safetensors");

    checkpoint.export(&out, &ExportOptions::new().dtype(DType::BF16))?;
    let loaded = candle_core::safetensors::load(&out, CPU)?;
    let found = ["a", "b", "ids"].map(|name| (loaded[name].dtype(), values(&loaded[name])));
    let cast = (DType::BF16, vec![1., 2., 3.]);
    assert_eq!(found, [cast.clone(), cast, (DType::I64, vec![7.])]);

    let folder = checkpoint.export(directory.path().join("other/"), &ExportOptions::new());
    fails(folder, ErrorKind::InvalidInput, "give a file");

    let in_shards = ExportOptions::new().max_shard_size(20);
    let exported = checkpoint.export(&out, &in_shards)?;
    assert_eq!(exported.removed, [out]);
    assert_eq!(exported.files, Vec::from_iter(files(&directory).into_keys()));
    let index: serde_json::Value = serde_json::from_slice(&fs::read(&exported.files[2])?)?;
    assert!(exported.files[2].ends_with("model.safetensors.index.json"));
    assert_eq!(index["metadata"]["total_size"], 32);
    assert_eq!(index["weight_map"]["b"], "model-00002-of-00002.safetensors");
    assert_eq!(
        values(&candle_core::safetensors::load(&exported.files[1], CPU)?["b"]),
        [1., 2., 3.]
    );
    Ok(())
}

#[test]
fn a_failed_export_leaves_the_old_file() -> Result<()> {
    let directory = tempdir()?;
    let out = directory.path().join("model.safetensors");
    saved(&mut Model::at(1)).export(&out, &ExportOptions::new())?;
    let old = fs::read(&out)?;
    let checkpoint = saved(&mut Model::at(100_000));
    let export = |options| checkpoint.export(&out, &options);
    fails(export(ExportOptions::new().dtype(DType::F16)), ErrorKind::NonFinite, "`weight`");
    fails(export(ExportOptions::new().dtype(DType::I64)), ErrorKind::InvalidInput, "bf16");
    fails(export(ExportOptions::new().component("ema")), ErrorKind::NotFound, "\"model\"");
    fails(
        checkpoint.export(&directory, &ExportOptions::new()),
        ErrorKind::InvalidInput,
        "give a file",
    );
    assert_eq!(files(&directory), [(out, old)].into());
    Ok(())
}

#[test]
fn an_export_leaves_nothing_that_a_loader_would_take_in_its_place() -> Result<()> {
    let directory = tempdir()?;
    let tensors = ["a", "b", "c"].map(|name| (name, floats(&[1., 2., 3.])));
    let checkpoint = saved(&mut Tensors(tensors.into()));
    let path = |name: &str| directory.path().join(name);
    let export = |name: &str, size| {
        checkpoint.export(path(name), &ExportOptions::new().max_shard_size(size))
    };

    // Three shards, then two, then a single file.
    for (size, removed) in [(12, 0), (24, 3), (36, 3)] {
        let exported = export("model.safetensors", size)?;
        assert_eq!(exported.files, Vec::from_iter(files(&directory).into_keys()));
        assert_eq!((exported.removed.len(), exported.notes.len()), (removed, 0));
    }

    assert!(export("tuned.safetensors", 12)?.notes[0].contains("model.safetensors"));
    assert_eq!(
        export("model.safetensors", 36)?.removed.len(),
        0,
        "those shards are another export's"
    );
    fails(
        export("diffusion_pytorch_model.safetensors", 36),
        ErrorKind::InvalidInput,
        "model.safetensors\" exists",
    );
    fs::write(path("pytorch_model.bin"), "")?;
    assert!(export("model.safetensors", 36)?.notes[0].contains("pytorch_model.bin"));
    fs::write(path("adapter_config.json"), "{}")?;
    fails(export("model.safetensors", 36), ErrorKind::InvalidInput, "adapter_config.json");
    Ok(())
}
