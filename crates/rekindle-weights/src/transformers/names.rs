//! What the names of tensors mean in transformers' models.

use crate::peft::selects;

/// The weight of a decoder's head.
pub const LM_HEAD: &str = "lm_head.weight";

/// The weights that may be tied to the embedding.
const LM_HEADS: [&str; 5] = [
    LM_HEAD,
    "lm_head.decoder.weight",
    "cls.predictions.decoder.weight",
    "vocab_projector.weight",
    "proj_out.weight",
];
const EMBEDDINGS: [&str; 5] = [
    "embed_tokens.weight",
    "embed_in.weight",
    "shared.weight",
    "word_embeddings.weight",
    "wte.weight",
];
/// The modules that a task's class has beside the model's body.
const HEADS: [&str; 9] = [
    "classifier",
    "cls",
    "lm_head",
    "pre_classifier",
    "qa_outputs",
    "score",
    "vocab_layer_norm",
    "vocab_projector",
    "vocab_transform",
];

/// Whether it is the table of a model's tokens.
pub fn is_embedding(name: &str) -> bool {
    EMBEDDINGS.iter().any(|embedding| selects(embedding, name))
}

/// Whether it is the weight that turns hidden states into logits over the tokens.
pub fn is_lm_head(name: &str) -> bool {
    LM_HEADS.iter().any(|head| selects(head, name))
}

/// Whether it belongs to a task's head, and not to the model's body.
pub fn is_head(name: &str) -> bool {
    name.split('.').next().is_some_and(|module| HEADS.contains(&module))
}

pub fn is_pooler(name: &str) -> bool {
    name.split('.').any(|module| module == "pooler")
}

/// Whether a model may do without it, so that an export has to know if it did.
pub fn is_optional_part(name: &str) -> bool {
    is_head(name) || is_lm_head(name) || is_pooler(name)
}
