use std::sync::PoisonError;

use candle_nn::VarMap;

use crate::{Restored, Result, Role, State, state::describe};

/// Something that can be saved in a checkpoint and restored from it.
///
/// # Example
///
/// ```
/// use rekindle_state::candle_core::{DType, Device, Tensor};
/// use rekindle_state::{Restored, Result, Role, State, Stateful, fingerprint};
///
/// struct Replay {
///     transitions: Tensor, // grows by a row a step
///     next_row: u64,
///     capacity: usize,
/// }
///
/// impl Stateful for Replay {
///     fn state(&self) -> Result<State> {
///         Ok(State::new()
///             .settings(&self.capacity)
///             .value(&self.next_row)
///             .variable_tensor("transitions", &self.transitions, Role::Buffer))
///     }
///
///     fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
///         self.next_row = restored.value()?;
///         self.transitions = restored.tensor("transitions")?;
///         Ok(())
///     }
/// }
///
/// let transitions = Tensor::zeros((1, 4), DType::F32, &Device::Cpu)?;
/// let mut replay = Replay { transitions, next_row: 0, capacity: 1000 };
/// let before = fingerprint(&replay)?;
/// replay.next_row += 1;
/// assert_ne!(fingerprint(&replay)?, before);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
pub trait Stateful {
    /// Describes the state as it is now. This is cheap: tensors are shared, not copied.
    ///
    /// # Errors
    ///
    /// If the type cannot describe itself. Say why with [`Error::invalid`](crate::Error::invalid);
    /// the save or restore that asked then fails with it.
    fn state(&self) -> Result<State>;

    /// Takes back the value and the variable tensors, and passes `restored` on to each component.
    ///
    /// By now everything has been checked against [`state`](Self::state), and tensors of fixed
    /// shape have been filled in place. A type that has nothing else returns `Ok(())`.
    ///
    /// # Errors
    ///
    /// If it asks `restored` for something that `state` does not declare, or cannot use what it
    /// gets. A [guarded](State::guarded_by) state is then unusable until a restore succeeds.
    fn restore(&mut self, restored: &Restored<'_>) -> Result<()>;

    /// The [step](State::step) that [`state`](Self::state) gives, or 0.
    ///
    /// A run asks for it after every training step. The default calls `state`, which encodes the
    /// value and lists the tensors, so a type with a large value or many tensors should override it.
    ///
    /// # Errors
    ///
    /// By default, if `state` fails for this type or for one of its components.
    fn current_step(&self) -> Result<u64> {
        let state = describe(self)?;
        Ok(state.effective_step().unwrap_or(0))
    }
}

/// Every variable counts as [trainable](Role::Trainable), except BatchNorm's running statistics.
///
/// A `VarMap` has no [`Integrity`](crate::Integrity): if a restore fails while it streams, the
/// values are undefined until another succeeds.
impl Stateful for VarMap {
    fn state(&self) -> Result<State> {
        let vars = self.data().lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = State::new();
        for (name, var) in vars.iter() {
            state = state.tensor(name, var, Role::of_name(name));
        }
        Ok(state)
    }

    fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
        Ok(())
    }

    fn current_step(&self) -> Result<u64> {
        Ok(0)
    }
}

impl<T: Stateful + ?Sized> Stateful for &mut T {
    fn state(&self) -> Result<State> {
        (**self).state()
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        (**self).restore(restored)
    }

    fn current_step(&self) -> Result<u64> {
        (**self).current_step()
    }
}

impl<T: Stateful + ?Sized> Stateful for Box<T> {
    fn state(&self) -> Result<State> {
        (**self).state()
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        (**self).restore(restored)
    }

    fn current_step(&self) -> Result<u64> {
        (**self).current_step()
    }
}
