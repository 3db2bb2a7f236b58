mod curve;
mod one_cycle;
mod plateau;

use std::fmt;

pub use curve::Schedule;
pub use one_cycle::OneCycle;
pub use plateau::Plateau;
use rekindle_state::Stateful;

/// Says how an optimizer's learning rate and momentum change over a run.
///
/// Rates are computed from the step and from the optimizer's own settings, and never stored. So a
/// resume cannot put a schedule one step off, nor replace a learning rate that the program has
/// changed.
///
/// # Example
///
/// ```
/// use rekindle_train::state::{Restored, Result, State, Stateful};
/// use rekindle_train::{Rates, Scheduler};
///
/// struct InverseSqrt;
///
/// impl Scheduler for InverseSqrt {
///     fn lr(&self, step: u64, base: f64) -> f64 {
///         base / ((step + 1) as f64).sqrt()
///     }
/// }
///
/// impl Stateful for InverseSqrt {
///     fn state(&self) -> Result<State> {
///         Ok(State::new().kind("inverse_sqrt"))
///     }
///
///     fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
///         Ok(())
///     }
/// }
///
/// assert_eq!(Rates::at(&InverseSqrt, 3).lr(1.), 0.5);
/// ```
pub trait Scheduler: Stateful {
    /// The learning rate for the update that follows `step` earlier ones, given a group's own.
    fn lr(&self, step: u64, base: f64) -> f64;

    /// Likewise the momentum, which for Adam is `beta1`.
    fn momentum(&self, _step: u64, base: f64) -> f64 {
        base
    }

    /// Takes note of a metric, such as the validation loss.
    fn observe(&mut self, _metric: f64) {}
}

/// A schedule at one step: what an [`Optimizer`](crate::Optimizer) passes its own rates through.
///
/// # Example
///
/// ```
/// use rekindle_train::{Rates, Schedule};
///
/// let halving = Schedule::exponential(0.5);
/// assert_eq!(Rates::at(&halving, 2).lr(1.), 0.25);
/// assert_eq!(Rates::CONSTANT.lr(1.), 1.);
/// ```
#[derive(Clone, Copy)]
pub struct Rates<'a>(Option<(&'a dyn Scheduler, u64)>);

impl<'a> Rates<'a> {
    /// No schedule: the optimizer's rates apply as they are.
    pub const CONSTANT: Self = Self(None);

    /// The rates for the update that follows `step` earlier ones.
    pub fn at(scheduler: &'a dyn Scheduler, step: u64) -> Self {
        Self(Some((scheduler, step)))
    }

    /// The learning rate to use in place of `base`.
    pub fn lr(self, base: f64) -> f64 {
        match self.0 {
            Some((scheduler, step)) => scheduler.lr(step, base),
            None => base,
        }
    }

    /// The momentum to use in place of `base`.
    pub fn momentum(self, base: f64) -> f64 {
        match self.0 {
            Some((scheduler, step)) => scheduler.momentum(step, base),
            None => base,
        }
    }
}

impl fmt::Debug for Rates<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = self.0.map(|(_, step)| step);
        f.debug_struct("Rates").field("step", &step).finish_non_exhaustive()
    }
}

/// Half a cosine wave, from `start` at progress 0 to `end` at progress 1.
fn cosine(start: f64, end: f64, progress: f64) -> f64 {
    // The system's cosines and powers may differ in their last bit from one machine to the next.
    end + (start - end) * (1. + libm::cos(std::f64::consts::PI * progress)) / 2.
}

/// A straight line, from `start` at progress 0 to `end` at progress 1.
fn linear(start: f64, end: f64, progress: f64) -> f64 {
    start + (end - start) * progress
}
