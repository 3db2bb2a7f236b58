//! What the built-in optimizers share: groups, state tensors, step counts and master weights.

use std::collections::BTreeMap;

use candle_core::{Tensor, Var};
use rekindle_state::{Integrity, Placement, Restored, Role, State};
use serde::Serialize;

use super::Group;
use crate::{
    Gradients, Params, Rates, Result,
    error::{invalid, require},
    gradients::working_dtype,
};

/// One group's way of updating a parameter. It serialises as that group's settings.
pub trait Method: Serialize + Copy {
    fn validate(&self) -> Result<()>;

    /// The names of the tensors that it keeps for each parameter, as PyTorch has them.
    fn state_names(&self) -> &'static [&'static str];

    /// This method with the rates of one step.
    fn scheduled(self, rates: Rates<'_>) -> Result<Self>;

    /// `step` counts from 1.
    fn update(&self, step: u64, weight: &Var, gradient: &Tensor, state: &[Var]) -> Result<()>;
}

#[derive(Debug)]
pub struct Engine<M> {
    /// The named groups, and last the unnamed one.
    groups: Vec<(Option<String>, M)>,
    slots: BTreeMap<String, Slot>,
    params: Params,
    integrity: Integrity,
}

#[derive(Debug)]
struct Slot {
    parameter: Var,
    group: usize,
    steps: u64,
    state: Vec<Var>,
    master: Option<Var>,
}

impl<M: Method> Engine<M> {
    pub fn new<C>(
        params: &Params,
        config: C,
        groups: impl IntoIterator<Item = Group<C>>,
        method: fn(C) -> M,
    ) -> Result<Self> {
        let named = groups
            .into_iter()
            .map(|group| (group.select, (Some(group.name), method(group.config))));
        let (selectors, mut groups): (Vec<_>, Vec<_>) = named.unzip();
        groups.push((None, method(config)));
        groups.iter().try_for_each(|(_, method)| method.validate())?;

        let mut slots = BTreeMap::new();
        for (name, parameter) in params.trainable() {
            let group =
                selectors.iter().position(|select| select(&name)).unwrap_or(selectors.len());
            let slot = Slot::new(&name, parameter, group, groups[group].1.state_names().len())?;
            slots.insert(name, slot);
        }
        if slots.is_empty() {
            return Err(invalid(
                "there is no trainable parameter; build the model before its optimizer",
            ));
        }
        for (index, (name, _)) in groups.iter().enumerate() {
            let Some(shown) = name else { continue };
            if groups[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(invalid(format_args!("two groups are named `{shown}`; rename one")));
            }
            if slots.values().all(|slot| slot.group != index) {
                return Err(invalid(format_args!(
                    "group `{shown}` selects no trainable parameter; check its test against their names"
                )));
            }
        }
        Ok(Self { groups, slots, params: params.clone(), integrity: Integrity::new() })
    }

    /// Refuses whatever can be refused, and returns each group's method for this step.
    pub fn prepare(&self, gradients: &Gradients, rates: Rates<'_>) -> Result<Vec<M>> {
        let methods = self.groups.iter().map(|(_, method)| method.scheduled(rates));
        let methods = methods.collect::<Result<Vec<_>>>()?;
        methods.iter().try_for_each(M::validate)?;
        for (name, parameter, _) in gradients.iter() {
            if self.slots.get(name).is_none_or(|slot| slot.parameter.id() != parameter.id()) {
                return Err(invalid(format_args!(
                    "`{name}` is not among this optimizer's parameters; build the whole model before \
                     its optimizer, from the same `Params`"
                )));
            }
        }
        Ok(methods)
    }

    pub fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
        let methods = self.prepare(gradients, rates)?;
        self.integrity.update(|| {
            for (name, _, gradient) in gradients.iter() {
                if let Some(slot) = self.slots.get_mut(name) {
                    slot.update(&methods[slot.group], gradient)?;
                }
            }
            Ok(())
        })
    }

    pub fn state(&self) -> State {
        #[derive(Serialize)]
        struct Settings<'a, M> {
            #[serde(flatten)]
            method: &'a M,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            parameters: Vec<&'a str>,
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            groups: BTreeMap<&'a str, Settings<'a, M>>,
        }

        let mut state = State::new().guarded_by(&self.integrity);
        let mut groups = BTreeMap::new();
        for (index, (name, method)) in self.groups.iter().enumerate() {
            let members = self.slots.iter().filter(|(_, slot)| slot.group == index);
            let parameters = members.map(|(name, _)| name.as_str()).collect();
            match name {
                Some(name) => drop(groups.insert(
                    name.as_str(),
                    Settings { method, parameters, groups: BTreeMap::new() },
                )),
                None => {
                    state = state.settings(&Settings {
                        method,
                        parameters: Vec::new(),
                        groups: std::mem::take(&mut groups),
                    })
                }
            }
        }
        for (name, slot) in &self.slots {
            let placement = self.params.placement(name);
            if placement == Placement::Private {
                // Each rank's own parameter may sit out other steps, so the counts differ.
                state = state.private();
            }
            let tensors = self.groups[slot.group].1.state_names().iter().zip(&slot.state);
            for (suffix, tensor) in
                tensors.chain(slot.master.iter().map(|master| (&"master", master)))
            {
                let name = format!("{name}.{suffix}");
                state = state.tensor(&name, tensor, Role::Trainable).place(&name, placement);
            }
        }
        let steps = self.slots.iter().map(|(name, slot)| (name.clone(), slot.steps));
        state.value(&steps.collect::<BTreeMap<_, _>>())
    }

    pub fn restore(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        let steps: BTreeMap<String, u64> = restored.value()?;
        for (name, slot) in &mut self.slots {
            slot.steps = steps.get(name).copied().unwrap_or(slot.steps);
        }
        Ok(())
    }
}

impl Slot {
    fn new(name: &str, parameter: Var, group: usize, state_count: usize) -> Result<Self> {
        let (dtype, working) = (parameter.dtype(), working_dtype(&parameter));
        require(dtype.is_float(), name, dtype.as_str(), "a float to be trained; freeze it")?;
        let zeros = |_| Var::zeros(parameter.shape(), working, parameter.device());
        let state = (0..state_count).map(zeros).collect::<Result<_, _>>()?;
        let widened = || Var::from_tensor(&parameter.as_detached_tensor().to_dtype(working)?);
        let master = (dtype != working).then(widened).transpose()?;
        Ok(Self { parameter, group, steps: 0, state, master })
    }

    fn update(&mut self, method: &impl Method, gradient: &Tensor) -> Result<()> {
        self.steps = self.steps.saturating_add(1);
        let Some(master) = &self.master else {
            return method.update(self.steps, &self.parameter, gradient, &self.state);
        };
        // Weights that were loaded or set since the last step win over their master copy.
        let (narrow, wide) = (self.parameter.as_detached_tensor(), master.as_detached_tensor());
        let agrees = wide.to_dtype(narrow.dtype())?.eq(&narrow)?;
        master.set(&agrees.where_cond(&wide, &narrow.to_dtype(wide.dtype())?)?)?;
        method.update(self.steps, master, gradient, &self.state)?;
        Ok(self.parameter.set(&wide.to_dtype(narrow.dtype())?)?)
    }
}
