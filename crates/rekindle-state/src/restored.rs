use std::{any::type_name, collections::BTreeMap};

use candle_core::Tensor;
use serde::de::DeserializeOwned;

use crate::{
    Error, Result, Stateful,
    json::{self, JsonText},
    raw::{child_path, component_name},
};

/// What one component is handed once its tensors have been filled.
#[derive(Debug, Default)]
pub(crate) struct Handback {
    pub value: Option<JsonText>,
    /// False if the restore leaves the value alone, and so hands back the live one.
    pub is_value_stored: bool,
    pub tensors: BTreeMap<String, Tensor>,
}

/// What [`Stateful::restore`] takes its value and variable tensors from.
///
/// Whatever a partial or weights-only restore leaves alone is handed back as it was.
///
/// # Example
///
/// ```
/// use rekindle_state::{Components, RestoreOptions, Restored, Result, State, Stateful};
/// # // Stands in for `Checkpoint::restore_with` of `rekindle-checkpoint`.
/// # use rekindle_state::raw::{JsonText, Live, Outline, Plan, StoredComponent, encode};
/// # fn restore(
/// #     state: &mut impl rekindle_state::Stateful,
/// #     options: &rekindle_state::RestoreOptions,
/// # ) -> rekindle_state::Result<rekindle_state::RestoreReport> {
/// #     let value = Some(JsonText::from(&encode(&3).unwrap()));
/// #     let mut stored = Outline::default();
/// #     stored.components.insert("cursor".into(), StoredComponent { value, ..Default::default() });
/// #     Plan::new(&Live::of(state)?, &stored, options)?.finish(state)
/// # }
///
/// struct Cursor { line: u64 }
///
/// impl Stateful for Cursor {
///     fn state(&self) -> Result<State> {
///         Ok(State::new().value(&self.line))
///     }
///
///     fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
///         self.line = restored.value()?;
///         Ok(())
///     }
/// }
///
/// // `restore` reads a checkpoint that was saved at line 3.
/// let mut cursor = Cursor { line: 0 };
/// restore(&mut Components::new().with("cursor", &mut cursor), &RestoreOptions::new())?;
/// assert_eq!(cursor.line, 3);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
#[derive(Debug)]
pub struct Restored<'a> {
    pub(crate) components: &'a BTreeMap<String, Handback>,
    pub(crate) path: String,
}

impl Restored<'_> {
    /// The value, of the type that [`State::value`](crate::State::value) was given.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the component declares no value, or the value does not read as a `T`.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T> {
        let Some(stored) = self.own().and_then(|own| own.value.as_ref()) else {
            return Err(self.undeclared("a value"));
        };
        json::decode(stored).map_err(|error| {
            self.undeclared(&format!("a value of type `{}` ({error})", type_name::<T>()))
        })
    }

    /// A tensor that was declared by [`State::variable_tensor`](crate::State::variable_tensor).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the component has no variable tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.own().and_then(|own| own.tensors.get(name)) {
            Some(tensor) => Ok(tensor.clone()),
            None => Err(self.undeclared(&format!("a variable tensor `{name}`"))),
        }
    }

    /// All the variable tensors, in name order.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let tensors = self.own().into_iter().flat_map(|own| &own.tensors);
        tensors.map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Restores a component that was declared by [`State::component`](crate::State::component).
    ///
    /// # Errors
    ///
    /// The error of the component's own [`restore`](Stateful::restore).
    pub fn component(&self, name: &str, component: &mut (impl Stateful + ?Sized)) -> Result<()> {
        let path = child_path(&self.path, name);
        component.restore(&Restored { components: self.components, path })
    }

    /// Whether the value of `component` comes from the checkpoint. It does not in a restore of the
    /// weights alone, which hands back the live value.
    pub fn has_stored_value(&self, component: &str) -> bool {
        let handback = self.components.get(&child_path(&self.path, component));
        handback.is_some_and(|handback| handback.is_value_stored)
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
