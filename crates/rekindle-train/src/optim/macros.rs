/// Defines a public optimizer over an `Engine`. `$method` makes a `$method_type` from a `$config`.
macro_rules! optimizer {
    ($(#[$doc:meta])* $name:ident($kind:literal, $config:ty => $method_type:ty, $method:expr)) => {
        $(#[$doc])*
        ///
        /// # Precision and skipped steps
        ///
        /// Parameters of 16 bits get `f32` master weights and state. Each parameter counts its own
        /// steps, so one that gets no gradient in a step is left as it is.
        #[derive(Debug)]
        pub struct $name($crate::optim::engine::Engine<$method_type>);

        impl $name {
            /// For all the parameters that are trainable now, so build the model first.
            ///
            /// # Errors
            ///
            /// [`Error::Invalid`](crate::Error::Invalid) if a setting is out of range, or if there
            /// is no trainable parameter or one is not a float.
            /// [`Error::Candle`](crate::Error::Candle) if the state cannot be allocated.
            pub fn new(params: &$crate::Params, config: $config) -> $crate::Result<Self> {
                Self::with_groups(params, config, [])
            }

            /// Like [`new`](Self::new). `config` is for the parameters that no group selects.
            ///
            /// # Errors
            ///
            /// As [`new`](Self::new), and also if two groups have the same name or a group selects
            /// no parameter.
            pub fn with_groups(
                params: &$crate::Params,
                config: $config,
                groups: impl IntoIterator<Item = $crate::Group<$config>>,
            ) -> $crate::Result<Self> {
                let engine = $crate::optim::engine::Engine::new(params, config, groups, $method)?;
                Ok(Self(engine))
            }
        }

        $crate::optim::macros::delegate_to_engine!($name, $kind);
    };
}
pub(super) use optimizer;

/// Implements `Optimizer` and `Stateful` for a tuple struct that holds an `Engine`.
macro_rules! delegate_to_engine {
    ($name:ident, $kind:literal) => {
        impl $crate::Optimizer for $name {
            fn step(
                &mut self,
                gradients: &$crate::Gradients,
                rates: $crate::Rates<'_>,
            ) -> $crate::Result<()> {
                self.0.step(gradients, rates)
            }

            fn check(
                &self,
                gradients: &$crate::Gradients,
                rates: $crate::Rates<'_>,
            ) -> $crate::Result<()> {
                self.0.prepare(gradients, rates)?;
                Ok(())
            }

            fn scheduled_lr(&self, rates: $crate::Rates<'_>) -> Option<f64> {
                self.0.default_lr().map(|base| rates.lr(base))
            }
        }

        impl rekindle_state::Stateful for $name {
            fn state(&self) -> rekindle_state::Result<rekindle_state::State> {
                Ok(self.0.state().kind($kind))
            }

            fn restore(
                &mut self,
                restored: &rekindle_state::Restored<'_>,
            ) -> rekindle_state::Result<()> {
                self.0.restore(restored)
            }

            fn current_step(&self) -> rekindle_state::Result<u64> {
                Ok(0)
            }
        }
    };
}
pub(super) use delegate_to_engine;
