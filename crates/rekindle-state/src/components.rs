use std::fmt;

use crate::{Integrity, Metrics, Restored, Result, State, Stateful};

/// The name of the step counter's component.
const STEP: &str = "step";

type Part<'a> = Box<dyn Stateful + Send + Sync + 'a>;

/// A named set of [`Stateful`] things that are saved and restored together.
///
/// Components can be borrowed, so they stay yours: make the set anew for each call.
///
/// # Example
///
/// ```
/// use rekindle_state::{Components, Integrity, Rng, Stateful, candle_nn::VarMap};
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
///
/// let mut agent = Agent {
///     actor: VarMap::new(),
///     critic: VarMap::new(),
///     rng: Rng::seeded(7),
///     step: 0,
///     integrity: Integrity::new(),
/// };
/// agent.step += 1;
/// assert_eq!(agent.components().current_step()?, 1);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Components<'a> {
    base: Option<Part<'a>>,
    parts: Vec<(String, Part<'a>)>,
    metrics: Vec<Metrics>,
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

    /// Has each save commit what `metrics` have recorded.
    pub fn with_metrics(mut self, metrics: &Metrics) -> Self {
        self.metrics.push(metrics.clone());
        self
    }

    /// Adds a step counter that you advance, as the component `step`. It labels each checkpoint
    /// and decides when a save is due.
    pub fn with_step(self, step: &'a mut u64) -> Self {
        self.with(STEP, Step(step))
    }
}

impl Stateful for Components<'_> {
    fn state(&self) -> Result<State> {
        let mut state = match &self.base {
            Some(base) => base.state()?,
            None => State::new(),
        };
        for (name, part) in &self.parts {
            state = state.component(name, part);
        }
        for metrics in &self.metrics {
            state = state.metrics(metrics);
        }
        // A step counter wins over the step of the base, and of any other component.
        if let Some((_, counter)) = state.components.iter().find(|(name, _)| name == STEP)
            && let Some(step) = counter.step
        {
            state.step = Some(step);
        }
        Ok(state.guarded_by(&self.integrity))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        if let Some(base) = &mut self.base {
            base.restore(restored)?;
        }
        for (name, part) in &mut self.parts {
            restored.component(name, part)?;
        }
        Ok(())
    }

    /// Asks each part for its step, which is far quicker than describing them all.
    fn current_step(&self) -> Result<u64> {
        if let Some((_, counter)) = self.parts.iter().find(|(name, _)| name == STEP)
            && let Some(step) = own_step(counter)?
        {
            return Ok(step);
        }
        let mut highest = 0;
        for (_, part) in &self.parts {
            highest = highest.max(part.current_step()?);
        }
        let Some(base) = &self.base else { return Ok(highest) };
        let base_step = base.current_step()?;
        // A step that the base declares wins even over a higher one.
        if base_step >= highest || own_step(base)?.is_some() { Ok(base_step) } else { Ok(highest) }
    }
}

/// The step that a part declares itself, leaving aside those of its components.
fn own_step(part: &Part<'_>) -> Result<Option<u64>> {
    Ok(part.state()?.step)
}

impl fmt::Debug for Components<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.parts.iter().map(|(name, _)| name)).finish()
    }
}

/// A component that each rank has its own of.
struct Private<T>(T);

impl<T: Stateful> Stateful for Private<T> {
    fn state(&self) -> Result<State> {
        self.0.state().map(State::private)
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        self.0.restore(restored)
    }

    fn current_step(&self) -> Result<u64> {
        self.0.current_step()
    }
}

/// The component that [`Components::with_step`] adds.
struct Step<'a>(&'a mut u64);

impl Stateful for Step<'_> {
    fn state(&self) -> Result<State> {
        Ok(State::new().value(&*self.0).step(*self.0))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        *self.0 = restored.value()?;
        Ok(())
    }

    fn current_step(&self) -> Result<u64> {
        Ok(*self.0)
    }
}
