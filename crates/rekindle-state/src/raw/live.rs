use std::collections::BTreeMap;

use candle_core::{Device, Tensor};

use super::{child_path, component_name, memory};
use crate::{
    Error, Integrity, Result, Role, State, Stateful,
    json::{self, Json},
    state::describe,
};

/// A state's description, checked and flattened into named components.
#[derive(Clone, Debug, Default)]
pub struct Live {
    /// `None` if no part of the state declares one.
    pub step: Option<u64>,
    pub components: BTreeMap<String, LiveComponent>,
    /// Each guard, with the path of the state that declared it.
    pub(super) guards: Vec<(String, Integrity)>,
}

#[derive(Clone, Debug, Default)]
pub struct LiveComponent {
    pub kind: Option<String>,
    pub settings: Option<Json>,
    pub value: Option<LiveValue>,
    pub tensors: BTreeMap<String, LiveTensor>,
    pub variable_names: Option<Device>,
}

#[derive(Clone, Debug)]
pub struct LiveValue {
    pub json: Json,
    /// Whether a stored value reads as this one's type.
    pub check: fn(&Json) -> json::Result<()>,
}

#[derive(Clone, Debug)]
pub struct LiveTensor {
    pub tensor: Tensor,
    pub role: Role,
    pub variable: bool,
}

impl Live {
    pub fn of(stateful: &(impl Stateful + ?Sized)) -> Result<Self> {
        let mut live = Self::default();
        live.step = live.add(String::new(), describe(stateful)?)?;
        Ok(live)
    }

    /// Fails if a restore or an update was left unfinished.
    pub fn check_usable(&self) -> Result<()> {
        self.guards.iter().try_for_each(|(_, guard)| guard.check())
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.components.values().flat_map(|c| c.tensors.values()).map(|live| &live.tensor)
    }

    /// Adds `state` and its components, and returns its step.
    fn add(&mut self, path: String, state: State) -> Result<Option<u64>> {
        let mut highest_step = None;
        for (name, component) in state.components {
            let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
            if name.is_empty() || !name.chars().all(allowed) {
                let problem = "needs a name made of ASCII letters, digits, `_` and `-`";
                return Err(Error::invalid(format_args!("component {name:?}"), problem));
            }
            highest_step = highest_step.max(self.add(child_path(&path, &name), component)?);
        }
        let name = component_name(&path);
        for (tensor_name, live) in &state.own.tensors {
            memory::check_restorable(live).map_err(|why| {
                Error::invalid(format_args!("tensor `{name}:{tensor_name}`"), why)
            })?;
        }
        if !state.own.is_empty() && self.components.insert(name.to_owned(), state.own).is_some() {
            let problem = "is given twice; each component needs a name of its own";
            return Err(Error::invalid(format_args!("component `{name}`"), problem));
        }
        self.guards.extend(state.guards.into_iter().map(|guard| (path.clone(), guard)));
        Ok(state.step.or(highest_step))
    }
}

impl LiveComponent {
    fn is_empty(&self) -> bool {
        let Self { kind, settings, value, tensors, variable_names } = self;
        let described = kind.is_some() || settings.is_some() || variable_names.is_some();
        !described && value.is_none() && tensors.is_empty()
    }
}
