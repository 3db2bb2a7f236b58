use candle_core::backprop::GradStore;
use rekindle_runtime::warn;
use rekindle_state::{Restored, State, Stateful};
use serde::Serialize;

use crate::{Gradients, Optimizer, Rates, Result, error::require_non_negative};

/// Any `candle_nn::Optimizer`, on the understanding that its state is not saved.
///
/// candle's trait hides that state, so moments start again from zero at each resume, and a resumed
/// run differs from an unbroken one. Only a stateless optimizer, such as candle's `SGD`, is exact.
///
/// # Example
///
/// ```
/// use rekindle_train::candle_core::Device;
/// use rekindle_train::candle_nn::{Init, Optimizer as _, SGD};
/// use rekindle_train::{Params, Rng, StateNotSaved, TrainingState};
///
/// let params = Params::seeded(7, &Device::Cpu);
/// let weight = params.builder().get_with_hints(1, "weight", Init::Const(1.))?;
/// let sgd = SGD::new(params.trainable().into_values().collect(), 0.25)?;
/// let mut state = TrainingState::new(params, StateNotSaved::new(sgd), Rng::seeded(7));
///
/// state.backward_step(&weight.sqr()?.sum_all()?)?;
/// assert_eq!(weight.to_vec1::<f32>()?, [0.5]);
/// # Ok::<(), rekindle_train::Error>(())
/// ```
#[derive(Debug)]
pub struct StateNotSaved<O> {
    optimizer: O,
    base_lr: f64,
}

impl<O: candle_nn::Optimizer> StateNotSaved<O> {
    /// Wraps `optimizer`. Its learning rate now is the base for a schedule.
    pub fn new(optimizer: O) -> Self {
        Self { base_lr: optimizer.learning_rate(), optimizer }
    }
}

impl<O: candle_nn::Optimizer> Optimizer for StateNotSaved<O> {
    fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
        self.check(gradients, rates)?;
        let mut store = GradStore::default();
        for (_, parameter, gradient) in gradients.iter() {
            store.insert(parameter, gradient.to_dtype(parameter.dtype())?);
        }
        self.optimizer.set_learning_rate(rates.lr(self.base_lr));
        Ok(self.optimizer.step(&store)?)
    }

    fn check(&self, _: &Gradients, rates: Rates<'_>) -> Result<()> {
        require_non_negative("lr", rates.lr(self.base_lr))
    }

    fn scheduled_lr(&self, rates: Rates<'_>) -> Option<f64> {
        Some(rates.lr(self.base_lr))
    }
}

impl<O> Stateful for StateNotSaved<O> {
    fn state(&self) -> rekindle_state::Result<State> {
        #[derive(Serialize)]
        struct Settings {
            lr: f64,
        }
        Ok(State::new().kind("state_not_saved").settings(&Settings { lr: self.base_lr }))
    }

    fn restore(&mut self, _: &Restored<'_>) -> rekindle_state::Result<()> {
        warn(format_args!("the optimizer's state was not saved, and starts afresh"));
        Ok(())
    }
}
