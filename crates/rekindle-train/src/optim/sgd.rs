use candle_core::{Tensor, Var};
use serde::Serialize;

use super::{
    apply::{Rule, apply},
    engine::Method,
    number::Number,
    optimizer,
};
use crate::{
    Rates, Result,
    error::{require, require_non_negative},
};

optimizer! {
    /// Stochastic gradient descent, with momentum as in PyTorch.
    Sgd("sgd", SgdConfig => SgdMethod, |config| config.0)
}

/// The settings of [`Sgd`]. All but the learning rate are off by default.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct SgdConfig(SgdMethod);

impl SgdConfig {
    /// With this learning rate, which a schedule takes as its base.
    pub fn new(lr: f64) -> Self {
        Self(SgdMethod { lr, ..SgdMethod::default() })
    }

    /// The share of the velocity that carries over to the next step.
    pub fn momentum(self, momentum: f64) -> Self {
        Self(SgdMethod { momentum, ..self.0 })
    }

    /// The share of each gradient after the first that is kept out of the velocity.
    pub fn dampening(self, dampening: f64) -> Self {
        Self(SgdMethod { dampening, ..self.0 })
    }

    /// An L2 penalty, added to the gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self(SgdMethod { weight_decay, ..self.0 })
    }

    /// Whether to look ahead along the velocity. This needs momentum, and no dampening.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self(SgdMethod { nesterov, ..self.0 })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
struct SgdMethod {
    lr: f64,
    momentum: f64,
    dampening: f64,
    weight_decay: f64,
    nesterov: bool,
}

impl Method for SgdMethod {
    fn validate(&self) -> Result<()> {
        let Self { lr, momentum, dampening, weight_decay, nesterov } = *self;
        let is_plain_momentum = momentum > 0. && dampening == 0.;
        require(
            !nesterov || is_plain_momentum,
            "nesterov",
            "on",
            "given momentum and no dampening",
        )?;
        let all = [
            ("lr", lr),
            ("momentum", momentum),
            ("dampening", dampening),
            ("weight_decay", weight_decay),
        ];
        all.into_iter().try_for_each(|(name, value)| require_non_negative(name, value))
    }

    fn state_names(&self) -> &'static [&'static str] {
        if self.momentum == 0. { &[] } else { &["momentum_buffer"] }
    }

    fn scheduled(self, rates: Rates<'_>) -> Result<Self> {
        let momentum = rates.momentum(self.momentum);
        let has_velocity = self.momentum != 0.;
        require(
            has_velocity || momentum == 0.,
            "momentum",
            0,
            "above 0 for a schedule to change it",
        )?;
        Ok(Self { lr: rates.lr(self.lr), momentum, ..self })
    }

    fn update(&self, step: u64, weight: &Var, gradient: &Tensor, state: &[Var]) -> Result<()> {
        // The velocity starts as the whole first gradient.
        let rule = Self { dampening: if step == 1 { 0. } else { self.dampening }, ..*self };
        if state.is_empty() {
            apply::<0>(rule, weight, gradient, state)
        } else {
            apply::<1>(rule, weight, gradient, state)
        }
    }
}

impl<const K: usize> Rule<K> for SgdMethod {
    #[inline(always)]
    fn update<N: Number>(&self, weight: &mut N, mut gradient: N, state: &mut [N; K]) {
        if self.weight_decay != 0. {
            gradient = gradient.plus(&weight.scaled(self.weight_decay));
        }
        let Some(velocity) = state.first_mut() else {
            *weight = weight.minus(&gradient.scaled(self.lr));
            return;
        };
        *velocity = velocity.scaled(self.momentum).plus(&gradient.scaled(1. - self.dampening));
        let update = match self.nesterov {
            true => gradient.plus(&velocity.scaled(self.momentum)).scaled(self.lr),
            false => velocity.scaled(self.lr),
        };
        *weight = weight.minus(&update);
    }
}
