use std::{collections::BTreeMap, sync::Arc};

use candle_core::{Device, Tensor};

use super::{child_path, component_name};
use crate::{
    Error, Inputs, Integrity, Metrics, Placement, Result, Role, State, Stateful,
    json::{self, Json, JsonText},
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
    /// Likewise, each under the outermost path that declared it.
    pub metrics: Vec<(String, Metrics)>,
}

/// What one component holds itself, without the components within it.
#[derive(Clone, Debug, Default)]
pub struct LiveComponent {
    pub kind: Option<String>,
    pub settings: Option<Json>,
    /// The fields of the settings that may differ at a resume.
    pub informative: Vec<String>,
    pub value: Option<LiveValue>,
    pub tensors: BTreeMap<String, LiveTensor>,
    /// Where to make variable tensors that only the checkpoint has, if they may come and go.
    pub variable_names: Option<Device>,
    pub is_private: bool,
    pub inputs: Option<Arc<dyn Inputs>>,
}

#[derive(Clone, Debug)]
pub struct LiveValue {
    pub json: JsonText,
    /// What stands for it in a fingerprint, if not all of it does.
    pub(crate) fingerprinted: Option<JsonText>,
    /// Whether a stored value reads as this one's type.
    pub check: fn(&JsonText) -> json::Result<()>,
}

#[derive(Clone, Debug)]
pub struct LiveTensor {
    pub tensor: Tensor,
    pub role: Role,
    /// Whether a restore replaces the tensor, and does not fill it in place.
    pub variable: bool,
    /// `None` leaves the placement to the role.
    pub(crate) declared: Option<Placement>,
}

impl LiveTensor {
    pub(crate) fn new(tensor: &Tensor, role: Role, variable: bool) -> Self {
        Self { tensor: tensor.detach(), role, variable, declared: None }
    }

    pub fn placement(&self) -> Placement {
        match self.declared {
            Some(placement) => placement,
            None if self.role == Role::Buffer => Placement::Private,
            None => Placement::Replicated,
        }
    }

    /// Checks that the tensor can be saved and restored. The error follows the tensor's name.
    fn validate(&self) -> Result<(), String> {
        rekindle_device::check_restorable(&self.tensor, self.variable)?;

        let Placement::Sliced { dim, start, total } = self.placement() else { return Ok(()) };
        let dtype = self.tensor.dtype();
        let dims = self.tensor.dims();
        if self.variable || rekindle_device::is_opaque(dtype) {
            let problem = "is variable or of a packed dtype, and cannot be sliced; make it private";
            return Err(problem.into());
        }
        let end = dims.get(dim).and_then(|len| len.checked_add(start));
        let is_in_range = end.is_some_and(|end| end <= total);
        let whole_size = rekindle_device::checked_size(dtype, &self.placement().whole_dims(dims));
        if !is_in_range || whole_size.is_none() {
            return Err(format!(
                "has shape {dims:?}, which from {start} on along dimension {dim} does not fit a \
                 whole of {total}; correct its placement"
            ));
        }
        Ok(())
    }
}

impl Live {
    /// Describes `stateful`, and checks the description.
    ///
    /// # Errors
    ///
    /// If describing it fails, a name is invalid or used twice, or a tensor could not be restored.
    pub fn of(stateful: &(impl Stateful + ?Sized)) -> Result<Self> {
        let state = describe(stateful)?;
        let mut live = Self { step: state.effective_step(), ..Self::default() };
        live.add(String::new(), state)?;
        Ok(live)
    }

    /// Checks that no restore or update was left unfinished.
    ///
    /// # Errors
    ///
    /// [`Error::Unusable`] if one was.
    pub fn check_usable(&self) -> Result<()> {
        for (_, guard) in &self.guards {
            guard.check()?;
        }
        Ok(())
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let entries = self.components.values().flat_map(|component| component.tensors.values());
        entries.map(|entry| &entry.tensor)
    }

    /// The values and tensors that each rank has its own of, as a restore's report names them.
    pub fn private_names(&self) -> impl Iterator<Item = String> {
        let mut names = Vec::new();
        for (name, component) in &self.components {
            if component.is_private && component.value.is_some() {
                names.push(name.clone());
            }
            for (tensor_name, entry) in &component.tensors {
                if entry.placement() == Placement::Private {
                    names.push(format!("{name}:{tensor_name}"));
                }
            }
        }
        names.into_iter()
    }

    /// Adds `state` and its components.
    fn add(&mut self, path: String, mut state: State) -> Result<()> {
        for metrics in state.metrics {
            if !self.metrics.iter().any(|(_, known)| known.is_same(&metrics)) {
                self.metrics.push((path.clone(), metrics));
            }
        }
        for (name, mut component) in state.components {
            check_component_name(&name)?;
            if state.own.is_private {
                component.own.is_private = true;
            }
            self.add(child_path(&path, &name), component)?;
        }

        let name = component_name(&path);
        for (tensor_name, entry) in &mut state.own.tensors {
            if state.own.is_private && entry.declared.is_none() {
                entry.declared = Some(Placement::Private);
            }
            if let Err(problem) = entry.validate() {
                return Err(Error::invalid(format_args!("tensor `{name}:{tensor_name}`"), problem));
            }
        }

        // A state that only holds other components is not stored itself.
        if !state.own.is_empty() {
            let previous = self.components.insert(name.to_owned(), state.own);
            if previous.is_some() {
                let problem = "is given twice; each component needs a name of its own";
                return Err(Error::invalid(format_args!("component `{name}`"), problem));
            }
        }

        for guard in state.guards {
            self.guards.push((path.clone(), guard));
        }
        Ok(())
    }
}

fn check_component_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.is_empty() || !name.chars().all(is_allowed) {
        let problem = "needs a name made of ASCII letters, digits, `_` and `-`";
        return Err(Error::invalid(format_args!("component {name:?}"), problem));
    }
    Ok(())
}

impl LiveComponent {
    fn is_empty(&self) -> bool {
        // Every field is named, so that a new one cannot be forgotten here.
        let Self {
            kind,
            settings,
            informative: _,
            value,
            tensors,
            variable_names,
            is_private: _,
            inputs,
        } = self;
        kind.is_none()
            && settings.is_none()
            && value.is_none()
            && tensors.is_empty()
            && variable_names.is_none()
            && inputs.is_none()
    }
}
