//! A state dict, under the names that the bare model has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rekindle_checkpoint::{
    ErrorKind, Result,
    raw::{Foreign, error},
};
use rekindle_state::{MODEL, Role, raw::encode};
use rekindle_weights::peft::ImportedAdapter;

use crate::{
    error::{full_list, invalid_input, short_list},
    item::Item,
    parts::{self, AVERAGE_COUNTER, MAX_NAME_LEN, Part},
    tensor::View,
    wrappers,
};

/// safetensors uses this key of its header for itself.
const RESERVED_NAME: &str = "__metadata__";

pub struct Weights {
    by_name: BTreeMap<String, Arc<View>>,
    /// Each distinct tensor's names, in the file's order. Tied weights have more than one.
    aliases: Vec<Vec<String>>,
    has_wrapper: bool,
}

impl Weights {
    pub fn read(part: &Part, foreign: &mut Foreign) -> Result<Self> {
        let mut entries = entries(part.item);
        if part.item.has(AVERAGE_COUNTER) {
            entries.retain(|(key, _)| key != AVERAGE_COUNTER);
            foreign
                .left_out
                .push(format!("{AVERAGE_COUNTER:?}: the counter of an `AveragedModel`"));
        }
        // Every name has to have the prefix, since a model may have its own layer called `module`.
        let is_wrapped =
            |key: &str| wrappers::strip_parallel(&wrappers::strip_unmistakable(key)).is_some();
        let has_wrapper = entries.iter().all(|(key, _)| is_wrapped(key));
        let mut weights = Self { by_name: BTreeMap::new(), aliases: Vec::new(), has_wrapper };

        let mut index_by_identity: BTreeMap<_, usize> = BTreeMap::new();
        let mut skipped = Vec::new();
        let mut is_renamed = false;
        for (key, item) in &entries {
            let key = key.as_str();
            if key.len() > MAX_NAME_LEN || key == RESERVED_NAME {
                return Err(invalid_input(
                    "a tensor's name is reserved, or over 1,024 bytes; rename it",
                ));
            }
            let view = match item {
                Item::Tensor(view) => view,
                Item::UnsupportedTensor(reason) => {
                    let message =
                        format_args!("tensor {key:?} {reason}; convert or drop it in PyTorch");
                    return Err(error(ErrorKind::Unsupported, message));
                }
                _ => {
                    skipped.push(key);
                    continue;
                }
            };

            let name = weights.bare_name(key);
            if name != key {
                is_renamed = true;
            }
            let previous = weights.by_name.insert(name.clone(), Arc::clone(view));
            if previous.is_some() {
                return Err(invalid_input(format_args!(
                    "two tensors are named {name:?} once their prefixes are stripped; rename one"
                )));
            }

            let identity = view.identity();
            if let Some(&index) = index_by_identity.get(&identity) {
                weights.aliases[index].push(name);
            } else {
                index_by_identity.insert(identity, weights.aliases.len());
                weights.aliases.push(vec![name]);
            }
        }

        let mut summary = format!("the weights: {} tensors", weights.by_name.len());
        if !part.path.is_empty() {
            summary += &format!(", from {:?}", part.path);
        }
        foreign.carried.push(summary);
        if is_renamed {
            foreign.notes.push(
                "what wrappers add to names, such as `_orig_mod.` and `module.`, was stripped"
                    .into(),
            );
        }
        if !skipped.is_empty() {
            let skipped = full_list(skipped);
            foreign.left_out.push(format!("{skipped} among the weights: not tensors"));
        }
        Ok(weights)
    }

    /// A name without what the wrappers around these weights have added to it.
    pub fn bare_name(&self, name: &str) -> String {
        let name = wrappers::strip_unmistakable(name);
        let mut bare = name.as_str();
        while self.has_wrapper
            && let Some(rest) = wrappers::strip_parallel(bare)
        {
            bare = rest;
        }
        bare.to_owned()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub fn shapes(&self) -> BTreeSet<&[usize]> {
        self.by_name.values().map(|view| view.shape.as_slice()).collect()
    }

    pub fn named_shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.by_name.iter().map(|(name, view)| (name.as_str(), view.shape.as_slice()))
    }

    pub fn get(&self, name: &str) -> Option<&View> {
        self.by_name.get(name).map(Arc::as_ref)
    }

    /// The tensors that are not known to be buffers, each under its first name.
    pub fn possible_parameters(&self) -> Vec<&str> {
        let first_names = self.aliases.iter().map(|names| names[0].as_str());
        first_names.filter(|name| !is_buffer(name, &self.by_name[*name])).collect()
    }

    /// `trained` has the names of the optimizer's parameters, if there is an optimizer.
    pub fn add_to(
        self,
        foreign: &mut Foreign,
        adapter: Option<ImportedAdapter>,
        trained: Option<&BTreeSet<String>>,
    ) {
        self.add_notes(foreign);
        let settings = adapter.as_ref().and_then(|adapter| encode(&adapter.settings).ok());
        foreign.add_component(MODEL, None, settings, None);
        if let Some(adapter) = adapter {
            foreign.set_inputs(MODEL, adapter.inputs);
        }
        for names in self.aliases {
            let view = Arc::clone(&self.by_name[&names[0]]);
            let role = role(&names, &view, trained);
            let names = names.into_iter().map(|name| (MODEL.into(), name));
            foreign.add_tensor(names, (view.dtype, view.shape.clone()), role, move || view.load());
        }
    }

    fn add_notes(&self, foreign: &mut Foreign) {
        let mut bools = Vec::new();
        for (name, view) in &self.by_name {
            if view.was_bool {
                bools.push(name);
            }
        }
        if !bools.is_empty() {
            let bools = short_list(bools);
            foreign.notes.push(format!("candle has no bool, so these are u8: {bools}"));
        }

        let tied: Vec<_> = self.aliases.iter().filter(|names| names.len() > 1).collect();
        if !tied.is_empty() {
            foreign.notes.push(format!("these are tied, and stored once: {}", short_list(tied)));
        }
    }
}

/// The entries of a state dict, or the tensors of a tree of dicts under their keys joined by dots.
pub fn entries(item: &Item) -> Vec<(String, &Item)> {
    let mut entries = Vec::new();
    add_entries(item, "", &mut entries);
    entries
}

fn add_entries<'a>(item: &'a Item, prefix: &str, entries: &mut Vec<(String, &'a Item)>) {
    let is_state_dict = parts::is_state_dict(item);
    for (key, child) in item.keyed_children() {
        if !is_state_dict && !parts::may_hold_weights(&key, child) {
            continue;
        }
        let name = format!("{prefix}{key}");
        // A name that is too long ends the descent, and is refused when the weights are read.
        if is_state_dict || child.is_tensor() || name.len() > MAX_NAME_LEN {
            entries.push((name, child));
        } else {
            add_entries(child, &format!("{name}."), entries);
        }
    }
}

fn role(names: &[String], view: &View, trained: Option<&BTreeSet<String>>) -> Role {
    if is_buffer(&names[0], view) {
        return Role::Buffer;
    }
    // Without an optimizer, nothing says that a parameter was frozen.
    let Some(trained) = trained else {
        return Role::Trainable;
    };
    let is_trained = names.iter().any(|name| trained.contains(name));
    if is_trained { Role::Trainable } else { Role::Frozen }
}

/// A state dict does not tell buffers from parameters; these are known to be buffers.
fn is_buffer(name: &str, view: &View) -> bool {
    let last_segment = name.rsplit('.').next();
    !view.dtype.is_float() || matches!(last_segment, Some("running_mean" | "running_var"))
}
