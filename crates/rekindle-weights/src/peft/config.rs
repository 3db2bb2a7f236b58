//! PEFT's `adapter_config.json`.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;
use serde_json::{Map, Value as Json};

use super::{patterns::Patterns, selects};
use crate::{LoraSettings, Task};

/// What does not change how a saved adapter computes, or is seen in its tensors, or is read below.
#[rustfmt::skip]
const UNDERSTOOD: [&str; 25] = [
    "peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "init_lora_weights",
    "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern",
    "rank_pattern", "bias", "ensure_weight_tying",
    "task_type", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version",
    "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "lora_ga_config",
];
/// The ways to initialize an adapter that leave the base as it is, beside `true` and `false`.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// `Lora` cannot train with this setting, but a merge can heed it.
const TRANSPOSED: &str = "fan_in_fan_out";
/// PEFT's default for both the rank and alpha.
const DEFAULT: f64 = 8.;

/// An adapter's configuration, as PEFT saves it.
#[derive(Clone, Debug)]
pub struct Config {
    json: Json,
    /// `None` if they cannot be read.
    alpha_patterns: Option<Patterns>,
}

impl Config {
    pub fn new(fields: Map<String, Json>) -> Self {
        let json = Json::Object(fields);
        let alpha_patterns = Patterns::new(json["alpha_pattern"].as_object().into_iter().flatten());
        Self { json, alpha_patterns }
    }

    pub fn json(&self) -> &Json {
        &self.json
    }

    pub fn base_name(&self) -> Option<&str> {
        self.json["base_model_name_or_path"].as_str().filter(|name| !name.is_empty())
    }

    pub fn revision(&self) -> Option<&str> {
        self.json["revision"].as_str()
    }

    pub fn task(&self) -> Option<Task> {
        match self.json["task_type"].as_str() {
            Some(name) => Task::ALL.iter().copied().find(|task| task.peft_name() == Some(name)),
            None => Task::of_class(self.json["auto_mapping"]["base_model_class"].as_str()?),
        }
    }

    pub fn has_transposed_weights(&self) -> bool {
        self.json[TRANSPOSED] == true
    }

    /// The alpha with which `alpha / rank` is a layer's scale. `None` if patterns disagree on it.
    pub fn alpha_of(&self, layer: &str, rank: usize) -> Option<f64> {
        let patterns =
            self.alpha_patterns.as_ref().filter(|patterns| !patterns.is_ambiguous(layer))?;
        let own = patterns.first(layer).and_then(Json::as_f64);
        Some(self.effective_alpha(own.unwrap_or(self.number("lora_alpha")), rank as f64))
    }

    /// False if PEFT would give this layer no adapter, whatever tensors the file has for it.
    pub fn adapts(&self, layer: &str) -> bool {
        // PEFT then adapts the layers that are tied to a target too.
        if self.json["ensure_weight_tying"] == true {
            return true;
        }
        let is_targeted = names_layer(&self.json["target_modules"], layer).unwrap_or(true);
        let is_excluded = names_layer(&self.json["exclude_modules"], layer).unwrap_or(false);
        is_targeted && !is_excluded && self.is_in_chosen_block(layer)
    }

    fn is_in_chosen_block(&self, layer: &str) -> bool {
        let chosen = match &self.json["layers_to_transform"] {
            Json::Array(blocks) if !blocks.is_empty() => blocks.as_slice(),
            block @ Json::Number(_) => std::slice::from_ref(block),
            _ => return true,
        };
        let is_named_whole = self.json["target_modules"]
            .as_array()
            .is_some_and(|targets| targets.contains(&layer.into()));
        let numbers =
            Vec::from_iter(layer.split('.').filter_map(|segment| segment.parse::<u64>().ok()));
        is_named_whole || numbers.iter().any(|number| chosen.contains(&(*number).into()))
    }

    /// The settings that a program has if it gives the same adapters with `Lora`. `ranks` has each
    /// adapted layer, by its full name.
    pub fn settings(&self, ranks: &BTreeMap<&str, usize>) -> LoraSettings {
        let alpha = self.effective_alpha(self.number("lora_alpha"), self.number("r"));
        let dropout = self.json["lora_dropout"].as_f64().unwrap_or(0.) as f32;
        let mut settings = LoraSettings::new(alpha, dropout);
        for (layer, rank) in ranks {
            let own = self.alpha_of(super::without_prefix(layer), *rank);
            if let Some(own) = own.filter(|own| *own != alpha) {
                settings.alphas.insert((*layer).to_owned(), own);
            }
        }
        settings.unsupported = self.unsupported();
        settings
    }

    /// The settings in use under which the adapter does something other than add `scale · B A`.
    pub fn unmergeable(&self) -> BTreeSet<String> {
        let mut settings = self.unsupported();
        settings.remove(TRANSPOSED);
        settings
    }

    fn unsupported(&self) -> BTreeSet<String> {
        let mut unsupported = BTreeSet::new();
        for (key, value) in self.json.as_object().into_iter().flatten() {
            let is_supported = match key.as_str() {
                "peft_type" => value == "LORA",
                "init_lora_weights" => {
                    value.as_str().is_none_or(|init| PLAIN_INITS.contains(&init))
                }
                "alpha_pattern" => self.alpha_patterns.is_some(),
                key => UNDERSTOOD.contains(&key) || !is_set(value),
            };
            if !is_supported {
                unsupported.insert(key.clone());
            }
        }
        unsupported
    }

    fn number(&self, key: &str) -> f64 {
        self.json[key].as_f64().unwrap_or(DEFAULT)
    }

    /// Rank-stabilized LoRA scales by `alpha / sqrt(rank)`.
    fn effective_alpha(&self, alpha: f64, rank: f64) -> f64 {
        if self.json["use_rslora"] == true { alpha * rank.sqrt() } else { alpha }
    }
}

/// Whether a list of endings, or a regular expression, names a layer. `None` if it is neither.
fn names_layer(names: &Json, layer: &str) -> Option<bool> {
    match names {
        Json::Array(endings) => {
            Some(endings.iter().filter_map(Json::as_str).any(|ending| selects(ending, layer)))
        }
        Json::String(pattern) if pattern != "all-linear" => {
            Some(Regex::new(&format!("^({pattern})$")).ok()?.is_match(layer))
        }
        _ => None,
    }
}

fn is_set(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}
