//! The order in which a model of transformers lists its parameters, and so gives them to a
//! `Trainer`'s optimizer. safetensors does not keep it.

use rekindle_weights::peft;

use crate::layout::Hub;

/// A family's modules, each after those of its siblings that are made before it.
type Family = &'static [&'static str];

#[rustfmt::skip]
const LLAMA: Family = &[
    "model", "embed_tokens", "layers",
    "self_attn", "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm",
    "mlp", "gate_proj", "up_proj", "down_proj",
    "input_layernorm", "post_attention_layernorm", "norm", "lm_head", "score",
];
#[rustfmt::skip]
const GPT2: Family = &[
    "transformer", "wte", "wpe", "h",
    "ln_1", "attn", "c_attn", "ln_2", "mlp", "c_fc", "c_proj",
    "ln_f", "lm_head", "score",
];
#[rustfmt::skip]
const BERT: Family = &[
    "bert", "embeddings", "word_embeddings", "position_embeddings", "token_type_embeddings",
    "encoder", "layer", "attention", "self", "query", "key", "value",
    "intermediate", "output", "dense", "LayerNorm", "pooler", "classifier",
];
/// What may end a name in any family.
const LEAVES: [&str; 4] = ["weight", "bias", peft::DOWN_MODULE, peft::UP_MODULE];

/// Sorts names into the model's order. Returns `None` if that is not known.
pub fn sort<'a>(names: &[&'a str], hub: &Hub) -> Option<Vec<&'a str>> {
    families(hub).iter().find_map(|family| sort_as(family, names))
}

/// The families that the model may be of. No name fits more than one of them.
fn families(hub: &Hub) -> &'static [Family] {
    match hub.model_type.as_deref() {
        Some("llama" | "mistral" | "qwen2" | "qwen3" | "gemma" | "smollm3") => &[LLAMA],
        Some("gpt2") => &[GPT2],
        Some("bert") => &[BERT],
        Some(_) => &[],
        None => {
            // An adapter does not record its base's type, so its names have to tell. XGLM has
            // Llama's names for its attention, in another order.
            let Some(adapter) = &hub.adapter else { return &[] };
            let base = adapter.config["base_model_name_or_path"].as_str().unwrap_or_default();
            if base.to_ascii_lowercase().contains("xglm") { &[] } else { &[LLAMA, GPT2, BERT] }
        }
    }
}

fn sort_as<'a>(family: Family, names: &[&'a str]) -> Option<Vec<&'a str>> {
    let mut ranked = Vec::new();
    for &name in names {
        let bare = peft::without_prefix(name);
        let ranks: Option<Vec<usize>> =
            bare.split('.').map(|segment| rank(family, segment)).collect();
        ranked.push((ranks?, name));
    }
    ranked.sort();
    Some(ranked.into_iter().map(|(_, name)| name).collect())
}

/// A segment's place among its siblings, which are either all numbers or all names.
fn rank(family: Family, segment: &str) -> Option<usize> {
    match segment.parse() {
        Ok(index) => Some(index),
        Err(_) => LEAVES.iter().chain(family).position(|known| *known == segment),
    }
}
