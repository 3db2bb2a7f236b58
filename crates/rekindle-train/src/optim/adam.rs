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
    /// Adam with decoupled weight decay, as in PyTorch. In `f32` it gives the same bits as
    /// candle's own.
    AdamW("adamw", AdamConfig => AdamMethod, |config| AdamMethod::new(config, true))
}

optimizer! {
    /// Adam, whose weight decay is an L2 penalty added to the gradient, as in PyTorch.
    Adam("adam", AdamConfig => AdamMethod, |config| AdamMethod::new(config, false))
}

/// The settings of [`AdamW`] and [`Adam`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamConfig {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: Option<f64>,
    amsgrad: bool,
}

impl AdamConfig {
    /// With this learning rate, which a schedule takes as its base.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: (0.9, 0.999), eps: 1e-8, weight_decay: None, amsgrad: false }
    }

    /// The decay of the two moments. By default 0.9 and 0.999.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// What is added to the denominator. By default 1e-8.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// By default 0.01 for [`AdamW`], and 0 for [`Adam`].
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// Whether to divide by the largest second moment so far.
    pub fn amsgrad(self, amsgrad: bool) -> Self {
        Self { amsgrad, ..self }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
struct AdamMethod {
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
    amsgrad: bool,
    /// The optimizer's kind records this.
    #[serde(skip)]
    decoupled: bool,
}

impl AdamMethod {
    fn new(config: AdamConfig, decoupled: bool) -> Self {
        let AdamConfig { lr, betas: (beta1, beta2), eps, weight_decay, amsgrad } = config;
        let weight_decay = weight_decay.unwrap_or(if decoupled { 0.01 } else { 0. });
        Self { lr, beta1, beta2, eps, weight_decay, amsgrad, decoupled }
    }
}

impl Method for AdamMethod {
    fn validate(&self) -> Result<()> {
        for (name, beta) in [("beta1", self.beta1), ("beta2", self.beta2)] {
            require((0.0..1.).contains(&beta), name, beta, "at least 0 and below 1")?;
        }
        let others = [("lr", self.lr), ("eps", self.eps), ("weight_decay", self.weight_decay)];
        others.into_iter().try_for_each(|(name, value)| require_non_negative(name, value))
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][..2 + usize::from(self.amsgrad)]
    }

    fn scheduled(self, rates: Rates<'_>) -> Result<Self> {
        Ok(Self { lr: rates.lr(self.lr), beta1: rates.momentum(self.beta1), ..self })
    }

    fn update(&self, step: u64, weight: &Var, gradient: &Tensor, state: &[Var]) -> Result<()> {
        let unbias = |beta: f64| 1. / (1. - beta.powi(step.try_into().unwrap_or(i32::MAX)));
        let rule =
            AdamStep { method: *self, unbias1: unbias(self.beta1), unbias2: unbias(self.beta2) };
        if self.amsgrad {
            apply::<3>(rule, weight, gradient, state)
        } else {
            apply::<2>(rule, weight, gradient, state)
        }
    }
}

#[derive(Clone, Copy)]
struct AdamStep {
    method: AdamMethod,
    unbias1: f64,
    unbias2: f64,
}

impl<const K: usize> Rule<K> for AdamStep {
    // The operations come in the order of candle's AdamW, and so round alike.
    #[inline(always)]
    fn update<N: Number>(&self, weight: &mut N, mut gradient: N, state: &mut [N; K]) {
        let AdamMethod { lr, beta1, beta2, eps, weight_decay, decoupled, .. } = self.method;
        if decoupled {
            *weight = weight.scaled(1. - lr * weight_decay);
        } else {
            gradient = gradient.plus(&weight.scaled(weight_decay));
        }
        state[0] = state[0].scaled(beta1).plus(&gradient.scaled(1. - beta1));
        state[1] = state[1].scaled(beta2).plus(&gradient.times(&gradient).scaled(1. - beta2));
        if K == 3 {
            state[K - 1] = state[K - 1].at_least(&state[1]);
        }
        let denominator = state[K - 1].scaled(self.unbias2).root().affine(1., eps);
        *weight = weight.minus(&state[0].scaled(self.unbias1).over(&denominator).scaled(lr));
    }
}
