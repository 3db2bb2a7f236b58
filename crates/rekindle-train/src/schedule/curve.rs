use rekindle_state::{Restored, State, Stateful};
use serde::Serialize;

use super::{Scheduler, cosine, linear};

/// A learning rate that depends on the step alone. Each matches the PyTorch class that it names.
///
/// A length of 0 steps is over at once; a period of 0 counts as 1.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Schedule(Curve);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Curve {
    WarmupCosine { warmup_steps: u64, total_steps: u64, min_lr: f64 },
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
    /// The usual one for transformers: rises evenly to the base rate, falls along a cosine to
    /// `min_lr` at `total_steps`, and stays there.
    pub fn warmup_cosine(warmup_steps: u64, total_steps: u64, min_lr: f64) -> Self {
        Self(Curve::WarmupCosine { warmup_steps, total_steps, min_lr })
    }

    /// `LinearLR`: the base rate times a factor that moves evenly, and then stays.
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
        let progress =
            |step: u64, steps: u64| if step < steps { step as f64 / steps as f64 } else { 1. };
        match *self {
            Self::WarmupCosine { warmup_steps, .. } if step < warmup_steps => {
                base * progress(step + 1, warmup_steps)
            }
            Self::WarmupCosine { warmup_steps, total_steps, min_lr } => cosine(
                base,
                min_lr,
                progress(step - warmup_steps, total_steps.saturating_sub(warmup_steps)),
            ),
            Self::Linear { start_factor, end_factor, steps } => {
                base * linear(start_factor, end_factor, progress(step, steps))
            }
            Self::Cosine { steps, min_lr } => {
                cosine(base, min_lr, step as f64 / steps.max(1) as f64)
            }
            Self::WarmRestarts { period, growth, min_lr } => {
                let (mut step, mut period) = (step, period.max(1));
                while growth > 1 && step >= period {
                    (step, period) = (step - period, period.saturating_mul(growth));
                }
                cosine(base, min_lr, progress(step % period, period))
            }
            Self::Step { period, gamma } => base * gamma.powf((step / period.max(1)) as f64),
            Self::MultiStep { ref milestones, gamma } => {
                base * gamma
                    .powf(milestones.iter().filter(|milestone| **milestone <= step).count() as f64)
            }
            Self::Exponential { gamma } => base * gamma.powf(step as f64),
            Self::Polynomial { steps, power } => base * (1. - progress(step, steps)).powf(power),
            Self::Sequential { ref first, milestone, ref then } => {
                match step.checked_sub(milestone) {
                    Some(step) => then.lr(step, base),
                    None => first.lr(step, base),
                }
            }
        }
    }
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
