//! A base whose head is tied to its embedding, where training may have parted the two.

use super::{TrainedModel, entry::Entry, tuning::Tuning};
use crate::{
    Error, Result, Task,
    transformers::{LM_HEAD, is_embedding, is_lm_head},
};

/// What the trained model's head is, apart from any adapter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Head {
    /// A stored tensor of its own.
    Stored,
    /// A tensor of its own in the base.
    OfBase,
    /// The embedding, as it is stored.
    StoredEmbedding,
    /// The embedding, as the base has it.
    BaseEmbedding,
}

pub struct Tie {
    pub embedding_key: String,
    pub head_key: String,
    pub head: Head,
    /// Whether the base has a head that differs from its embedding, which transformers then uses.
    pub base_has_own_head: bool,
    /// Whether a head can be given without disturbing anything else that is tied.
    can_be_parted: bool,
}

impl Tie {
    /// Returns `None` if the served model has no tied head. It needs the base's tensors.
    pub fn find(tuning: &Tuning) -> Result<Option<Self>> {
        let has_lm_head =
            matches!(tuning.task, None | Some(Task::CausalLm | Task::MaskedLm | Task::Seq2SeqLm));
        let Some(architecture) = tuning.architecture.filter(|found| found.is_tied && has_lm_head)
        else {
            return Ok(None);
        };
        let embeddings = find_embeddings(tuning, architecture.vocab_size);
        let changed = Vec::from_iter(tuning.weights.keys().chain(tuning.adapters.keys()));
        if architecture.is_encoder_decoder || embeddings.len() > 1 {
            // Several tables share one tensor there, under names that differ between families.
            return match changed.iter().find(|key| embeddings.contains(key) || is_lm_head(key)) {
                Some(key) => Err(cannot_part(key)),
                None => Ok(None),
            };
        }
        let Some(&embedding_key) = embeddings.first() else { return Ok(None) };
        let mut keys = tuning.base.keys().chain(changed);
        let named_head = keys.find(|key| is_lm_head(key));
        let head_key = named_head.map_or(LM_HEAD, String::as_str);

        // Another family's head may have any name, unless its body is laid out as Llama's.
        let has_usual_head = match tuning.family {
            Some(family) => family.is_decoder,
            None => named_head.is_some() || embedding_key == "model.embed_tokens.weight",
        };
        Ok(Some(Self {
            embedding_key: embedding_key.clone(),
            head_key: head_key.to_owned(),
            head: find_head(tuning, embedding_key, head_key, architecture.has_own_head)?,
            base_has_own_head: architecture.has_own_head,
            can_be_parted: tuning.task == Some(Task::CausalLm)
                && has_usual_head
                && head_key == LM_HEAD,
        }))
    }

    /// The head's weight, under the head's name.
    pub fn head_entry<'a>(&self, tuning: &Tuning<'a>) -> Entry<'a> {
        let entry = match self.head {
            Head::Stored => &tuning.weights[&self.head_key],
            Head::OfBase => &tuning.base[&self.head_key],
            Head::StoredEmbedding => &tuning.weights[&self.embedding_key],
            Head::BaseEmbedding => &tuning.base[&self.embedding_key],
        };
        let name_in_base = tuning.base.get(&self.head_key).map(|head| &head.name);
        entry.clone().named(name_in_base.unwrap_or(&self.head_key))
    }

    /// Whether the head and the embedding are equal once all that was trained is merged.
    pub fn still_holds(&self, tuning: &Tuning, model: &TrainedModel) -> Result<bool> {
        let keys = [&self.embedding_key, &self.head_key];
        if keys.iter().any(|key| tuning.adapters.contains_key(*key)) {
            return Ok(false);
        }
        let is_embedding_stored = tuning.weights.contains_key(&self.embedding_key);
        Ok(match self.head {
            Head::Stored => {
                tuning.have_equal_weights(model, &self.embedding_key, &self.head_key)?
            }
            Head::OfBase => !is_embedding_stored && !self.base_has_own_head,
            Head::StoredEmbedding => true,
            Head::BaseEmbedding => !is_embedding_stored,
        })
    }

    pub fn check_can_be_parted(&self) -> Result<()> {
        if self.can_be_parted { Ok(()) } else { Err(cannot_part(&self.embedding_key)) }
    }
}

/// The keys of the base's tables of tokens, but for a head under a known name. In another family's
/// base, any matrix with a row for each token may be one.
fn find_embeddings<'t>(tuning: &'t Tuning, vocab_size: Option<usize>) -> Vec<&'t String> {
    let mut keys = Vec::new();
    for (key, entry) in &tuning.base {
        let has_row_per_token = matches!(entry.shape[..], [rows, _] if Some(rows) == vocab_size);
        if is_embedding(key) || (tuning.family.is_none() && has_row_per_token && !is_lm_head(key)) {
            keys.push(key);
        }
    }
    keys
}

fn find_head(tuning: &Tuning, embedding: &str, head: &str, has_own_head: bool) -> Result<Head> {
    if tuning.weights.contains_key(head) {
        return Ok(Head::Stored);
    }
    let uses_head_of_base = match &tuning.unused {
        _ if tuning.is_imported => has_own_head,
        Some(unused) => tuning.base.contains_key(head) && !unused.contains(head),
        None if has_own_head => {
            return Err(Error::invalid(
                "the base has a head that differs from its tied embedding, and the checkpoint does \
                 not say which of the two the model used; train it one step further with this \
                 release, with the base given to `Params::with_base`",
            ));
        }
        None => false,
    };
    if uses_head_of_base {
        return Ok(Head::OfBase);
    }
    // PEFT trains a copy of a module that it saves, and the head stays tied to the original.
    let is_copy = tuning.is_imported && !tuning.in_place.contains(embedding);
    let follows_stored = tuning.weights.contains_key(embedding) && !is_copy;
    Ok(if follows_stored { Head::StoredEmbedding } else { Head::BaseEmbedding })
}

fn cannot_part(key: &str) -> Error {
    Error::invalid(format_args!(
        "training has changed one side of the tie between {key:?} and the model's other tables, and \
         rekindle cannot untie those in this class; leave the tied layers frozen, or \
         give `--task custom` and load the export with your own code"
    ))
}
