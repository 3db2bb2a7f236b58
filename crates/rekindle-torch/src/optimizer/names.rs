//! PyTorch keys an optimizer's state by index, in an order that the file does not record. A wrong
//! guess would give one parameter another's moments, so there is none.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_checkpoint::Result;

use super::{Slot, WAY_OUT};
use crate::{item::Item, undecided, weights::Weights};

const LIST: &str = "[name for group in optimizer.param_groups for p in group[\"params\"] for name, q in \
                    model.named_parameters() if q is p]";

/// The name of each slot's parameter.
pub fn resolve(
    groups: &[Item],
    slots: &[Slot],
    weights: &Weights,
    given: Option<&[String]>,
) -> Result<Vec<String>> {
    let names = given.map(|names| Vec::from_iter(names.iter().map(String::as_str)));
    let names = names.or_else(|| recorded(groups, slots)).or_else(|| by_shape(slots, weights));
    let names = names.ok_or_else(|| {
        undecided(format_args!(
            "the optimizer knows its {} parameters only by index, and their shapes do not settle \
             which is which. Give `--parameter-names FILE` with the names that this prints in your \
             PyTorch program:\n  print(*{LIST}, sep=\"\\n\")\nOr {WAY_OUT}",
            slots.len()
        ))
    })?;
    let names = Vec::from_iter(names.into_iter().map(|name| weights.bare_name(name)));
    match check(&names, slots, weights) {
        Ok(()) => Ok(names),
        Err(problem) => Err(undecided(format_args!(
            "the parameters' names do not fit the optimizer: {problem}. They go in its order, as in\n  {LIST}\nOr {WAY_OUT}"
        ))),
    }
}

/// An optimizer that was given `named_parameters()` keeps the names.
fn recorded<'a>(groups: &'a [Item], slots: &[Slot<'a>]) -> Option<Vec<&'a str>> {
    let lists = groups.iter().map(|group| group.get("param_names")).collect::<Option<Vec<_>>>();
    match lists {
        Some(lists) => lists.into_iter().flat_map(Item::items).map(Item::text).collect(),
        None => slots.iter().map(|slot| slot.id.text()).collect(),
    }
}

/// Certain only if both sides have the same shapes, each once.
fn by_shape<'a>(slots: &[Slot], weights: &'a Weights) -> Option<Vec<&'a str>> {
    let mut by_shape = BTreeMap::new();
    for (name, view) in weights.candidates() {
        if by_shape.insert(&view.shape[..], name).is_some() {
            return None;
        }
    }
    let names =
        slots.iter().map(|slot| by_shape.remove(shapes(slot).next()?)).collect::<Option<_>>();
    names.filter(|_| by_shape.is_empty())
}

fn check(names: &[String], slots: &[Slot], weights: &Weights) -> Result<(), String> {
    if names.len() != slots.len() {
        return Err(format!("there are {}, and it has {}", names.len(), slots.len()));
    }
    let mut seen = BTreeSet::new();
    for (index, (name, slot)) in names.iter().zip(slots).enumerate() {
        let view = weights.get(name).ok_or_else(|| format!("the model has no {name:?}"))?;
        if !seen.insert(view.identity()) {
            return Err(format!("{name:?} is there twice, or is tied to an earlier one"));
        }
        if let Some(shape) = shapes(slot).find(|shape| *shape != view.shape) {
            return Err(format!(
                "{name:?} has shape {:?}, and parameter {index} has {shape:?}",
                view.shape
            ));
        }
    }
    Ok(())
}

fn shapes<'a>(slot: &Slot<'a>) -> impl Iterator<Item = &'a [usize]> {
    slot.state.into_iter().flat_map(Item::entries).filter_map(|(key, item)| match item {
        Item::Tensor(view) if &**key != "step" => Some(&view.shape[..]),
        _ => None,
    })
}
