use rekindle_state::{Restored, State, Stateful};
use serde::Serialize;

use super::{Scheduler, cosine, linear};

/// A learning rate that depends on the step alone. Each matches the PyTorch class that it names.
///
/// A length of 0 steps is over at once; a period of 0 counts as 1.
///
/// # Example
///
/// ```
/// use rekindle_train::{Schedule, Scheduler};
///
/// let schedule = Schedule::warmup_cosine(10, 100, 0.01);
/// assert_eq!(schedule.lr(4, 1.), 0.5); // halfway through the warmup
/// assert_eq!(schedule.lr(9, 1.), 1.);
/// assert_eq!(schedule.lr(100, 1.), 0.01);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Schedule(Curve);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Curve {
    WarmupCosine { warmup_steps: u64, total_steps: u64, min_lr: f64 },
    WarmupStableDecay { warmup_steps: u64, stable_steps: u64, decay_steps: u64, min_lr: f64 },
    Linear { start_factor: f64, end_factor: f64, steps: u64 },
    Cosine { steps: u64, min_lr: f64 },
    WarmRestarts { period: u64, growth: u64, min_lr: f64 },
    Step { period: u64, gamma: f64 },
    MultiStep { milestones: Vec<u64>, gamma: f64 },
    Exponential { gamma: f64 },
    Polynomial { steps: u64, power: f64 },
    Sequential { first: Box<Curve>, milestone: u64, then: Box<Curve> },
}

impl Schedule {
    /// The usual one for transformers: warms up linearly to the base learning rate, falls along a
    /// cosine to `min_lr` at `total_steps`, and stays there.
    pub fn warmup_cosine(warmup_steps: u64, total_steps: u64, min_lr: f64) -> Self {
        Self(Curve::WarmupCosine { warmup_steps, total_steps, min_lr })
    }

    /// Warms up linearly to the base learning rate, stays there for `stable_steps`, falls linearly to
    /// `min_lr` over `decay_steps`, and stays there.
    pub fn warmup_stable_decay(
        warmup_steps: u64,
        stable_steps: u64,
        decay_steps: u64,
        min_lr: f64,
    ) -> Self {
        Self(Curve::WarmupStableDecay { warmup_steps, stable_steps, decay_steps, min_lr })
    }

    /// `LinearLR`: the base learning rate times a factor that moves linearly, and then stays.
    pub fn linear(start_factor: f64, end_factor: f64, steps: u64) -> Self {
        Self(Curve::Linear { start_factor, end_factor, steps })
    }

    /// `CosineAnnealingLR`: falls to `min_lr` over `steps`, and then rises again.
    pub fn cosine(steps: u64, min_lr: f64) -> Self {
        Self(Curve::Cosine { steps, min_lr })
    }

    /// `CosineAnnealingWarmRestarts`: falls over `period`, and starts again with a period `growth`
    /// times as long.
    pub fn warm_restarts(period: u64, growth: u64, min_lr: f64) -> Self {
        Self(Curve::WarmRestarts { period, growth, min_lr })
    }

    /// `StepLR`: is multiplied by `gamma` every `period` steps.
    pub fn step(period: u64, gamma: f64) -> Self {
        Self(Curve::Step { period, gamma })
    }

    /// `MultiStepLR`: is multiplied by `gamma` at each milestone.
    pub fn multi_step(milestones: impl IntoIterator<Item = u64>, gamma: f64) -> Self {
        Self(Curve::MultiStep { milestones: milestones.into_iter().collect(), gamma })
    }

    /// `ExponentialLR`: is multiplied by `gamma` at every step.
    pub fn exponential(gamma: f64) -> Self {
        Self(Curve::Exponential { gamma })
    }

    /// `PolynomialLR`: falls to 0 over `steps`.
    pub fn polynomial(steps: u64, power: f64) -> Self {
        Self(Curve::Polynomial { steps, power })
    }

    /// `SequentialLR`: follows `self` until step `milestone`, and from there `next` from its start.
    pub fn then_at(self, milestone: u64, next: Self) -> Self {
        Self(Curve::Sequential { first: self.0.into(), milestone, then: next.0.into() })
    }
}

impl Curve {
    fn lr(&self, step: u64, base: f64) -> f64 {
        match *self {
            Self::WarmupCosine { warmup_steps, total_steps, min_lr } => {
                if step < warmup_steps {
                    // From 1, so that the first update does not have a learning rate of 0.
                    return base * progress(step + 1, warmup_steps);
                }
                let decay_steps = total_steps.saturating_sub(warmup_steps);
                cosine(base, min_lr, progress(step - warmup_steps, decay_steps))
            }
            Self::WarmupStableDecay { warmup_steps, stable_steps, decay_steps, min_lr } => {
                if step < warmup_steps {
                    return base * progress(step + 1, warmup_steps);
                }
                match (step - warmup_steps).checked_sub(stable_steps) {
                    None => base,
                    Some(decayed) if decayed >= decay_steps => min_lr,
                    Some(decayed) => linear(base, min_lr, progress(decayed, decay_steps)),
                }
            }
            Self::Linear { start_factor, end_factor, steps } => {
                base * linear(start_factor, end_factor, progress(step, steps))
            }
            Self::Cosine { steps, min_lr } => {
                // Not `progress`, which stops at 1: PyTorch's curve rises again.
                cosine(base, min_lr, step as f64 / steps.max(1) as f64)
            }
            Self::WarmRestarts { period, growth, min_lr } => {
                cosine(base, min_lr, progress_since_restart(step, period, growth))
            }
            Self::Step { period, gamma } => {
                let decays = step / period.max(1);
                base * libm::pow(gamma, decays as f64)
            }
            Self::MultiStep { ref milestones, gamma } => {
                let decays = milestones.iter().filter(|milestone| **milestone <= step).count();
                base * libm::pow(gamma, decays as f64)
            }
            Self::Exponential { gamma } => base * libm::pow(gamma, step as f64),
            Self::Polynomial { steps, power } => {
                base * libm::pow(1. - progress(step, steps), power)
            }
            Self::Sequential { ref first, milestone, ref then } => {
                if step < milestone {
                    first.lr(step, base)
                } else {
                    then.lr(step - milestone, base)
                }
            }
        }
    }
}

/// How far `step` is through `steps`, from 0 to 1.
fn progress(step: u64, steps: u64) -> f64 {
    if step < steps { step as f64 / steps as f64 } else { 1. }
}

/// How far `step` is through its period, when each is `growth` times as long as the one before.
fn progress_since_restart(mut step: u64, first_period: u64, growth: u64) -> f64 {
    let mut period = first_period.max(1);
    if growth > 1 {
        while step >= period {
            step -= period;
            period = period.saturating_mul(growth);
        }
    }
    progress(step % period, period)
}

impl Scheduler for Schedule {
    fn lr(&self, step: u64, base: f64) -> f64 {
        self.0.lr(step, base)
    }
}

impl Stateful for Schedule {
    fn state(&self) -> rekindle_state::Result<State> {
        Ok(State::new().kind("schedule").settings(&self.0))
    }

    fn restore(&mut self, _: &Restored<'_>) -> rekindle_state::Result<()> {
        Ok(())
    }
}
