mod adam;
mod apply;
mod engine;
mod number;
mod sgd;
mod unsaved;

use std::{fmt, sync::Arc};

pub use adam::{Adam, AdamConfig, AdamW};
use rekindle_state::Stateful;
pub use sgd::{Sgd, SgdConfig};
pub use unsaved::StateNotSaved;

use crate::{Gradients, Rates, Result, params::Selector};

/// An optimizer whose state can be saved. Implement it, and a
/// [`TrainingState`](crate::TrainingState) gives your own clipping, accumulation and schedules.
///
/// ```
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
/// ```
pub trait Optimizer: Stateful {
    /// Updates each parameter that has a gradient, with its rates passed through `rates`.
    fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()>;

    /// Refuses a step before it is taken. A `TrainingState` asks this first, because after an
    /// error from [`step`](Self::step) it has to assume that the weights are half updated.
    fn check(&self, _gradients: &Gradients, _rates: Rates<'_>) -> Result<()> {
        Ok(())
    }
}

impl<O: Optimizer + ?Sized> Optimizer for Box<O> {
    fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
        (**self).step(gradients, rates)
    }

    fn check(&self, gradients: &Gradients, rates: Rates<'_>) -> Result<()> {
        (**self).check(gradients, rates)
    }
}

/// Parameters with a configuration of their own. A parameter joins the first group that selects it.
#[derive(Clone)]
pub struct Group<C> {
    name: String,
    config: C,
    select: Selector,
}

impl<C> Group<C> {
    /// A group whose settings go by `groups.<name>`, as in `optimizer.groups.no_decay.lr`.
    pub fn new(
        name: impl Into<String>,
        config: C,
        select: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), config, select: Arc::new(select) }
    }
}

impl<C: fmt::Debug> fmt::Debug for Group<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("name", &self.name)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

/// Defines a public optimizer over an [`engine::Engine`]. `$method` makes one from a `$config`.
macro_rules! optimizer {
    ($(#[$doc:meta])* $name:ident($kind:literal, $config:ty => $method_type:ty, $method:expr)) => {
        $(#[$doc])*
        ///
        /// Parameters of 16 bits get `f32` master weights and state. Each parameter counts its own
        /// steps, so one that sits a step out is not disturbed.
        #[derive(Debug)]
        pub struct $name($crate::optim::engine::Engine<$method_type>);

        impl $name {
            /// For all the parameters that are trainable now, so build the model first.
            pub fn new(params: &$crate::Params, config: $config) -> $crate::Result<Self> {
                Self::with_groups(params, config, [])
            }

            /// Like [`new`](Self::new). `config` is for the parameters that no group selects.
            pub fn with_groups(
                params: &$crate::Params,
                config: $config,
                groups: impl IntoIterator<Item = $crate::Group<$config>>,
            ) -> $crate::Result<Self> {
                $crate::optim::engine::Engine::new(params, config, groups, $method).map(Self)
            }
        }

        impl $crate::Optimizer for $name {
            fn step(&mut self, gradients: &$crate::Gradients, rates: $crate::Rates<'_>) -> $crate::Result<()> {
                self.0.step(gradients, rates)
            }

            fn check(&self, gradients: &$crate::Gradients, rates: $crate::Rates<'_>) -> $crate::Result<()> {
                self.0.prepare(gradients, rates).map(drop)
            }
        }

        impl rekindle_state::Stateful for $name {
            fn state(&self) -> rekindle_state::Result<rekindle_state::State> {
                Ok(self.0.state().kind($kind))
            }

            fn restore(&mut self, restored: &rekindle_state::Restored<'_>) -> rekindle_state::Result<()> {
                self.0.restore(restored)
            }
        }
    };
}
use optimizer;
