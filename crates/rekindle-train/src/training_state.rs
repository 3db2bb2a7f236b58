use std::fmt;

use candle_core::Tensor;
use rekindle_state::{
    Integrity, MODEL, Restored, Rng, Role, Settings, State, Stateful, raw::whole_dims,
};
use serde::{Deserialize, Serialize};

use crate::{
    Clipping, Gradients, Optimizer, Params, Rates, Result, Sampler, Scheduler,
    error::{invalid, require},
    gradients::to_f64,
};

/// Everything that a usual training loop has to remember, and the step that moves it on.
///
/// It is saved as the components `model`, `optimizer`, `rng` and `loop`, and if they are given,
/// `scheduler`, `sampler` and `config`. To add your own, use
/// [`Components::extending`](rekindle_state::Components::extending).
pub struct TrainingState<O> {
    params: Params,
    optimizer: O,
    rng: Rng,
    scheduler: Option<Box<dyn Scheduler + Send + Sync>>,
    sampler: Option<Sampler>,
    config: Option<Box<dyn Stateful + Send + Sync>>,
    progress: Loop,
    integrity: Integrity,
}

struct Loop {
    params: Params,
    settings: LoopSettings,
    position: Position,
    /// The sum over the batches since the last update.
    pending: Gradients,
}

#[derive(Debug, Serialize)]
struct LoopSettings {
    accumulation: u64,
    clipping: Option<Clipping>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Position {
    step: u64,
    batches: u64,
    pending_batches: u64,
    loss: Option<f64>,
    gradient_norm: Option<f64>,
}

impl<O: Optimizer> TrainingState<O> {
    /// At step 0. `rng` is the one that the model's dropout and the data's noise draw from.
    pub fn new(params: Params, optimizer: O, rng: Rng) -> Self {
        if let Err(error) = rng.reseed_device(params.device(), 0) {
            // The first step tries again, and returns the error.
            tracing::warn!("cannot seed the device: {error}");
        }
        let settings = LoopSettings { accumulation: 1, clipping: None };
        let progress = Loop {
            params: params.clone(),
            settings,
            position: Position::default(),
            pending: Gradients::default(),
        };
        Self {
            params,
            optimizer,
            rng,
            scheduler: None,
            sampler: None,
            config: None,
            progress,
            integrity: Integrity::new(),
        }
    }

    /// Passes the optimizer's rates through a schedule.
    #[must_use]
    pub fn with_scheduler(self, scheduler: impl Scheduler + Send + Sync + 'static) -> Self {
        Self { scheduler: Some(Box::new(scheduler)), ..self }
    }

    /// Sets the source of [`next_indices`](Self::next_indices).
    #[must_use]
    pub fn with_sampler(self, sampler: Sampler) -> Self {
        Self { sampler: Some(sampler), ..self }
    }

    /// Records the run's configuration. A resume with another is refused, by the field's name.
    #[must_use]
    pub fn with_config<C: Serialize + Clone + Send + Sync + 'static>(self, config: &C) -> Self {
        Self { config: Some(Box::new(Settings(config.clone()))), ..self }
    }

    /// Clips the gradients before each update. With [sliced](Params::place) parameters, a step fails.
    #[must_use]
    pub fn with_clipping(mut self, clipping: Clipping) -> Self {
        self.progress.settings.clipping = Some(clipping);
        self
    }

    /// Updates once for this many batches, with the mean of their gradients. A save in between
    /// holds the gradients so far.
    #[must_use]
    pub fn with_accumulation(mut self, batches: u64) -> Self {
        self.progress.settings.accumulation = batches;
        self
    }

    /// The sample indices of the next batch.
    ///
    /// # Errors
    ///
    /// If there is no [sampler](Self::with_sampler), or the state is unusable.
    pub fn next_indices(&mut self) -> Result<Vec<usize>> {
        self.integrity.check()?;
        let no_sampler =
            || invalid("there is no sampler to take indices from; add one with `with_sampler`");
        Ok(self.sampler.as_mut().ok_or_else(no_sampler)?.next_indices())
    }

    /// Runs the backward pass from a loss of one element and, unless it is still
    /// [accumulating](Self::with_accumulation), updates the parameters.
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.integrity.check()?;
        require(
            loss.elem_count() == 1,
            "loss",
            format_args!("of shape {:?}", loss.shape()),
            "one number; take its mean",
        )?;
        let gradients = Gradients::of(loss, &self.params)?;
        self.apply_gradients(gradients, to_f64(loss)?)
    }

    /// The second half of [`backward_step`](Self::backward_step), for gradients that you have
    /// changed: for instance averaged over several processes.
    pub fn apply_gradients(&mut self, mut gradients: Gradients, loss: f64) -> Result<()> {
        self.integrity.check()?;
        let LoopSettings { accumulation, clipping } = self.progress.settings;
        require(accumulation > 0, "accumulation", accumulation, "1 or more")?;
        let mut next = Position { loss: Some(loss), ..self.progress.position };
        next.batches += 1;
        next.pending_batches += 1;
        gradients.add(&self.progress.pending)?;
        if next.pending_batches >= accumulation {
            if next.pending_batches > 1 {
                gradients.scale(1. / next.pending_batches as f64)?;
            }
            next.gradient_norm =
                clipping.map(|bound| self.clip(&mut gradients, bound)).transpose()?;
            let rates =
                self.scheduler.as_deref().map_or(Rates::CONSTANT, |s| Rates::at(s, next.step));
            self.optimizer.check(&gradients, rates)?;
            self.integrity.update(|| self.optimizer.step(&gradients, rates))?;
            (next.step, next.pending_batches, gradients) = (next.step + 1, 0, Gradients::default());
        }
        (self.progress.position, self.progress.pending) = (next, gradients);
        Ok(self.rng.reseed_device(self.params.device(), next.batches)?)
    }

    fn clip(&self, gradients: &mut Gradients, clipping: Clipping) -> Result<f64> {
        for (name, parameter, _) in gradients.iter() {
            if whole_dims(self.params.placement(name), parameter.dims()) != parameter.dims() {
                return Err(invalid(format_args!(
                    "cannot clip: this rank has only a slice of `{name}`, and so only part of the \
                     norm; leave out `with_clipping`, and scale the gradients by the norm over all ranks"
                )));
            }
        }
        gradients.clip(clipping)
    }

    /// Tells the scheduler a metric, as [`Plateau`](crate::Plateau) needs.
    pub fn observe(&mut self, metric: f64) {
        self.scheduler.iter_mut().for_each(|scheduler| scheduler.observe(metric));
    }

    /// How many updates have been made.
    pub fn step(&self) -> u64 {
        self.progress.position.step
    }

    /// How many epochs the [sampler](Self::with_sampler) has handed out whole. 0 without one.
    pub fn epoch(&self) -> u64 {
        self.sampler.as_ref().map_or(0, Sampler::epoch)
    }

    /// The last batch's loss. It is saved, so a resumed run knows it too.
    pub fn loss(&self) -> Option<f64> {
        self.progress.position.loss
    }

    /// The norm before [clipping](Self::with_clipping), at the last update.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.progress.position.gradient_norm
    }

    /// The rates of the next update: `rates().lr(base)` is the one to log.
    pub fn rates(&self) -> Rates<'_> {
        self.scheduler
            .as_deref()
            .map_or(Rates::CONSTANT, |scheduler| Rates::at(scheduler, self.step()))
    }

    /// The parameters.
    pub fn params(&self) -> &Params {
        &self.params
    }

    /// The optimizer.
    pub fn optimizer(&self) -> &O {
        &self.optimizer
    }

    /// The source of random streams.
    pub fn rng(&self) -> &Rng {
        &self.rng
    }

    /// The sampler.
    pub fn sampler(&self) -> Option<&Sampler> {
        self.sampler.as_ref()
    }
}

impl<O: Optimizer> Stateful for TrainingState<O> {
    fn state(&self) -> rekindle_state::Result<State> {
        let mut state = State::new()
            .guarded_by(&self.integrity)
            .step(self.step())
            .component(MODEL, &self.params)
            .component("optimizer", &self.optimizer)
            .component("rng", &self.rng)
            .component("loop", &self.progress);
        state = self.scheduler.iter().fold(state, |state, part| state.component("scheduler", part));
        state = self.sampler.iter().fold(state, |state, part| state.component("sampler", part));
        Ok(self.config.iter().fold(state, |state, part| state.component("config", part)))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        restored.component("optimizer", &mut self.optimizer)?;
        restored.component("rng", &mut self.rng)?;
        restored.component("loop", &mut self.progress)?;
        self.scheduler.iter_mut().try_for_each(|part| restored.component("scheduler", part))?;
        self.sampler.iter_mut().try_for_each(|part| restored.component("sampler", part))?;
        self.rng.reseed_device(self.params.device(), self.progress.position.batches)
    }

    fn current_step(&self) -> rekindle_state::Result<u64> {
        Ok(self.step())
    }
}

impl Stateful for Loop {
    fn state(&self) -> rekindle_state::Result<State> {
        // Each rank has its own loss, and its own gradients until they are averaged.
        let state = State::new()
            .private()
            .settings(&self.settings)
            .value(&self.position)
            .variable_names(self.params.device());
        Ok(self
            .pending
            .iter()
            .fold(state, |state, (name, _, sum)| state.variable_tensor(name, sum, Role::Trainable)))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        self.position = restored.value()?;
        self.pending = Gradients::default();
        let trainable = self.params.trainable();
        for (name, sum) in restored.tensors() {
            // After a partial restore, a parameter may be gone.
            let Some(parameter) = trainable.get(name) else { continue };
            let inserted = self.pending.insert(name, parameter, sum);
            inserted.map_err(|error| {
                rekindle_state::Error::invalid("a pending gradient does not fit:", error)
            })?;
        }
        Ok(())
    }
}

impl<O> fmt::Debug for TrainingState<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrainingState")
            .field("settings", &self.progress.settings)
            .field("position", &self.progress.position)
            .field("sampler", &self.sampler)
            .finish_non_exhaustive()
    }
}
