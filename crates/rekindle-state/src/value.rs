use std::ops::{Deref, DerefMut};

use serde::{Serialize, de::DeserializeOwned};

use crate::{Restored, Result, State, Stateful};

/// A serde value that is saved and restored bit for bit: a data cursor, the best loss so far.
///
/// Each save reads the value back, and refuses it if any number, type or variant that serde shows
/// has changed, as when an untagged `Double(0.1)` becomes `Single(0.1)`. serde does not show:
///
/// - a field marked `skip`, which comes back as its default;
/// - which of two untagged variants with the same content it is, so the first comes back;
/// - whether the order of a sequence matters, so a `Deserialize` that reorders one is accepted.
///
/// A value is stored as JSON in the manifest, and may have 50 million items. That is slow long
/// before the limit: hold bulk data in a [tensor](State::variable_tensor).
///
/// # Example
///
/// ```
/// use rekindle_state::{Components, Value, fingerprint};
///
/// let mut best_loss = Value(f64::INFINITY);
/// let before = fingerprint(&Components::new().with("best", &mut best_loss))?;
/// *best_loss = best_loss.min(0.25);
/// assert_ne!(fingerprint(&Components::new().with("best", &mut best_loss))?, before);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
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

    fn current_step(&self) -> Result<u64> {
        Ok(0)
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
///
/// # Example
///
/// ```
/// use rekindle_state::{Components, Settings, fingerprint};
///
/// let narrow = Components::new().with("width", Settings(64));
/// let wide = Components::new().with("width", Settings(128));
///
/// // Settings are the program's choice, and not progress, so a fingerprint leaves them out.
/// assert_eq!(fingerprint(&narrow)?, fingerprint(&wide)?);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings<T>(pub T);

impl<T: Serialize> Stateful for Settings<T> {
    fn state(&self) -> Result<State> {
        Ok(State::new().settings(&self.0))
    }

    fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
        Ok(())
    }

    fn current_step(&self) -> Result<u64> {
        Ok(0)
    }
}
