//! What has trained beside the adapters, in the two forms that PEFT has for it.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_state::Role;

use crate::{
    Error, Result, Task,
    export::{
        TrainedModel,
        entry::{Entry, Origin},
        ties::{Head, Tie},
        tuning::Tuning,
    },
    transformers::{is_embedding, is_head, is_lm_head},
};

/// By key.
type Entries<'a> = BTreeMap<String, Entry<'a>>;

pub struct OtherLayers<'a> {
    /// PEFT's `modules_to_save`, each with all of its tensors.
    pub modules: BTreeMap<String, Entries<'a>>,
    /// The biases of layers whose weights are the base's.
    pub biases: Entries<'a>,
}

impl<'a> OtherLayers<'a> {
    pub fn find(model: &TrainedModel, tuning: &Tuning<'a>) -> Result<Self> {
        let tie = Tie::find(tuning)?;
        let mut changed = changed_weights(model, tuning, tie.as_ref())?;
        match &tie {
            Some(tie) => add_tied_head(tuning, tie, &mut changed)?,
            None if tuning.base.is_empty() => refuse_unknown_tie(tuning, &changed)?,
            None => {}
        }

        let mut modules = BTreeMap::new();
        for module in whole_modules(tuning, &changed) {
            let is_within =
                |key: &&String| key.strip_prefix(&module).is_some_and(|rest| rest.starts_with('.'));
            if tuning.adapters.keys().any(|key| is_within(&key)) {
                return Err(Error::invalid(format_args!(
                    "{module:?} has an adapter and has trained itself too, which PEFT cannot load; \
                     freeze what is not an adapter, or export the model merged"
                )));
            }
            // PEFT wants all of a module that it saves, so the base gives what stayed frozen.
            let mut tensors = Entries::new();
            for source in [&tuning.base, &tuning.weights, &changed] {
                let within = source.iter().filter(|(key, _)| is_within(key));
                tensors.extend(within.map(|(key, entry)| (key.clone(), entry.clone())));
            }
            changed.retain(|key, _| !tensors.contains_key(key));
            modules.insert(module, tensors);
        }
        if let Some(entry) = changed.values().find(|entry| !entry.name.ends_with(".bias")) {
            return Err(Error::invalid(format_args!(
                "{:?} has trained and is in no layer, so PEFT cannot save it; export the model merged",
                entry.name
            )));
        }
        Ok(Self { modules, biases: changed })
    }

    /// PEFT's setting `bias`.
    pub fn bias_setting(&self, tuning: &Tuning) -> &'static str {
        let is_adapted =
            |key: &String| tuning.adapters.contains_key(&key.replace(".bias", ".weight"));
        if self.biases.is_empty() {
            "none"
        } else if self.biases.keys().all(is_adapted) {
            "lora_only"
        } else {
            "all"
        }
    }
}

/// The stored tensors that have trained, or that differ from the base's for another reason.
fn changed_weights<'a>(
    model: &TrainedModel,
    tuning: &Tuning<'a>,
    tie: Option<&Tie>,
) -> Result<Entries<'a>> {
    let mut changed = Entries::new();
    for (key, stored) in &tuning.weights {
        let tied_to = tie.filter(|tie| tie.head_key == *key).map(|tie| &tie.embedding_key);
        let in_base = tuning.base.get(key).or_else(|| tuning.base.get(tied_to?));
        let is_changed = match (stored.origin, in_base.map(|entry| entry.origin)) {
            _ if stored.role == Role::Trainable => true,
            (Origin::Stored(name), Some(Origin::Base { tensor, .. })) => {
                model.hash_of(name)? != rekindle_device::hash(&tensor.read(stored.dtype)?)?
            }
            // With no base at hand, a frozen weight has to be taken for the base's.
            _ => !tuning.base.is_empty() || stored.role == Role::Buffer,
        };
        if is_changed {
            changed.insert(key.clone(), stored.clone());
        }
    }
    Ok(changed)
}

/// PEFT would leave the head as the base has it, whatever becomes of the embedding.
fn add_tied_head<'a>(tuning: &Tuning<'a>, tie: &Tie, changed: &mut Entries<'a>) -> Result<()> {
    let is_embedding_changed = changed.contains_key(&tie.embedding_key);
    let differs_from_served = match tie.head {
        Head::Stored | Head::OfBase => false,
        Head::StoredEmbedding | Head::BaseEmbedding => {
            is_embedding_changed || tie.base_has_own_head
        }
    };
    if differs_from_served {
        changed.insert(tie.head_key.clone(), tie.head_entry(tuning));
    }
    if changed.contains_key(&tie.head_key) {
        tie.check_can_be_parted()?;
    }
    Ok(())
}

fn refuse_unknown_tie(tuning: &Tuning, changed: &Entries) -> Result<()> {
    let has_own_head = tuning.weights.keys().any(|key| is_lm_head(key));
    let may_have_head =
        matches!(tuning.task, None | Some(Task::CausalLm | Task::MaskedLm | Task::Seq2SeqLm));
    match changed.keys().find(|key| is_embedding(key)) {
        Some(key) if may_have_head && !has_own_head => Err(Error::invalid(format_args!(
            "{key:?} has trained, and only the base can tell whether the head is tied to it; give `--base`"
        ))),
        _ => Ok(()),
    }
}

/// The outermost modules in which more than a bias has changed.
fn whole_modules(tuning: &Tuning, changed: &Entries) -> Vec<String> {
    let has_new_head = tuning.task.is_some_and(Task::has_new_head);
    let mut modules = BTreeSet::new();
    for key in changed.keys().filter(|key| !key.ends_with(".bias")) {
        modules.extend(key.rsplit_once('.').map(|(module, _)| module));
    }
    // PEFT saves a task's head whether or not it has trained.
    for layer in tuning.head_layers().iter().filter(|layer| has_new_head && is_head(layer)) {
        modules.extend(layer.split('.').next());
    }
    let is_nested =
        |module: &str| modules.iter().any(|outer| module.starts_with(&format!("{outer}.")));
    modules.iter().filter(|module| !is_nested(module)).map(ToString::to_string).collect()
}
