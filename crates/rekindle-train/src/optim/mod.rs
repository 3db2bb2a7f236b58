mod adam;
pub(crate) mod apply;
mod engine;
mod group;
mod macros;
mod method;
mod muon;
pub(crate) mod number;
mod sgd;
mod slot;
mod stored;
mod unsaved;

pub use adam::{Adam, AdamConfig, AdamW};
pub use group::Group;
pub use muon::{Muon, MuonConfig};
use rekindle_state::Stateful;
pub use sgd::{Sgd, SgdConfig};
pub use unsaved::StateNotSaved;

use crate::{Gradients, Rates, Result};

/// An optimizer whose state can be saved. Implement it, and a
/// [`TrainingState`](crate::TrainingState) gives your own clipping, accumulation and schedules.
///
/// # Example
///
/// ```
/// use rekindle_train::candle_core::{Device, Var};
/// use rekindle_train::state::{self, Restored, State, Stateful};
/// use rekindle_train::{Gradients, Optimizer, Rates, Result};
///
/// struct SignDescent { lr: f64 }
///
/// impl Optimizer for SignDescent {
///     fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
///         for (_name, parameter, gradient) in gradients.iter() {
///             let update = (gradient.sign()? * rates.lr(self.lr))?.to_dtype(parameter.dtype())?;
///             parameter.set(&parameter.sub(&update)?)?;
///         }
///         Ok(())
///     }
/// }
///
/// impl Stateful for SignDescent {
///     fn state(&self) -> state::Result<State> {
///         Ok(State::new().kind("sign-descent").settings(&self.lr))
///     }
///
///     fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
///         Ok(())
///     }
/// }
///
/// let weight = Var::new(1f32, &Device::Cpu)?;
/// let mut gradients = Gradients::default();
/// gradients.insert("weight", &weight, &weight.affine(100., 0.)?)?;
/// SignDescent { lr: 0.25 }.step(&gradients, Rates::CONSTANT)?;
/// assert_eq!(weight.to_scalar::<f32>()?, 0.75);
/// # Ok::<(), rekindle_train::Error>(())
/// ```
pub trait Optimizer: Stateful {
    /// Updates each parameter that has a gradient, with its rates passed through `rates`.
    ///
    /// # Errors
    ///
    /// If [`check`](Self::check) would refuse the step, or a tensor operation fails. After the
    /// latter, some parameters may be updated and others not.
    fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()>;

    /// Refuses a step before it is taken. A `TrainingState` asks this first, because after an
    /// error from [`step`](Self::step) it has to assume that the weights are half updated.
    ///
    /// # Errors
    ///
    /// By default, never. The built-in optimizers refuse a scheduled learning rate or momentum that
    /// is out of range, and a gradient of a parameter that they were not built with.
    fn check(&self, _gradients: &Gradients, _rates: Rates<'_>) -> Result<()> {
        Ok(())
    }

    /// The learning rate that a step with these `rates` has, for a `TrainingState` to record as
    /// `lr`. Of several groups, it is that of the parameters in none. By default nothing is recorded.
    fn scheduled_lr(&self, _rates: Rates<'_>) -> Option<f64> {
        None
    }
}

impl<O: Optimizer + ?Sized> Optimizer for Box<O> {
    fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
        (**self).step(gradients, rates)
    }

    fn check(&self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
        (**self).check(gradients, rates)
    }

    fn scheduled_lr(&self, rates: Rates<'_>) -> Option<f64> {
        (**self).scheduled_lr(rates)
    }
}
