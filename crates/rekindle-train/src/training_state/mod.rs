mod batch_source;
mod bookmark;
mod checked_step;
mod data;
mod imported;
mod non_finite;
mod progress;
mod ranks;
mod step;

use std::fmt;

use batch_source::BatchSource;
use bookmark::Bookmark;
use checked_step::GradientChecks;
pub use non_finite::NonFinite;
use progress::Progress;
use rekindle_runtime::warn;
use rekindle_state::{Integrity, MODEL, Metrics, Restored, Rng, Settings, State, Stateful};
use serde::Serialize;

use crate::{
    Clipping, Ema, Error, Optimizer, Params, Rates, Result, Sampler, Scheduler,
    buffers::BufferBackup, error::invalid, job::Job,
};

/// Everything that a usual training loop has to remember, and the step that moves it on.
///
/// It is saved as the components `model`, `optimizer`, `rng` and `loop`, and if they are given,
/// `scheduler`, `sampler` or `data`, `ema` and `config`. To add your own, use
/// [`Components::extending`](rekindle_state::Components::extending).
///
/// After each update it records the [metrics](Metrics) `loss`, `lr` and, if it clips,
/// `gradient_norm`. The first update is step 1.
///
/// `B` is the type of a batch, once it has [data](Self::with_data).
///
/// # Example
///
/// ```
/// use rekindle_train::candle_core::{DType, Device, Module, Tensor};
/// use rekindle_train::{AdamConfig, AdamW, Clipping, Params, Rng, TrainingState, candle_nn};
///
/// let params = Params::seeded(7, &Device::Cpu);
/// let model = candle_nn::linear(2, 1, params.builder())?;
/// let optimizer = AdamW::new(&params, AdamConfig::new(1e-3))?;
/// let mut state = TrainingState::new(params, optimizer, Rng::seeded(7))
///     .with_clipping(Clipping::L2(1.))
///     .with_accumulation(2);
///
/// let inputs = Tensor::ones((8, 2), DType::F32, &Device::Cpu)?;
/// for _batch in 0..6 {
///     state.train_step(|| model.forward(&inputs)?.sqr()?.mean_all())?;
/// }
/// assert_eq!(state.step(), 3); // one update for every two batches
/// # Ok::<(), rekindle_train::Error>(())
/// ```
pub struct TrainingState<O, B = ()> {
    params: Params,
    optimizer: O,
    rng: Rng,
    scheduler: Option<Box<dyn Scheduler + Send + Sync>>,
    batches: BatchSource<B>,
    config: Option<Box<dyn Stateful + Send + Sync>>,
    ema: Option<Ema>,
    progress: Progress,
    non_finite: NonFinite,
    gradient_checks: GradientChecks,
    job: Option<Job>,
    /// How many samples this rank's share of the last batch has, if the state handed that out.
    samples_taken: Option<usize>,
    /// Where the data stood before the batches that have been handed out and not trained on.
    bookmark: Option<Bookmark>,
    /// As they were before this batch's forward pass.
    buffers: BufferBackup,
    metrics: Metrics,
    integrity: Integrity,
}

impl<O: Optimizer> TrainingState<O> {
    /// At step 0. `rng` is the one that the model's dropout and the data's noise draw from.
    pub fn new(params: Params, optimizer: O, rng: Rng) -> Self {
        let mut state = Self {
            progress: Progress::new(params.clone()),
            params,
            optimizer,
            rng,
            scheduler: None,
            batches: BatchSource::None,
            config: None,
            ema: None,
            non_finite: NonFinite::default(),
            gradient_checks: GradientChecks::default(),
            job: None,
            samples_taken: None,
            bookmark: None,
            buffers: BufferBackup::default(),
            metrics: Metrics::new(),
            integrity: Integrity::new(),
        };
        if let Err(error) = state.prepare_for_batch() {
            // The first step tries again, and returns the error.
            warn(format_args!("cannot prepare the device: {error}"));
        }
        state
    }
}

impl<O: Optimizer, B> TrainingState<O, B> {
    /// Schedules the optimizer's learning rate and momentum.
    #[must_use]
    pub fn with_scheduler(self, scheduler: impl Scheduler + Send + Sync + 'static) -> Self {
        Self { scheduler: Some(Box::new(scheduler)), ..self }
    }

    /// Sets the source of [`next_indices`](Self::next_indices). A state has a sampler or a
    /// [loader](TrainingState::with_data), and not both.
    #[must_use]
    pub fn with_sampler(self, sampler: Sampler) -> Self {
        Self { batches: self.batches.with_sampler(sampler), bookmark: None, ..self }
    }

    /// Records the run's configuration. A resume with another is refused, by the field's name.
    #[must_use]
    pub fn with_config<C: Serialize + Clone + Send + Sync + 'static>(self, config: &C) -> Self {
        Self { config: Some(Box::new(Settings(config.clone()))), ..self }
    }

    /// Clips the gradients before each update. With [sliced or private](Params::place) parameters, the
    /// norm needs [`with_collectives`](Self::with_collectives).
    #[must_use]
    pub fn with_clipping(mut self, clipping: Clipping) -> Self {
        self.progress.settings.clipping = Some(clipping);
        self
    }

    /// Updates once for this many batches, with the mean of their gradients. A save in between
    /// holds the gradients so far. If batches differ in size, [weigh](Self::train_step_weighted) them.
    #[must_use]
    pub fn with_accumulation(mut self, batches: u64) -> Self {
        self.progress.settings.accumulation = batches;
        self
    }

    /// Says what becomes of a batch whose loss or gradient is not finite. By default it is refused.
    #[must_use]
    pub fn with_non_finite(self, non_finite: NonFinite) -> Self {
        Self { non_finite, ..self }
    }

    /// Keeps a moving average of the weights, which each update moves on.
    #[must_use]
    pub fn with_ema(self, ema: Ema) -> Self {
        Self { ema: Some(ema), ..self }
    }

    /// The sample indices of the next batch. Until the next step they do not count as trained on, so
    /// a run that is saved before then gets them again. Do not queue them ahead: see [`Sampler`].
    ///
    /// # Errors
    ///
    /// If there is no [sampler](Self::with_sampler), the state is unusable, or a batch is
    /// smaller than the number of ranks.
    pub fn next_indices(&mut self) -> Result<Vec<usize>> {
        self.integrity.check()?;
        self.batches.check()?;
        self.set_bookmark();
        let rank = self.rank();
        let BatchSource::Sampler(sampler) = &mut self.batches else {
            return Err(invalid(
                "there is no sampler to take indices from; add one with `with_sampler`",
            ));
        };
        if let Some(rank) = rank {
            *sampler = sampler.clone().for_rank(rank.index(), rank.world_size())?;
        }
        let indices = sampler.next_indices();
        self.samples_taken = Some(indices.len());
        Ok(indices)
    }

    /// Runs `work` with the model in evaluation mode: [`Rng::evaluate`] on the state's generator.
    pub fn evaluate<R>(&self, work: impl FnOnce() -> R) -> R {
        self.rng.evaluate(work)
    }

    /// Tells the scheduler a metric, as [`Plateau`](crate::Plateau) needs.
    pub fn observe(&mut self, metric: f64) {
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.observe(metric);
        }
    }

    /// Records a number of your own, such as the validation loss, at the present step. Do so before
    /// that step is saved.
    ///
    /// # Errors
    ///
    /// As [`Metrics::record`].
    pub fn record(&self, name: &str, value: impl Into<f64>) -> Result<()> {
        Ok(self.metrics.record(self.step(), name, value)?)
    }

    /// Where the run's curves and events go.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// How many updates have been made.
    pub fn step(&self) -> u64 {
        self.progress.position.step
    }

    /// How many epochs the [loader](TrainingState::with_data) or the [sampler](Self::with_sampler)
    /// has handed out whole. 0 with neither.
    pub fn epoch(&self) -> u64 {
        self.batches.epoch()
    }

    /// The last batch's loss. It is saved, so a resumed run knows it too.
    pub fn loss(&self) -> Option<f64> {
        self.progress.position.loss
    }

    /// The weighted mean loss of all the batches in the last update. Without
    /// [accumulation](Self::with_accumulation), that is [`loss`](Self::loss).
    pub fn update_loss(&self) -> Option<f64> {
        if self.progress.settings.accumulation == 1 {
            self.loss()
        } else {
            self.progress.position.update_loss
        }
    }

    /// How many batches have been [skipped for not being finite](NonFinite::Skip).
    pub fn skipped_batches(&self) -> u64 {
        self.progress.position.skipped
    }

    /// The norm before [clipping](Self::with_clipping), at the last update.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.progress.position.gradient_norm
    }

    /// The schedule at the next update: `rates().lr(base)` is the learning rate to log.
    pub fn rates(&self) -> Rates<'_> {
        match &self.scheduler {
            Some(scheduler) => Rates::at(scheduler.as_ref(), self.step()),
            None => Rates::CONSTANT,
        }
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
        match &self.batches {
            BatchSource::Sampler(sampler) => Some(sampler),
            _ => None,
        }
    }

    /// The moving average of the weights.
    pub fn ema(&self) -> Option<&Ema> {
        self.ema.as_ref()
    }

    /// Comes before a batch is handed out.
    fn set_bookmark(&mut self) {
        if self.bookmark.is_none() {
            self.bookmark = Some(Bookmark::new(&self.batches, &self.rng));
        }
    }

    /// Adds the random streams and the source of batches, as of the last batch that was trained on.
    fn describe_positions(&self, state: State) -> State {
        let bookmark = match &self.bookmark {
            Some(bookmark) => bookmark,
            None => &Bookmark::new(&self.batches, &self.rng),
        };
        bookmark.describe(state, &self.batches, &self.rng)
    }

    fn restore_positions(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        // A restore of the weights alone must not take back the batch that the loop holds.
        if self.bookmark.is_some() && !restored.has_stored_value("loop") {
            return Ok(());
        }
        self.bookmark = None;
        restored.component("rng", &mut self.rng)?;
        self.batches.restore(restored)
    }
}

impl<O: Optimizer, B> Stateful for TrainingState<O, B> {
    fn state(&self) -> rekindle_state::Result<State> {
        self.batches.check()?;
        let mut state = State::new()
            .guarded_by(&self.integrity)
            .step(self.step())
            .metrics(&self.metrics)
            .component(MODEL, &self.params)
            .component("optimizer", &self.optimizer)
            .component("loop", &self.progress);
        if let Some(scheduler) = &self.scheduler {
            state = state.component("scheduler", scheduler);
        }
        state = self.describe_positions(state);
        if let Some(ema) = &self.ema {
            state = state.component("ema", ema);
        }
        if let Some(config) = &self.config {
            state = state.component("config", config);
        }
        Ok(state)
    }

    fn restore(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        // The model has been filled in place, and the configuration is only compared.
        restored.component("optimizer", &mut self.optimizer)?;
        restored.component("loop", &mut self.progress)?;
        if let Some(scheduler) = &mut self.scheduler {
            restored.component("scheduler", scheduler)?;
        }
        self.restore_positions(restored)?;
        if let Some(ema) = &mut self.ema {
            restored.component("ema", ema)?;
        }
        self.prepare_for_batch().map_err(|error| match error {
            Error::State(error) => error,
            error => candle_core::Error::from(error).into(),
        })
    }

    fn current_step(&self) -> rekindle_state::Result<u64> {
        Ok(self.step())
    }
}

impl<O: Optimizer, B> fmt::Debug for TrainingState<O, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrainingState")
            .field("settings", &self.progress.settings)
            .field("position", &self.progress.position)
            .field("sampler", &self.sampler())
            .field("data", &self.data())
            .finish_non_exhaustive()
    }
}
