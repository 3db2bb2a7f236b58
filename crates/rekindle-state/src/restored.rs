use std::{any::type_name, collections::BTreeMap};

use candle_core::Tensor;
use serde::de::DeserializeOwned;

use crate::{
    Error, Result, Stateful,
    json::{self, Json},
    raw::{child_path, component_name},
};

/// What one component is handed once its tensors have been filled.
#[derive(Debug, Default)]
pub(crate) struct Handback {
    pub value: Option<Json>,
    pub tensors: BTreeMap<String, Tensor>,
}

/// What [`Stateful::restore`] takes its value and variable tensors from.
///
/// Whatever a partial or weights-only restore leaves alone is handed back as it was.
#[derive(Debug)]
pub struct Restored<'a> {
    pub(crate) components: &'a BTreeMap<String, Handback>,
    pub(crate) path: String,
}

impl Restored<'_> {
    /// The value, of the type that [`State::value`](crate::State::value) was given.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T> {
        let stored = self.own().and_then(|own| own.value.as_ref());
        let stored = stored.ok_or_else(|| self.undeclared("a value"))?;
        json::decode(stored).map_err(|error| {
            self.undeclared(&format!("a value of type `{}` ({error})", type_name::<T>()))
        })
    }

    /// A tensor that was declared by [`State::variable_tensor`](crate::State::variable_tensor).
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let tensor = self.own().and_then(|own| own.tensors.get(name));
        tensor.cloned().ok_or_else(|| self.undeclared(&format!("a variable tensor `{name}`")))
    }

    /// All the variable tensors, in name order.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.own().into_iter().flat_map(|own| &own.tensors).map(|(name, t)| (name.as_str(), t))
    }

    /// Restores a component that was declared by [`State::component`](crate::State::component).
    pub fn component(&self, name: &str, component: &mut (impl Stateful + ?Sized)) -> Result<()> {
        let path = child_path(&self.path, name);
        component.restore(&Restored { components: self.components, path })
    }

    fn own(&self) -> Option<&Handback> {
        self.components.get(component_name(&self.path))
    }

    fn undeclared(&self, what: &str) -> Error {
        Error::invalid(
            format_args!("component `{}`", component_name(&self.path)),
            format_args!("asks in `restore` for {what} that its `state` does not declare"),
        )
    }
}
