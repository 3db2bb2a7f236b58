use candle_core::{Tensor, Var};
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    apply::{Rule, apply},
    macros::optimizer,
    method::Method,
    number::Number,
    stored::main_method,
};
use crate::{
    Rates, Result,
    error::{require, require_non_negative},
};

optimizer! {
    /// Stochastic gradient descent, with momentum as in PyTorch.
    ///
    /// # Example
    ///
    /// ```
    /// use rekindle_train::candle_core::Device;
    /// use rekindle_train::candle_nn::Init;
    /// use rekindle_train::{Gradients, Optimizer, Params, Rates, Sgd, SgdConfig};
    ///
    /// let params = Params::seeded(7, &Device::Cpu);
    /// let weight = params.builder().get_with_hints(1, "weight", Init::Const(1.))?;
    /// let mut optimizer = Sgd::new(&params, SgdConfig::new(0.1).momentum(0.9))?;
    ///
    /// let loss = weight.sqr()?.sum_all()?;
    /// optimizer.step(&Gradients::of(&loss, &params)?, Rates::CONSTANT)?;
    /// assert!((weight.to_vec1::<f32>()?[0] - 0.8).abs() < 1e-5);
    /// # Ok::<(), rekindle_train::Error>(())
    /// ```
    Sgd("sgd", SgdConfig => SgdMethod, |config| config.0)
}

/// The settings of [`Sgd`]. All but the learning rate are off by default.
///
/// # Example
///
/// ```
/// use rekindle_train::candle_core::Device;
/// use rekindle_train::{Params, Sgd, SgdConfig, candle_nn};
///
/// let params = Params::seeded(7, &Device::Cpu);
/// candle_nn::linear(4, 2, params.builder())?;
///
/// let config = SgdConfig::new(0.1).nesterov(true);
/// assert!(Sgd::new(&params, config).is_err()); // Nesterov needs momentum
/// assert!(Sgd::new(&params, config.momentum(0.9)).is_ok());
/// # Ok::<(), rekindle_train::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct SgdConfig(SgdMethod);

impl SgdConfig {
    /// With this learning rate, which a schedule takes as its base.
    pub fn new(lr: f64) -> Self {
        Self(SgdMethod { lr, ..SgdMethod::default() })
    }

    /// Sets another learning rate.
    pub fn lr(self, lr: f64) -> Self {
        Self(SgdMethod { lr, ..self.0 })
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

impl<'de> Deserialize<'de> for SgdConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        main_method(deserializer).map(Self)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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
        require_non_negative("lr", lr)?;
        require_non_negative("momentum", momentum)?;
        require_non_negative("dampening", dampening)?;
        require_non_negative("weight_decay", weight_decay)
    }

    fn state_names(&self) -> &'static [&'static str] {
        if self.momentum == 0. { &[] } else { &["momentum_buffer"] }
    }

    fn lr(&self) -> f64 {
        self.lr
    }

    fn scheduled(self, rates: Rates<'_>) -> Result<Self> {
        let momentum = rates.momentum(self.momentum);
        // Without momentum of its own, the optimizer has no buffer to keep a velocity in.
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
        let dampening = if step == 1 { 0. } else { self.dampening };
        let rule = Self { dampening, ..*self };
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
            gradient = gradient.add(&weight.scale(self.weight_decay));
        }
        let Some(velocity) = state.first_mut() else {
            *weight = weight.sub(&gradient.scale(self.lr));
            return;
        };
        *velocity = velocity.scale(self.momentum).add(&gradient.scale(1. - self.dampening));
        let update = if self.nesterov {
            gradient.add(&velocity.scale(self.momentum)).scale(self.lr)
        } else {
            velocity.scale(self.lr)
        };
        *weight = weight.sub(&update);
    }
}
