use std::fmt;

use crate::{Integrity, Restored, Result, State, Stateful};

type Part<'a> = Box<dyn Stateful + Send + Sync + 'a>;

/// A named set of [`Stateful`] things that are saved and restored together.
///
/// Components can be borrowed, so they stay yours: make the set anew for each call.
///
/// ```
/// use rekindle_state::{Components, Integrity, Rng, candle_nn::VarMap};
///
/// struct Agent { actor: VarMap, critic: VarMap, rng: Rng, step: u64, integrity: Integrity }
///
/// impl Agent {
///     fn components(&mut self) -> Components<'_> {
///         Components::new()
///             .with("model", &mut self.actor)
///             .with("critic", &mut self.critic)
///             .with("rng", &mut self.rng)
///             .with_step(&mut self.step)
///             .guarded_by(&self.integrity)
///     }
/// }
/// ```
#[derive(Default)]
#[must_use]
pub struct Components<'a> {
    base: Option<Part<'a>>,
    parts: Vec<(String, Part<'a>)>,
    integrity: Integrity,
}

impl<'a> Components<'a> {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// A set that starts with the components of `base`, under their own names.
    pub fn extending(base: impl Stateful + Send + Sync + 'a) -> Self {
        Self { base: Some(Box::new(base)), ..Self::default() }
    }

    /// Adds a component. Its name is made of ASCII letters, digits, `_` and `-`.
    pub fn with(mut self, name: &str, component: impl Stateful + Send + Sync + 'a) -> Self {
        self.parts.push((name.to_owned(), Box::new(component)));
        self
    }

    /// Like [`with`](Self::with), for a component that each rank of a job has
    /// [its own](State::private) of, such as a cursor into its own files.
    pub fn with_private(self, name: &str, component: impl Stateful + Send + Sync + 'a) -> Self {
        self.with(name, Private(component))
    }

    /// Keeps the [unusable mark](Integrity) in a guard of yours. A set has one of its own, but
    /// that is lost when the set is made anew, and a `VarMap` has none.
    pub fn guarded_by(self, integrity: &Integrity) -> Self {
        Self { integrity: integrity.clone(), ..self }
    }

    /// Adds a step counter that you advance, as the component `step`. It labels each checkpoint
    /// and decides when a save is due.
    pub fn with_step(self, step: &'a mut u64) -> Self {
        self.with(STEP, Step(step))
    }
}

impl Stateful for Components<'_> {
    fn state(&self) -> Result<State> {
        let base = self.base.as_ref().map_or_else(|| Ok(State::new()), Stateful::state)?;
        let mut state = self.parts.iter().fold(base, |all, (name, part)| all.component(name, part));
        let counter = state.components.iter().find(|(name, _)| name == STEP);
        state.step = counter.and_then(|(_, counter)| counter.step).or(state.step);
        Ok(state.guarded_by(&self.integrity))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        if let Some(base) = &mut self.base {
            base.restore(restored)?;
        }
        self.parts.iter_mut().try_for_each(|(name, part)| restored.component(name, part))
    }
}

impl fmt::Debug for Components<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.parts.iter().map(|(name, _)| name)).finish()
    }
}

struct Private<T>(T);

impl<T: Stateful> Stateful for Private<T> {
    fn state(&self) -> Result<State> {
        self.0.state().map(State::private)
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        self.0.restore(restored)
    }
}

const STEP: &str = "step";

struct Step<'a>(&'a mut u64);

impl Stateful for Step<'_> {
    fn state(&self) -> Result<State> {
        Ok(State::new().value(&*self.0).step(*self.0))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        *self.0 = restored.value()?;
        Ok(())
    }
}
