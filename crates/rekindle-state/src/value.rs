use std::ops::{Deref, DerefMut};

use serde::{Serialize, de::DeserializeOwned};

use crate::{Restored, Result, State, Stateful};

/// A serde value that is saved and restored bit for bit: a data cursor, the best loss so far.
// Not `Copy`: a forgotten `&mut` would restore into a copy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value<T>(pub T);

impl<T: Serialize + DeserializeOwned> Stateful for Value<T> {
    fn state(&self) -> Result<State> {
        Ok(State::new().value(&self.0))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        self.0 = restored.value()?;
        Ok(())
    }
}

impl<T> Deref for Value<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Value<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// A serde value that is saved and, on restore, compared: the run's configuration. A field that
/// differs refuses the restore by name, unless it is
/// [allowed to change](crate::RestoreOptions::allow_change).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings<T>(pub T);

impl<T: Serialize> Stateful for Settings<T> {
    fn state(&self) -> Result<State> {
        Ok(State::new().settings(&self.0))
    }

    fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
        Ok(())
    }
}
