use std::sync::PoisonError;

use candle_nn::VarMap;

use crate::{
    Restored, Result, State,
    raw::{Live, usual_role},
};

/// Something that can be saved in a checkpoint and restored from it.
///
/// # Example
///
/// ```
/// use rekindle_state::{Restored, Result, Role, State, Stateful, candle_core::Tensor};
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
/// ```
pub trait Stateful {
    /// Describes the state as it is now. This is cheap: tensors are shared, not copied.
    fn state(&self) -> Result<State>;

    /// Takes back the value and the variable tensors, and passes `restored` on to each component.
    ///
    /// By now everything has been checked against [`state`](Self::state), and tensors of fixed
    /// shape have been filled in place. A type that has nothing else returns `Ok(())`.
    fn restore(&mut self, restored: &Restored<'_>) -> Result<()>;

    /// The [step](State::step) that [`state`](Self::state) gives. It is asked after every training
    /// step, so a type with many tensors may answer more directly.
    fn current_step(&self) -> Result<u64> {
        Ok(Live::of(self)?.step.unwrap_or(0))
    }
}

/// Every variable counts as [trainable](crate::Role::Trainable), except BatchNorm's running statistics.
///
/// A `VarMap` has no [`Integrity`](crate::Integrity): if a restore fails while it streams, the
/// values are undefined until another succeeds.
impl Stateful for VarMap {
    fn state(&self) -> Result<State> {
        let vars = self.data().lock().unwrap_or_else(PoisonError::into_inner);
        Ok(vars
            .iter()
            .fold(State::new(), |all, (name, var)| all.tensor(name, var, usual_role(name))))
    }

    fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
        Ok(())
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
