//! The example on a tiny Llama, with files as people write them. `cargo xtask finetune` checks its
//! numbers against PEFT's.

#[path = "../../examples/finetune_llama/config.rs"]
mod config;
#[expect(dead_code, reason = "it is built here only for its weights")]
#[path = "../../examples/finetune_llama/model.rs"]
mod model;

use std::{
    collections::HashMap,
    env, fs,
    path::PathBuf,
    process::{Command, Output},
};

use candle_core::{Device, safetensors};
use config::Config;
use rekindle::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const WORDS: [&str; 9] = ["?", "<end>", "user", "assistant", "one", "two", "three", "four", "five"];
const PAIRS: &str = r#"{"prompt": "one two", "completion": "three four"}
{"prompt": "two", "completion": "three"}
{"prompt": "three", "completion": "four five"}
"#;

fn llama_config() -> Value {
    json!({
        "model_type": "llama",
        "vocab_size": WORDS.len(),
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 16,
    })
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("model")).unwrap();
        let vocabulary: HashMap<_, _> = WORDS.into_iter().zip(0..).collect();
        let end = json!({
            "id": 1, "content": "<end>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let tokenizer = json!({
            "added_tokens": [end],
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" },
        });
        let template = "{% for turn in messages %}{{ turn.role }} {{ turn.content }}<end> {% endfor %}\
                        {% if add_generation_prompt %}assistant {% endif %}";
        let tokenizer_config = json!({ "eos_token": "<end>", "chat_template": template });
        folder.write("model/tokenizer.json", tokenizer.to_string());
        folder.write("model/tokenizer_config.json", tokenizer_config.to_string());
        folder.write("model/config.json", llama_config().to_string());
        folder.write("pairs.jsonl", PAIRS);
        folder.write_weights(1);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn write_weights(&self, seed: u64) {
        let params = Params::seeded(seed, &Device::Cpu);
        model::Llama::new(&Config::parse(&llama_config().to_string()).unwrap(), &params.builder())
            .unwrap();
        let weights = params.trainable().into_iter().map(|(name, var)| (name, var.detach()));
        safetensors::save(&weights.collect(), self.path("model/model.safetensors")).unwrap();
    }

    fn run(&self, flags: &str) -> Output {
        let tests = env::current_exe().unwrap();
        let program = tests.parent().unwrap().with_file_name("examples/finetune_llama");
        assert!(program.exists(), "build the example first: cargo build --workspace --examples");
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("REKINDLE_DEVICE", "cpu");
        command.args(["--model", "model", "--save-every", "2"]).args(flags.split(' '));
        command.output().unwrap()
    }

    /// The last line of a run that succeeds.
    fn done(&self, flags: &str) -> String {
        let output = self.run(flags);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).lines().last().unwrap().to_owned()
    }

    #[track_caller]
    fn assert_fails(&self, flags: &str, cause: &str) {
        let output = self.run(flags);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(cause), "{said}");
    }
}

#[test]
fn an_extended_run_ends_as_a_long_one_and_keeps_its_settings_without_the_flags() {
    let folder = Folder::new();
    for dtype in ["f32", "bf16"] {
        let common = format!("--text pairs.jsonl --dtype {dtype}");
        let recipe = "--rank 2 --alpha 3 --dropout 0.2 --targets q_proj,up_proj --lr 0.01";
        let long = folder.done(&format!("{common} --store long-{dtype} --steps 6 {recipe}"));
        folder.done(&format!("{common} --store {dtype} --steps 4 {recipe}"));
        assert_eq!(folder.done(&format!("{common} --store {dtype} --steps 6")), long);
    }
}

#[test]
fn the_prompt_is_given_through_the_template_and_the_end_of_turn_is_learnt() {
    let folder = Folder::new();
    let output = folder.run("--text pairs.jsonl --steps 30 --lr 0.03 --logits logits --merge");
    let said = String::from_utf8_lossy(&output.stderr);
    let answer = "| user one two assistant three four\n";
    let (before, after) = said.split_once("After:").expect(&said);
    assert!(!before.contains(answer) && after.contains(answer), "{said}");

    let recorded = safetensors::load(folder.path("logits"), &Device::Cpu).unwrap();
    assert_eq!(recorded["tokens"].to_vec2::<u32>().unwrap(), [[2, 4, 5, 1, 3, 6, 7]]);
    assert!(folder.path("runs/merged/tokenizer_config.json").exists());
}

#[test]
fn gradient_checkpointing_changes_no_bit() {
    let folder = Folder::new();
    let last_line = |flags: &str| {
        let output = folder.run(&format!("--text pairs.jsonl --steps 3 --dropout 0.1 {flags}"));
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().lines().last().unwrap().to_owned()
    };
    assert_eq!(last_line("--store with --gradient-checkpointing"), last_line("--store without"));
}

#[test]
fn a_run_checks_its_gradients_validates_keeps_its_best_and_draws_its_curves() {
    let folder = Folder::new();
    // At this rate the run goes astray, so that its best checkpoint is an early one.
    let output = folder.run("--text pairs.jsonl --store store --steps 20 --lr 3");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !said.contains("could not be checked"), "{said}");
    assert!(said.lines().any(|line| line.contains("val_loss")), "{said}");

    let store = Store::open(folder.path("store")).unwrap();
    let position: Value = store.checkpoint(&Pick::Head).unwrap().value("loop").unwrap();
    assert_eq!(position["checks_done"], 1);
    let history = store.history(&Pick::Head).unwrap();
    let losses = history.series("val_loss");
    let steps = Vec::from_iter(losses.iter().map(|(step, _)| *step));
    assert_eq!(steps, Vec::from_iter((2..=20).step_by(2)));
    let (best, _) = losses.iter().min_by(|left, right| left.1.total_cmp(&right.1)).unwrap();
    let kept = Vec::from_iter(store.list().unwrap().iter().map(|info| info.step));
    assert_eq!(kept, [*best, 18, 20]);
}

#[test]
fn a_file_saved_on_windows_gives_the_same_run() {
    let folder = Folder::new();
    for (name, text) in [("pairs.jsonl", PAIRS), ("plain.txt", "one two\nthree four\nfive one\n")] {
        let flags = |store| format!("--text {name} --steps 2 --store {name}-{store}");
        folder.write(name, text);
        let clean = folder.done(&flags("clean"));

        let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        folder.write(name, &windows);
        assert_eq!(folder.done(&flags("utf-8")), clean);
        folder.write(name, Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)));
        assert_eq!(folder.done(&flags("utf-16")), clean);
    }
}

#[test]
fn a_bad_line_is_an_error_with_its_number() {
    let folder = Folder::new();
    let long = json!({ "prompt": "one ".repeat(20), "completion": "two" }).to_string();
    for (line, cause) in [
        (r#"{"prompt": "one", "answer": "two"}"#, "missing field `completion`"),
        (r#"{"prompt": "one", "completion": "tw"#, "EOF while parsing"),
        (r#"{"prompt": "one", "completion": " "}"#, "its completion is empty"),
        (&long, "it has 25 tokens, and the model takes 16"),
    ] {
        folder.write("bad.jsonl", format!("{PAIRS}\n{line}\n"));
        folder.assert_fails("--text bad.jsonl", "bad.jsonl: line 5: ");
        folder.assert_fails("--text bad.jsonl", cause);
    }
    assert!(!folder.path("runs").exists());
}

#[test]
fn text_that_is_not_unicode_is_refused_by_its_name() {
    let folder = Folder::new();
    folder.write("latin.txt", b"one two caf\xe9 three");
    folder.assert_fails("--text latin.txt", "latin.txt\" is not valid UTF-8");
}

#[test]
fn a_setting_that_is_not_implemented_is_an_error() {
    let folder = Folder::new();
    for (key, value) in [
        ("model_type", json!("gemma")),
        ("hidden_act", json!("gelu")),
        ("sliding_window", json!(4)),
        ("attention_dropout", json!(0.1)),
        ("rope_scaling", json!({ "rope_type": "yarn", "factor": 2 })),
    ] {
        let mut config = llama_config();
        config[key] = value;
        folder.write("model/config.json", config.to_string());
        folder.assert_fails("--text pairs.jsonl", key);
    }
}

#[test]
fn a_resume_on_other_weights_or_other_data_is_refused() {
    let folder = Folder::new();
    folder.done("--text pairs.jsonl --steps 2");
    folder.write("other.jsonl", PAIRS.replace("five", "one"));
    folder.assert_fails("--text other.jsonl --steps 4", "config.text");
    let mut config = llama_config();
    config["bos_token_id"] = json!(3);
    folder.write("model/config.json", config.to_string());
    folder.assert_fails("--text pairs.jsonl --steps 4", "model.base.config.json");
    folder.write_weights(2);
    folder.assert_fails("--text pairs.jsonl --steps 4", "model.base.hash");
}
