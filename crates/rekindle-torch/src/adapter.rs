//! What PEFT's `adapter_config.json` says beyond the adapter's tensors.

use std::collections::BTreeSet;

use rekindle_checkpoint::raw::Foreign;
use rekindle_state::raw::{Json, encode};
use rekindle_weights::{LoraSettings, ModelSettings};

use crate::error::full_list;

/// What does not change how a saved adapter computes, or is seen in its tensors, or is read below.
#[rustfmt::skip]
const UNDERSTOOD: [&str; 25] = [
    "peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "init_lora_weights",
    "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern",
    "rank_pattern", "bias", "ensure_weight_tying",
    "task_type", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version",
    "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "lora_ga_config",
];
/// The ways to start an adapter that leave the base as it is, beside `true` and `false`.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// PEFT's default for both the rank and alpha.
const DEFAULT: f64 = 8.;

/// The model's settings, as a program with the same `Lora` has them.
pub fn settings(config: &Json, foreign: &mut Foreign) -> Option<Json> {
    foreign.add_extra("adapter_config".into(), config.clone());
    let mut alpha = config["lora_alpha"].as_f64().unwrap_or(DEFAULT);
    if config["use_rslora"] == true {
        // It scales by `alpha / sqrt(rank)`.
        alpha *= config["r"].as_f64().unwrap_or(DEFAULT).sqrt();
    }
    let dropout = config["lora_dropout"].as_f64().unwrap_or(0.) as f32;

    let unsupported = unsupported_settings(config);
    if unsupported.is_empty() {
        foreign.carried.push(format!("the adapter's settings: alpha {alpha}, dropout {dropout}"));
        foreign.notes.push(
            "the names are PEFT's, so build the model under `builder.pp(\"base_model.model\")`; the \
             source does not record its base's content, so the program's is not checked"
                .into(),
        );
    } else {
        let names = full_list(&unsupported);
        foreign
            .notes
            .push(format!("`Lora` lacks the adapter's {names}, so it cannot go on with it"));
    }
    let mut lora = LoraSettings::new(alpha, dropout);
    lora.unsupported = unsupported;
    let mut settings = ModelSettings::default();
    settings.lora = Some(lora);
    encode(&settings).ok()
}

/// The settings that are in use, and make it another adapter than plain LoRA.
fn unsupported_settings(config: &Json) -> BTreeSet<String> {
    let mut unsupported = BTreeSet::new();
    for (key, value) in config.as_object().into_iter().flatten() {
        let is_supported = match key.as_str() {
            "peft_type" => value == "LORA",
            "init_lora_weights" => value.as_str().is_none_or(|start| PLAIN_STARTS.contains(&start)),
            "rank_pattern" => config["use_rslora"] != true || !is_set(value),
            key => UNDERSTOOD.contains(&key) || !is_set(value),
        };
        if !is_supported {
            unsupported.insert(key.clone());
        }
    }
    unsupported
}

fn is_set(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}
