//! An optimizer's state dict, in the form that `rekindle-train` saves.

mod names;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use candle_core::DType;
use rekindle_checkpoint::{Result, raw::Foreign};
use rekindle_state::{Role, raw::memory};
use serde_json::json;
use settings::Method;

use crate::{
    item::{Item, Text},
    undecided,
    weights::Weights,
};

const COMPONENT: &str = "optimizer";
const WAY_OUT: &str = "leave the optimizer out with `--weights-only`";

pub struct Optimizer<'a> {
    method: Method,
    groups: &'a [Item],
    slots: Vec<Slot<'a>>,
    names: Vec<String>,
}

/// One parameter, as the optimizer knows it.
struct Slot<'a> {
    group: usize,
    /// Its index, or in a state dict of `torch.distributed.checkpoint` its name.
    id: &'a Item,
    /// `None` if it has never had a gradient.
    state: Option<&'a Item>,
}

impl<'a> Optimizer<'a> {
    pub fn read(item: &'a Item, weights: &Weights, given: Option<&[String]>) -> Result<Self> {
        let groups = item.get("param_groups").map_or(&[][..], Item::items);
        let states = item.get("state").map_or(&[][..], Item::entries);
        let states: HashMap<&Text, &Item> =
            states.iter().map(|(key, state)| (key, state)).collect();
        let mut slots = Vec::new();
        for (group, content) in groups.iter().enumerate() {
            let ids = content.get("params").map_or(&[][..], Item::items);
            slots.extend(ids.iter().map(|id| Slot {
                group,
                id,
                state: states.get(&id.key()).copied(),
            }));
        }
        let method = Method::of(groups)?;
        let names = names::resolve(groups, &slots, weights, given)?;
        Ok(Self { method, groups, slots, names })
    }

    pub fn parameters(&self) -> BTreeSet<String> {
        self.names.iter().cloned().collect()
    }

    /// The most updates that any parameter has had, if the optimizer counts them.
    pub fn steps(&self) -> Result<Option<u64>> {
        let counts =
            self.slots.iter().filter_map(|slot| slot.state).map(|state| state.count_at("step"));
        Ok(counts.collect::<Result<Vec<_>>>()?.into_iter().flatten().max())
    }

    /// `step` is the loop's, for an optimizer that does not count.
    pub fn add_to(&self, foreign: &mut Foreign, step: u64) -> Result<()> {
        let (mut steps, mut is_widened) = (BTreeMap::new(), false);
        let mut members = vec![Vec::new(); self.groups.len()];
        for (slot, name) in self.slots.iter().zip(&self.names) {
            members[slot.group].push(name);
            let mut count = 0;
            for (key, item) in slot.state.map_or(&[][..], Item::entries) {
                let view = match item {
                    Item::None => continue,
                    _ if &**key == "step" => continue,
                    Item::Tensor(view)
                        if self.method.keeps(key) && !memory::is_opaque(view.dtype) =>
                    {
                        view.clone()
                    }
                    _ => {
                        return Err(undecided(format_args!(
                            "the optimizer keeps {key:?} for {name:?}, as no Adam, AdamW or SGD of PyTorch's does; {WAY_OUT}"
                        )));
                    }
                };
                let dtype = if view.dtype == DType::F64 { DType::F64 } else { DType::F32 };
                is_widened |= dtype != view.dtype;
                let names = [(COMPONENT.into(), format!("{name}.{key}"))];
                foreign.add_tensor(
                    names,
                    (dtype, view.shape.clone()),
                    Role::Trainable,
                    move || Ok(memory::cast(&view.load()?, dtype)?),
                );
                count = step.max(1);
            }
            let counted = slot.state.map_or(Ok(None), |state| state.count_at("step"))?;
            steps.insert(name, counted.unwrap_or(count));
        }
        let mut groups = BTreeMap::new();
        for (index, (group, members)) in self.groups.iter().zip(members).enumerate() {
            let mut settings = self.method.settings(group)?;
            settings["parameters"] = json!(members);
            groups.insert(index.to_string(), settings);
        }
        let (kind, count) = (self.method.kind(), self.names.len());
        foreign.carried.push(format!(
            "the optimizer ({}): state and step counts of {count} parameters, and the settings of {} group(s)",
            kind.unwrap_or("adam or adamw"),
            groups.len()
        ));
        if kind.is_none() {
            foreign.notes.push(
                "the source does not say whether it used Adam or AdamW; the program chooses".into(),
            );
        }
        if is_widened {
            foreign.notes.push("the optimizer's state was widened to f32".into());
        }
        foreign.add_component(
            COMPONENT,
            kind,
            Some(json!({ "groups": groups })),
            Some(json!(steps)),
        );
        Ok(())
    }
}
