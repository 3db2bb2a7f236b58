//! `export` of a model with adapters.

use std::{fs, path::Path};

use rekindle::{
    candle_core::{DType, Device, Tensor},
    nn::{Lora, linear_no_bias},
    prelude::*,
};

use crate::*;

fn write_base(folder: &Path, value: f32) {
    fs::create_dir(folder).unwrap();
    let weight = Tensor::full(value, (4, 4), &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap();
    weight.save_safetensors("q_proj.weight", folder.join("model.safetensors")).unwrap();
    fs::write(folder.join("config.json"), "{}").unwrap();
}

fn save_adapters(base: Base, store: &Path) {
    let mut params = Params::seeded(0, &Device::Cpu).with_base(base);
    params.freeze(|name| !Lora::is_adapter(name));
    Lora::new(2, ["q_proj"]).apply(|| linear_no_bias(4, 4, params.builder().pp("q_proj"))).unwrap();
    let mut run = Checkpointer::open(store, "test").unwrap().resume(&mut params).unwrap();
    run.save(&params).unwrap();
}

#[test]
fn adapters_are_exported_alone_or_into_the_base_that_they_were_trained_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    write_base(&path("base"), 1.);
    write_base(&path("other"), 2.);
    save_adapters(Base::open(path("base")).unwrap(), &path("run"));

    let export = |flags: &str, code| {
        let mut command = rekindle();
        command.env("HF_HUB_OFFLINE", "1");
        command.current_dir(&folder).args(["export", "run", "--json"]).args(flags.split(' '));
        parse(&command.output().unwrap(), code)
    };
    assert_eq!(export("--adapter --out adapter", 0)["tensors"], 2);
    assert!(path("adapter/adapter_config.json").exists());
    assert_eq!(export("--merge --base base --out merged", 0)["tensors"], 1);
    assert!(path("merged/config.json").exists());
    let plain = export("--trainable-only --out plain.safetensors", 0);
    assert!(plain["notes"][0].to_string().contains("would ignore the adapters"));

    for flag in ["--merge", "--adapter"] {
        assert_eq!(export(&format!("{flag} --base other --out refused"), 1)["kind"], "mismatch");
    }
    export("--out refused/model.safetensors", 1);

    // The base is found where it was, from any directory, until it moves.
    let mut elsewhere = rekindle();
    elsewhere
        .arg("export")
        .arg(path("run"))
        .args(["--json", "--merge", "--out"])
        .arg(path("again"));
    assert_eq!(parse(&elsewhere.output().unwrap(), 0)["tensors"], 1);
    fs::rename(path("base"), path("moved")).unwrap();
    assert!(export("--merge --out refused", 1)["error"].to_string().contains("--base"));
    export("--adapter --out adapter", 0);
    export("--merge --base moved --out merged", 0);
    assert!(!path("refused").exists());
}

#[test]
fn a_stored_name_reaches_the_terminal_escaped() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    write_base(&path("base"), 1.);
    write_base(&path("other"), 2.);
    save_adapters(Base::open(path("base")).unwrap().named("name\u{1b}[2J\u{9b}"), &path("run"));
    for flags in ["--merge --base other", "--adapter", "--trainable-only"] {
        let mut command = rekindle();
        command.current_dir(&folder).args(["export", "run", "--out", "out"]).args(flags.split(' '));
        let output = command.output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!printed.contains(['\u{1b}', '\u{9b}']), "{printed}");
        assert_eq!(printed.contains(r"name\u{1b}[2J"), flags.contains("other"), "{printed}");
    }
}
