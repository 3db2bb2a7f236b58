//! Checks that pretrained weights have reached the model. A weight whose name differs from the
//! model's is simply not asked for, and its layer would start from random values.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_nn::Lora;
use rekindle_runtime::warn;
use rekindle_state::Role;
use rekindle_weights::Base;

use super::Registry;
use crate::{
    Result,
    error::{invalid, list_names},
};

const REMEDY: &str = "map the names with `Params::with_pretrained_names`, or name the layers that \
                      are meant to start afresh with `Params::declare_new`";

/// Tensors by name, with their shapes.
type Shapes<'a> = BTreeMap<&'a str, &'a [usize]>;

/// A change of prefix that turns names of the model into names of pretrained weights.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PrefixChange<'a> {
    in_model: &'a str,
    in_weights: &'a str,
}

impl Registry {
    /// Fails if parameters were drawn from the seed although pretrained weights were meant for them.
    pub fn check_pretrained(&mut self) -> Result<()> {
        let has_pretrained = self.base.is_some() || self.starting.len() + self.taken.len() > 0;
        if !has_pretrained || self.checked_count == self.vars.len() {
            return Ok(());
        }
        let seeded = self.undeclared_seeded();
        if !seeded.is_empty() {
            let names = list_names(&Vec::from_iter(seeded.keys().map(ToString::to_string)));
            if let Some(problem) = self.find_mistake(&seeded) {
                return Err(invalid(format_args!(
                    "{names} would start from random values: {problem}; {REMEDY}"
                )));
            }
            warn(format_args!(
                "the pretrained weights lack {names}, so those are new and start from random \
                 values; if that is meant, say so with `Params::declare_new`"
            ));
        }
        self.checked_count = self.vars.len();
        Ok(())
    }

    /// The error for a frozen parameter that the base lacks.
    pub fn missing_from_base(&self, source: &str, name: &str, shape: &[usize]) -> crate::Error {
        let wanted = Shapes::from([(name, shape)]);
        let hint = match best_prefix_change(&wanted, &self.unused_shapes()) {
            Some((change, _)) => change.advice(),
            None => "check the model's names and its configuration".to_owned(),
        };
        invalid(format_args!(
            "{source} has no `{}`, which would stay frozen at random values; {hint}; or let it train, \
             {REMEDY}",
            self.pretrained_name(name)
        ))
    }

    /// Says why `seeded` were probably meant to be pretrained, if anything points to that.
    fn find_mistake(&self, seeded: &Shapes) -> Option<String> {
        let unused = self.unused_shapes();
        let used_count = self.taken.len() + self.from_base.len();
        let total = used_count + unused.len();
        let usage = format!("the model uses {used_count} of the {total} pretrained weights");

        if let Some((change, count)) = best_prefix_change(seeded, &unused) {
            // A new head may happen to look like an old one, as `head.dense` does `pooler.dense`.
            let is_sure = count > used_count || change.only_adds_or_removes();
            if is_sure {
                return Some(format!("{usage}, and {count} more fit if you {}", change.advice()));
            }
        }
        if used_count == 0 {
            let example = unused.keys().next().copied().unwrap_or_default();
            return Some(format!("{usage}, which have names such as `{example}`"));
        }
        if let Some((name, other)) = find_other_spelling(seeded, &unused) {
            return Some(format!("`{other}` is not used, and has the layer and shape of `{name}`"));
        }
        if let Some(name) = seeded.keys().find(|name| self.role(name) == Role::Frozen) {
            return Some(format!("`{name}` is frozen, and the pretrained weights lack it"));
        }
        if !self.declared_new.is_empty() {
            return Some("the pretrained weights lack them, and they are not declared new".into());
        }
        None
    }

    /// The seeded parameters, less those that nobody expects among pretrained weights.
    fn undeclared_seeded(&self) -> Shapes<'_> {
        let mut seeded = Shapes::new();
        for name in &self.seeded {
            let is_expected = self.is_declared_new(name)
                || Lora::is_adapter(name)
                || self.role(name) == Role::Buffer;
            if !is_expected && let Some(var) = self.vars.get(name) {
                seeded.insert(name, var.dims());
            }
        }
        seeded
    }

    fn unused_shapes(&self) -> Shapes<'_> {
        let mut unused = Shapes::new();
        for (name, tensor) in &self.starting {
            unused.insert(name, tensor.dims());
        }
        let unused_of_base = BTreeSet::from_iter(self.unused_of_base());
        for (name, tensor) in self.base.iter().flat_map(Base::tensors) {
            if unused_of_base.contains(name) {
                unused.insert(name, tensor.shape());
            }
        }
        unused
    }
}

impl PrefixChange<'_> {
    fn only_adds_or_removes(&self) -> bool {
        self.in_model.is_empty() || self.in_weights.is_empty()
    }

    fn advice(&self) -> String {
        let Self { in_model, in_weights } = self;
        let without_dot = |prefix: &str| prefix.trim_end_matches('.').to_owned();
        if in_model.is_empty() {
            let prefix = without_dot(in_weights);
            format!("add the prefix `{in_weights}`, as `builder.pp({prefix:?})` does")
        } else if in_weights.is_empty() {
            format!("leave out the prefix `{in_model}`")
        } else {
            format!("use the prefix `{in_weights}` in place of `{in_model}`")
        }
    }
}

/// The change of prefix that pairs the most of `wanted` with an unused weight of the same shape, and
/// how many it pairs.
fn best_prefix_change<'a>(
    wanted: &Shapes<'a>,
    unused: &Shapes<'a>,
) -> Option<(PrefixChange<'a>, usize)> {
    // Every layer has a `weight`, so a few candidates for each ending have to do.
    const CANDIDATES: usize = 16;
    let mut prefixes_by_ending: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for (name, shape) in unused {
        for (prefix, ending) in splits(name) {
            prefixes_by_ending.entry((ending, *shape)).or_default().push(prefix);
        }
    }

    let mut counts: BTreeMap<PrefixChange, usize> = BTreeMap::new();
    for (name, shape) in wanted {
        for (in_model, ending) in splits(name) {
            let Some(prefixes) = prefixes_by_ending.get(&(ending, *shape)) else { continue };
            for in_weights in prefixes.iter().take(CANDIDATES) {
                *counts.entry(PrefixChange { in_model, in_weights }).or_default() += 1;
            }
        }
    }
    // Of changes that pair as many, the shortest is the one to name.
    counts.into_iter().max_by_key(|(change, count)| {
        (*count, std::cmp::Reverse(change.in_model.len() + change.in_weights.len()))
    })
}

/// For `a.b`, the prefixes and endings `("", "a.b")` and `("a.", "b")`.
fn splits(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let after_dots = name.match_indices('.').map(|(index, _)| index + 1);
    std::iter::once(0).chain(after_dots).map(|index| name.split_at(index))
}

/// Finds a pair such as `norm.weight` and `norm.gamma`.
fn find_other_spelling<'a>(wanted: &Shapes<'a>, unused: &Shapes<'a>) -> Option<(&'a str, &'a str)> {
    let layer_of = |name: &'a str| name.rsplit_once('.').map(|(layer, _)| layer);
    let mut unused_by_layer = BTreeMap::new();
    for (name, shape) in unused {
        unused_by_layer.insert((layer_of(name), *shape), *name);
    }
    wanted.iter().find_map(|(name, shape)| {
        let layer = layer_of(name)?;
        let other = unused_by_layer.get(&(Some(layer), *shape))?;
        Some((*name, *other))
    })
}
