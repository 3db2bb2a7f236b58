use std::collections::BTreeMap;

use candle_core::{Device, Tensor};

use super::{child_path, component_name, memory, whole_dims};
use crate::{
    Error, Integrity, Placement, Result, Role, State, Stateful,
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
    pub is_private: bool,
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
    pub(crate) declared: Option<Placement>,
}

impl LiveTensor {
    pub(crate) fn new(tensor: &Tensor, role: Role, variable: bool) -> Self {
        Self { tensor: tensor.detach(), role, variable, declared: None }
    }

    pub fn placement(&self) -> Placement {
        let usual =
            if self.role == Role::Buffer { Placement::Private } else { Placement::Replicated };
        self.declared.unwrap_or(usual)
    }

    fn check_slice(&self) -> Result<(), String> {
        let Placement::Sliced { dim, start, total } = self.placement() else { return Ok(()) };
        let (dtype, dims) = (self.tensor.dtype(), self.tensor.dims());
        let end = dims.get(dim).and_then(|len| len.checked_add(start));
        let whole = memory::checked_size(dtype, &whole_dims(self.placement(), dims));
        if self.variable || memory::is_opaque(dtype) {
            Err("is variable or of a packed dtype, and cannot be sliced; make it private".into())
        } else if end.is_none_or(|end| end > total) || whole.is_none() {
            Err(format!(
                "has shape {dims:?}, which from {start} on along dimension {dim} does not fit a \
                 whole of {total}; correct its placement"
            ))
        } else {
            Ok(())
        }
    }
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

    /// The values and tensors that each rank has its own of, as a restore's report names them.
    pub fn private_names(&self) -> impl Iterator<Item = String> {
        self.components.iter().flat_map(|(name, component)| {
            let value = (component.is_private && component.value.is_some()).then(|| name.clone());
            let tensors =
                component.tensors.iter().filter(|(_, t)| t.placement() == Placement::Private);
            value.into_iter().chain(tensors.map(move |(tensor, _)| format!("{name}:{tensor}")))
        })
    }

    /// Adds `state` and its components, and returns its step.
    fn add(&mut self, path: String, mut state: State) -> Result<Option<u64>> {
        let mut highest_step = None;
        for (name, mut component) in state.components {
            component.own.is_private |= state.own.is_private;
            let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
            if name.is_empty() || !name.chars().all(allowed) {
                let problem = "needs a name made of ASCII letters, digits, `_` and `-`";
                return Err(Error::invalid(format_args!("component {name:?}"), problem));
            }
            highest_step = highest_step.max(self.add(child_path(&path, &name), component)?);
        }
        let name = component_name(&path);
        for (tensor_name, live) in &mut state.own.tensors {
            live.declared = live.declared.or(state.own.is_private.then_some(Placement::Private));
            let restorable = memory::check_restorable(live).map_err(String::from);
            restorable.and(live.check_slice()).map_err(|why| {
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
        let Self { kind, settings, value, tensors, variable_names, is_private: _ } = self;
        let described = kind.is_some() || settings.is_some() || variable_names.is_some();
        !described && value.is_none() && tensors.is_empty()
    }
}
