use std::{any::type_name, sync::Arc};

use candle_core::{Device, Tensor};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error, Inputs, Integrity, Metrics, Placement, Result, Role, Stateful,
    json::{self, JsonText},
    raw::{LiveComponent, LiveTensor, LiveValue},
};

/// A description of what a [`Stateful`] holds: tensors, a value, settings and components.
///
/// The methods do not fail. The first problem, such as a name used twice, is reported by the save
/// or restore that uses the description.
///
/// A checkpoint is a set of named components. Whatever the outermost state holds directly goes
/// under the name [`MODEL`](crate::MODEL), and components within components are named `outer/inner`.
///
/// # Example
///
/// ```
/// use rekindle_state::candle_core::{DType, Device, Tensor};
/// use rekindle_state::{Restored, Result, Role, State, Stateful};
///
/// struct Ema { average: Tensor, decay: f64, updates: u64 }
///
/// impl Stateful for Ema {
///     fn state(&self) -> Result<State> {
///         Ok(State::new()
///             .kind("ema")
///             .settings(&self.decay)
///             .tensor("average", &self.average, Role::Trainable)
///             .value(&self.updates)
///             .step(self.updates))
///     }
///
///     fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
///         self.updates = restored.value()?;
///         Ok(())
///     }
/// }
///
/// let average = Tensor::zeros(4, DType::F32, &Device::Cpu)?;
/// let ema = Ema { average, decay: 0.999, updates: 12 };
/// assert_eq!(ema.current_step()?, 12);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct State {
    pub(crate) own: LiveComponent,
    pub(crate) components: Vec<(String, State)>,
    pub(crate) guards: Vec<Integrity>,
    pub(crate) metrics: Vec<Metrics>,
    pub(crate) step: Option<u64>,
    pub(crate) problem: Option<Error>,
}

impl State {
    /// An empty description.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the kind of thing that this is, such as `adamw`. Another kind refuses to restore it.
    pub fn kind(mut self, kind: impl Into<String>) -> Self {
        self.own.kind = Some(kind.into());
        self
    }

    /// Adds a tensor of fixed shape. A restore writes into it in place, so every tensor that
    /// shares its storage sees the restored values.
    pub fn tensor(self, name: impl Into<String>, tensor: &Tensor, role: Role) -> Self {
        self.add_tensor(name, tensor, role, false)
    }

    /// Adds a tensor whose shape changes during the run. A restore makes a new one, of the same
    /// dtype and on the same device, for [`Restored::tensor`](crate::Restored::tensor).
    pub fn variable_tensor(self, name: impl Into<String>, tensor: &Tensor, role: Role) -> Self {
        self.add_tensor(name, tensor, role, true)
    }

    /// Says how the ranks of a job share a tensor that has been added.
    pub fn place(mut self, name: &str, placement: Placement) -> Self {
        match self.own.tensors.get_mut(name) {
            Some(tensor) => tensor.declared = Some(placement),
            None => self.fail(Error::invalid(
                format_args!("tensor `{name}`"),
                "is placed, but there is none of that name; add it first",
            )),
        }
        self
    }

    /// Lets each rank of a job have its own value, and its own tensors where they are not
    /// [placed](Self::place). This covers components too. Settings still have to agree.
    pub fn private(mut self) -> Self {
        self.own.is_private = true;
        self
    }

    /// Declares that variable tensors come and go during the run. A restore makes those that the
    /// checkpoint has, on `device`, for [`Restored::tensors`](crate::Restored::tensors).
    pub fn variable_names(mut self, device: &Device) -> Self {
        self.own.variable_names = Some(device.clone());
        self
    }

    /// Sets the value, which a restore hands back through
    /// [`Restored::value`](crate::Restored::value).
    ///
    /// It comes back bit for bit, infinities and NaNs included. One that serde shows would not is
    /// refused; see [`Value`](crate::Value) for what serde does not show, and for the limits.
    pub fn value<T: Serialize + DeserializeOwned>(mut self, value: &T) -> Self {
        self.own.value = match json::encode_restorable(value) {
            Ok(json) => Some(LiveValue { json, fingerprinted: None, check: check_decodes_as::<T> }),
            Err(error) => {
                self.fail(cannot_save::<T>(&error));
                None
            }
        };
        self
    }

    /// Has `part` stand for the [value](Self::value) in a [fingerprint](crate::fingerprint). Use it
    /// if the rest of the value only reports on the run, and no later step depends on it.
    pub fn fingerprint_as<T: Serialize + DeserializeOwned>(mut self, part: &T) -> Self {
        if let Some(value) = &mut self.own.value {
            value.fingerprinted = json::encode_restorable(part).ok();
        }
        self
    }

    /// Sets the settings: what the program chose, which a restore compares and never replaces.
    ///
    /// Sequences are compared in order, so use a `BTreeSet` in place of a `HashSet`.
    pub fn settings<T: Serialize + ?Sized>(mut self, settings: &T) -> Self {
        self.own.settings = match json::encode(settings) {
            Ok(encoded) => Some(json::canonical(encoded)),
            Err(error) => {
                self.fail(cannot_save::<T>(&error));
                None
            }
        };
        self
    }

    /// Marks a field of the settings, such as `base.source`, as being there only for people. It may
    /// differ at a resume, and is named only beside other differences of this component.
    pub fn informative(mut self, setting: impl Into<String>) -> Self {
        self.own.informative.push(setting.into());
        self
    }

    /// Declares the files that it reads, which have to be the same at a resume.
    pub fn inputs(mut self, inputs: Arc<dyn Inputs>) -> Self {
        self.own.inputs = Some(inputs);
        self
    }

    /// Adds a component. Its name is made of ASCII letters, digits, `_` and `-`.
    pub fn component(mut self, name: &str, component: &(impl Stateful + ?Sized)) -> Self {
        match describe(component) {
            Ok(state) => self.components.push((name.to_owned(), state)),
            Err(error) => self.fail(error),
        }
        self
    }

    /// Sets the step that labels a checkpoint and decides when a save is due. Without one, it is
    /// the highest step among the components, or 0. To have it restored, put it in the value too.
    pub fn step(mut self, step: u64) -> Self {
        self.step = Some(step);
        self
    }

    /// Has a restore mark `integrity` while it writes to this state or its components.
    pub fn guarded_by(mut self, integrity: &Integrity) -> Self {
        self.guards.push(integrity.clone());
        self
    }

    /// Has each save commit what `metrics` have recorded. Within a component, their names get its
    /// name in front, as in `critic/loss`.
    pub fn metrics(mut self, metrics: &Metrics) -> Self {
        self.metrics.push(metrics.clone());
        self
    }

    /// Its own step, or else the highest among its components.
    pub(crate) fn effective_step(&self) -> Option<u64> {
        if self.step.is_some() {
            return self.step;
        }
        self.components.iter().filter_map(|(_, component)| component.effective_step()).max()
    }

    fn add_tensor(
        mut self,
        name: impl Into<String>,
        tensor: &Tensor,
        role: Role,
        variable: bool,
    ) -> Self {
        let name = name.into();
        let tensor = LiveTensor::new(tensor, role, variable);
        if name == "__metadata__" {
            let problem = "has a name that safetensors reserves; rename it";
            self.fail(Error::invalid(format_args!("tensor `{name}`"), problem));
            return self;
        }
        let previous = self.own.tensors.insert(name.clone(), tensor);
        if previous.is_some() {
            let problem = "is given twice; each tensor needs a name of its own";
            self.fail(Error::invalid(format_args!("tensor `{name}`"), problem));
        }
        self
    }

    /// Keeps the first problem only, since later ones often follow from it.
    fn fail(&mut self, error: Error) {
        if self.problem.is_none() {
            self.problem = Some(error);
        }
    }
}

fn check_decodes_as<T: DeserializeOwned>(stored: &JsonText) -> json::Result<()> {
    json::decode::<T>(stored)?;
    Ok(())
}

fn cannot_save<T: ?Sized>(error: &json::Error) -> Error {
    Error::invalid(
        format_args!("a value of type `{}`", type_name::<T>()),
        format_args!("cannot be saved: {error}"),
    )
}

/// Describes `stateful`, with its problem, if it has one, as the error.
pub(crate) fn describe(stateful: &(impl Stateful + ?Sized)) -> Result<State> {
    let state = stateful.state()?;
    if let Some(problem) = state.problem {
        return Err(problem);
    }
    Ok(state)
}
