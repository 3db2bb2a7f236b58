use std::any::type_name;

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Error, Integrity, Placement, Result, Stateful, json,
    raw::{LiveComponent, LiveTensor, LiveValue},
};

/// What a tensor is to the run. It decides how the tensor is checked and where it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Weights or optimizer state. A NaN or an infinity in it refuses the save.
    Trainable,
    /// Weights that do not change. They are stored apart from those that do.
    Frozen,
    /// Anything else, such as masks and running statistics, which may hold infinities. By default it
    /// is [private](Placement::Private) to its rank.
    Buffer,
}

/// A description of what a [`Stateful`] holds: tensors, a value, settings and components.
///
/// The methods do not fail. The first problem, such as a name used twice, is reported by the save
/// or restore that uses the description.
///
/// A checkpoint is a set of named components. Whatever the outermost state holds directly goes
/// under the name [`MODEL`](crate::MODEL), and components within components are named `outer/inner`.
#[derive(Debug, Default)]
#[must_use]
pub struct State {
    pub(crate) own: LiveComponent,
    pub(crate) components: Vec<(String, State)>,
    pub(crate) guards: Vec<Integrity>,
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
        self.insert(name.into(), LiveTensor::new(tensor, role, false))
    }

    /// Adds a tensor whose shape changes during the run. A restore makes a new one, of the same
    /// dtype and on the same device, for [`Restored::tensor`](crate::Restored::tensor).
    pub fn variable_tensor(self, name: impl Into<String>, tensor: &Tensor, role: Role) -> Self {
        self.insert(name.into(), LiveTensor::new(tensor, role, true))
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
    /// It comes back bit for bit, infinities and NaNs included. One that would not is refused.
    pub fn value<T: Serialize + DeserializeOwned>(mut self, value: &T) -> Self {
        let check = |stored: &_| json::decode::<T>(stored).map(drop);
        let encoded = json::encode_restorable(value);
        self.own.value = self.accept::<T>(encoded).map(|json| LiveValue { json, check });
        self
    }

    /// Sets the settings: what the program chose, which a restore compares and never replaces.
    ///
    /// Sequences are compared in order, so use a `BTreeSet` in place of a `HashSet`.
    pub fn settings<T: Serialize + ?Sized>(mut self, settings: &T) -> Self {
        self.own.settings = self.accept::<T>(json::encode(settings)).map(json::canonical);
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

    fn insert(mut self, name: String, tensor: LiveTensor) -> Self {
        let problem = if name == "__metadata__" {
            "has a name that safetensors reserves; rename it"
        } else if self.own.tensors.insert(name.clone(), tensor).is_some() {
            "is given twice; each tensor needs a name of its own"
        } else {
            return self;
        };
        self.fail(Error::invalid(format_args!("tensor `{name}`"), problem));
        self
    }

    fn accept<T: ?Sized>(&mut self, encoded: json::Result<json::Json>) -> Option<json::Json> {
        let subject = format_args!("a value of type `{}`", type_name::<T>());
        let invalid = |error| Error::invalid(subject, format_args!("cannot be saved: {error}"));
        encoded.map_err(|error| self.fail(invalid(error))).ok()
    }

    fn fail(&mut self, error: Error) {
        self.problem.get_or_insert(error);
    }
}

/// Describes `stateful`, with its problem, if it has one, as the error.
pub(crate) fn describe(stateful: &(impl Stateful + ?Sized)) -> Result<State> {
    let mut state = stateful.state()?;
    state.problem.take().map_or(Ok(state), Err)
}
