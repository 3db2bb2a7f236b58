//! A state dict, under the names that the bare model has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rekindle_checkpoint::{
    ErrorKind, Result,
    raw::{Foreign, error},
};
use rekindle_state::{MODEL, Role};

use crate::{item::Item, parts::Part, some_of, tensor::View, undecided};

/// What `torch.compile` and `DistributedDataParallel` put before each name.
const WRAPPERS: [&str; 2] = ["_orig_mod.", "module."];
const MAX_NAME: usize = 1024;

pub struct Weights {
    by_name: BTreeMap<String, Arc<View>>,
    /// Each distinct tensor's names, in the file's order.
    tied: Vec<Vec<String>>,
    has_wrapper: bool,
}

impl Weights {
    pub fn read(part: &Part, foreign: &mut Foreign) -> Result<Self> {
        let entries = part.item.entries();
        // A model may have a layer of its own that is called `module`.
        let has_wrapper =
            entries.iter().all(|(key, _)| WRAPPERS.iter().any(|w| key.starts_with(w)));
        let mut weights = Self { by_name: BTreeMap::new(), tied: Vec::new(), has_wrapper };
        let (mut index_of, mut skipped, mut is_renamed) = (BTreeMap::new(), Vec::new(), false);
        for (key, item) in entries {
            if key.len() > MAX_NAME || &**key == "__metadata__" {
                return Err(undecided(
                    "a tensor's name is reserved, or over 1,024 bytes; rename it",
                ));
            }
            let view = match item {
                Item::Tensor(view) => view,
                Item::Unheld(why) => {
                    let message =
                        format_args!("tensor {key:?} {why}; convert or drop it in PyTorch");
                    return Err(error(ErrorKind::Unsupported, message));
                }
                _ => {
                    skipped.push(key);
                    continue;
                }
            };
            let name = weights.bare_name(key);
            is_renamed |= name != **key;
            if weights.by_name.insert(name.clone(), view.clone()).is_some() {
                return Err(undecided(format_args!(
                    "two tensors are named {name:?} once their prefixes are stripped; rename one"
                )));
            }
            let index = *index_of.entry(view.identity()).or_insert(weights.tied.len());
            weights.tied.resize_with(weights.tied.len().max(index + 1), Vec::new);
            weights.tied[index].push(name);
        }
        let place =
            if part.path.is_empty() { String::new() } else { format!(", from {:?}", part.path) };
        foreign.carried.push(format!("the weights: {} tensors{place}", weights.by_name.len()));
        if is_renamed {
            foreign.notes.push("the prefixes `_orig_mod.` and `module.` were stripped".into());
        }
        if !skipped.is_empty() {
            foreign.left_out.push(format!("{} among the weights: not tensors", some_of(skipped)));
        }
        Ok(weights)
    }

    pub fn bare_name(&self, mut name: &str) -> String {
        while self.has_wrapper
            && let Some(rest) = WRAPPERS.iter().find_map(|w| name.strip_prefix(w))
        {
            name = rest;
        }
        // A layer can be compiled by itself.
        Vec::from_iter(name.split('.').filter(|segment| *segment != "_orig_mod")).join(".")
    }

    pub fn get(&self, name: &str) -> Option<&View> {
        self.by_name.get(name).map(|view| &**view)
    }

    /// The tensors that may be parameters, each under its first name.
    pub fn candidates(&self) -> impl Iterator<Item = (&str, &View)> {
        let firsts = self.tied.iter().map(|names| (&*names[0], &*self.by_name[&names[0]]));
        firsts.filter(|(name, view)| !is_buffer(name, view))
    }

    /// `trained` is `None` if no optimizer says which are.
    pub fn add_to(self, foreign: &mut Foreign, trained: Option<&BTreeSet<String>>) {
        let bools = Vec::from_iter(
            self.by_name.iter().filter(|(_, view)| view.was_bool).map(|(name, _)| name),
        );
        if !bools.is_empty() {
            foreign.notes.push(format!("candle has no bool, so these are u8: {}", some_of(bools)));
        }
        let tied = Vec::from_iter(self.tied.iter().filter(|names| names.len() > 1));
        if !tied.is_empty() {
            foreign.notes.push(format!("these are tied, and stored once: {}", some_of(tied)));
        }
        foreign.add_component(MODEL, None, None, None);
        for names in self.tied {
            let view = self.by_name[&names[0]].clone();
            let role = match trained {
                _ if is_buffer(&names[0], &view) => Role::Buffer,
                Some(trained) if !names.iter().any(|name| trained.contains(name)) => Role::Frozen,
                _ => Role::Trainable,
            };
            let names = names.into_iter().map(|name| (MODEL.into(), name));
            foreign.add_tensor(names, (view.dtype, view.shape.clone()), role, move || view.load());
        }
    }
}

/// A state dict does not tell buffers from parameters; these are known to be.
fn is_buffer(name: &str, view: &View) -> bool {
    !view.dtype.is_float()
        || matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"))
}
