//! The loop's batches, from a loader.

use std::ops::Range;

use rekindle_data::Loader;

use super::{TrainingState, batch_source::BatchSource};
use crate::{Optimizer, Result, error::invalid};

impl<O: Optimizer> TrainingState<O> {
    /// Sets the source of [`next_batch`](Self::next_batch), which is saved as the component `data`.
    /// A state has a loader or a [sampler](Self::with_sampler), and not both.
    ///
    /// # Example
    ///
    /// ```
    /// use rekindle_train::candle_core::{Device, Module};
    /// use rekindle_train::data::{Loader, from_fn};
    /// use rekindle_train::{Params, Rng, Sgd, SgdConfig, TrainingState, candle_nn};
    ///
    /// let params = Params::seeded(7, &Device::Cpu);
    /// let model = candle_nn::linear(1, 1, params.builder())?;
    /// let optimizer = Sgd::new(&params, SgdConfig::new(0.1))?;
    /// let points = from_fn(100, |index, _| Ok(vec![index as f32 / 100.]));
    /// let data = Loader::new(points).batch(10).shuffled(7).prefetch(4);
    /// let mut state = TrainingState::new(params, optimizer, Rng::seeded(7)).with_data(data);
    ///
    /// while state.epoch() < 2 {
    ///     let inputs = state.next_batch()?;
    ///     state.backward_step(&candle_nn::loss::mse(&model.forward(&inputs)?, &inputs)?)?;
    /// }
    /// assert_eq!(state.step(), 20);
    /// # Ok::<(), rekindle_train::Error>(())
    /// ```
    #[must_use]
    pub fn with_data<B>(self, mut data: Loader<B>) -> TrainingState<O, B> {
        if let Some(rank) = self.rank() {
            data = data.for_rank(rank.index(), rank.world_size());
        }
        TrainingState {
            params: self.params,
            optimizer: self.optimizer,
            rng: self.rng,
            scheduler: self.scheduler,
            batches: self.batches.with_loader(data),
            config: self.config,
            ema: self.ema,
            progress: self.progress,
            non_finite: self.non_finite,
            gradient_checks: self.gradient_checks,
            job: self.job,
            samples_taken: None,
            bookmark: None,
            buffers: self.buffers,
            metrics: self.metrics,
            integrity: self.integrity,
        }
    }
}

impl<O: Optimizer, B> TrainingState<O, B> {
    /// The loader's next batch. Until the next step it does not count as trained on, so a run that
    /// is saved before then gets it again.
    ///
    /// If the loader passes over [skipped](Self::skip_batches) batches, that is noted as the event
    /// `skipped`.
    ///
    /// # Errors
    ///
    /// If there is no [loader](TrainingState::with_data), or the state is unusable, and as
    /// [`Loader::next_batch`]. If an [observer](rekindle_state::Metrics::observe) fails, the batch
    /// has already been taken.
    pub fn next_batch(&mut self) -> Result<B>
    where
        B: Send + 'static,
    {
        self.set_bookmark();
        let data = self.usable_data()?;
        let first = data.batches();
        let batch = data.next_batch()?;
        let skipped = first..data.batches() - 1;
        let batch_size = data.batch_size();
        self.samples_taken = self.rank().map(|rank| rank.share(batch_size).len());
        if !skipped.is_empty() {
            let step = self.step();
            let text = format!("batches {skipped:?} are skipped, as the program asked");
            tracing::info!("after step {step}, {text}");
            self.metrics.note(step, "skipped", text)?;
        }
        Ok(batch)
    }

    /// Leaves out these batches of the loader, from now on and after any resume.
    ///
    /// # Errors
    ///
    /// If there is no [loader](TrainingState::with_data), or the state is unusable, and as
    /// [`Loader::skip_batches`].
    pub fn skip_batches(&mut self, batches: Range<u64>) -> Result<()> {
        Ok(self.usable_data()?.skip_batches(batches)?)
    }

    /// The loader.
    pub fn data(&self) -> Option<&Loader<B>> {
        match &self.batches {
            BatchSource::Loader(loader) => Some(loader),
            _ => None,
        }
    }

    /// The number of the batch that is being trained on. A loader's numbers count what it skips.
    pub(super) fn current_batch(&self) -> u64 {
        let last_taken = self.data().and_then(|data| data.batches().checked_sub(1));
        last_taken.unwrap_or(self.progress.position.batches)
    }

    fn usable_data(&mut self) -> Result<&mut Loader<B>> {
        self.integrity.check()?;
        self.batches.check()?;
        match &mut self.batches {
            BatchSource::Loader(loader) => Ok(loader),
            _ => Err(invalid("there is no loader; add one with `with_data`")),
        }
    }
}
