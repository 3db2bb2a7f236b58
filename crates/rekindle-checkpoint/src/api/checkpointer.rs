use std::{fmt, path::Path, time::Duration};

use rekindle_runtime::StopSignal;
use rekindle_state::{RestoreOptions, Stateful};

use crate::{
    CheckpointInfo, Keep, RankedRun, Ranks, Result, Run, Store,
    session::{Config, Driver, OnCommit, Solo, Tolerance, Triggers},
};

/// Says when to save and what to keep, and then [resumes](Self::resume) or starts a [`Run`].
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Store, Value};
///
/// let store = Store::memory();
/// let mut cursor = Value(0);
/// let mut run = Checkpointer::new(&store, "demo").keep_last(3).resume(&mut cursor)?;
/// assert!(run.resumed().is_none());
/// *cursor = 42;
/// run.finish(&cursor)?;
///
/// // After a restart, the same call restores the state.
/// let mut cursor = Value(0);
/// let run = Checkpointer::new(&store, "demo").keep_last(3).resume(&mut cursor)?;
/// assert!(run.resumed().is_some());
/// assert_eq!(*cursor, 42);
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
#[must_use]
pub struct Checkpointer {
    config: Config,
    on_commit: Vec<OnCommit>,
}

impl Checkpointer {
    /// For the store at `location`; see [`Store::open`].
    ///
    /// # Errors
    ///
    /// As [`Store::open`].
    pub fn open(location: impl AsRef<Path>, experiment: impl Into<String>) -> Result<Self> {
        Ok(Self::new(&Store::open(location)?, experiment))
    }

    /// For this store. A store belongs to the first `experiment` that writes to it, and refuses
    /// any other.
    pub fn new(store: &Store, experiment: impl Into<String>) -> Self {
        let config = Config {
            storage: store.storage.clone(),
            experiment: experiment.into(),
            restore: RestoreOptions::new(),
            may_fall_back: false,
            triggers: Triggers::default(),
            keep: Vec::new(),
            allow_non_finite: false,
            snapshot_limits: rekindle_device::Limits::default(),
            tolerance: Tolerance::default(),
        };
        Self { config, on_commit: Vec::new() }
    }

    /// Makes a save [due](Run::save_if_due) whenever the step reaches or passes a multiple of this.
    pub fn every_steps(mut self, steps: u64) -> Self {
        self.config.triggers.steps = Some(steps);
        self
    }

    /// Makes a save [due](Run::save_if_due) when this long has passed since the last one began.
    pub fn every(mut self, interval: Duration) -> Self {
        self.config.triggers.interval = Some(interval);
        self
    }

    /// Makes a save [due](Run::save_if_due) when a stop is requested.
    pub fn on_stop(mut self, stop: &StopSignal) -> Self {
        self.config.triggers.stop = Some(stop.clone());
        self
    }

    /// Sets how long training goes on while the store is unreachable. The default is an hour. With
    /// [`Duration::ZERO`], a save fails after about two minutes of retries, or at once on a directory.
    ///
    /// The save in flight is retried until the store is back. Meanwhile no other is
    /// [due](Run::save_if_due), and the one that was missed follows at once. Calls that wait for a
    /// save go on waiting. Past `limit` they fail with
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown). A full disk or a refused key is no
    /// outage, and fails at once.
    pub fn tolerate_outages(mut self, limit: Duration) -> Self {
        self.config.tolerance.limit = limit;
        self
    }

    /// After a [stop request](Self::on_stop), or when the run is dropped, gives up on a store that
    /// stays unreachable for this long. The default is 20 seconds. A slow save is not cut short as
    /// long as its requests keep finishing.
    pub fn stop_deadline(mut self, deadline: Duration) -> Self {
        self.config.tolerance.after_stop = deadline;
        self
    }

    /// Short for `keep(Keep::Last(count))`.
    pub fn keep_last(self, count: usize) -> Self {
        self.keep(Keep::Last(count))
    }

    /// Adds a rule for what to keep. With none, everything is kept. No rule drops what the rules of an
    /// earlier start have kept; see [`Keep`].
    pub fn keep(mut self, rule: Keep) -> Self {
        self.config.keep.push(rule);
        self
    }

    /// Has `report` called as soon as each checkpoint is committed, on the thread that saved it.
    pub fn on_commit(mut self, report: impl FnMut(&CheckpointInfo) + Send + 'static) -> Self {
        self.on_commit.push(Box::new(report));
        self
    }

    /// Lets a setting, such as `optimizer.lr`, or all the settings below one, such as `config`,
    /// differ from the checkpoint's. The program's value wins, and the next checkpoint records
    /// the change.
    pub fn allow_change(mut self, setting: impl Into<String>) -> Self {
        self.config.restore = self.config.restore.allow_change(setting);
        self
    }

    /// Lets the program add or remove components and tensors since the checkpoint. What it has
    /// added keeps its value; [`Resumed::report`](crate::Resumed::report) lists both.
    pub fn allow_partial(mut self) -> Self {
        self.config.restore = self.config.restore.allow_partial();
        self
    }

    /// Caps the bytes that a background save takes on each CUDA device, for as long as they need to
    /// reach the host. The optimizer waits for what does not fit. A tensor that is not contiguous
    /// is first copied on its GPU, outside this cap.
    ///
    /// With or without a cap, it leaves the most that the process has held so far, and a twentieth of
    /// the device. Set one if a later step may need more, or if other programs share the GPU.
    pub fn max_gpu_memory(mut self, bytes: usize) -> Self {
        self.config.snapshot_limits.on_gpu = bytes;
        self
    }

    /// Caps how much of a background save's copy on the host is pinned, for CUDA to write at full
    /// speed. By default all that comes from a GPU is, from the first save until the run is dropped.
    pub fn max_pinned_memory(mut self, bytes: usize) -> Self {
        self.config.snapshot_limits.pinned = bytes;
        self
    }

    /// Saves weights and optimizer state even if they hold NaNs or infinities.
    pub fn allow_non_finite(mut self) -> Self {
        self.config.allow_non_finite = true;
        self
    }

    /// If the head is damaged, resumes from the newest checkpoint that is not, and says so in
    /// [`Resumed::skipped`](crate::Resumed::skipped). By default that is an error.
    pub fn fall_back_on_damage(mut self) -> Self {
        self.config.may_fall_back = true;
        self
    }

    /// Takes over the store, and restores its head into `state` if it has one.
    ///
    /// Any earlier writer is fenced, but only once the checkpoint is known to fit `state`. See
    /// [`Checkpoint::restore`](crate::Checkpoint::restore) for what a failure leaves.
    ///
    /// # Errors
    ///
    /// - [`Mismatch`](crate::ErrorKind::Mismatch) if the head does not fit `state`, or the store is
    ///   another experiment's.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the experiment's name, a rule,
    ///   `every_steps` or part of `state` cannot be used.
    /// - [`Corrupt`](crate::ErrorKind::Corrupt) if the head is damaged, and there is no [falling
    ///   back](Self::fall_back_on_damage).
    /// - [`Fenced`](crate::ErrorKind::Fenced) if another writer takes over meanwhile, and
    ///   [`Expired`](crate::ErrorKind::Expired) if one keeps dropping the head before it can be
    ///   checked.
    /// - [`Unusable`](crate::ErrorKind::Unusable) if an earlier failure has left part of `state`
    ///   half written, and this does not restore that part.
    /// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if the store fails while the claim is
    ///   written.
    /// - The errors of [`Store::head`], except that a missing directory is created.
    pub fn resume(self, state: &mut (impl Stateful + ?Sized)) -> Result<Run> {
        pollster::block_on(self.resume_async(state))
    }

    /// [`resume`](Self::resume), without blocking.
    ///
    /// # Errors
    ///
    /// As [`resume`](Self::resume).
    pub async fn resume_async(self, state: &mut (impl Stateful + ?Sized)) -> Result<Run> {
        let driver = Driver::resume(Solo, self.config, self.on_commit, state).await?;
        Ok(Run { driver })
    }

    /// [`resume`](Self::resume), for one process of several. Every rank calls it, with the same
    /// store, and all succeed or all fail. The checkpoint may be from any number of ranks.
    ///
    /// # Errors
    ///
    /// Those of [`resume`](Self::resume), on every rank, and:
    ///
    /// - [`Drifted`](crate::ErrorKind::Drifted) if the ranks differ in their experiment, or in
    ///   whether they tolerate outages.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if they do not share one store.
    /// - [`RankLost`](crate::ErrorKind::RankLost) if the all-gather fails, or the ranks make
    ///   different calls.
    pub fn resume_with_ranks<'a>(
        self,
        ranks: Ranks<'a>,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<RankedRun<'a>> {
        pollster::block_on(self.resume_with_ranks_async(ranks, state))
    }

    /// [`resume_with_ranks`](Self::resume_with_ranks), blocking only in the all-gather.
    ///
    /// # Errors
    ///
    /// As [`resume_with_ranks`](Self::resume_with_ranks).
    pub async fn resume_with_ranks_async<'a>(
        self,
        ranks: Ranks<'a>,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<RankedRun<'a>> {
        let driver = Driver::resume(ranks, self.config, self.on_commit, state).await?;
        Ok(Run { driver })
    }
}

impl fmt::Debug for Checkpointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpointer")
            .field("store", &self.config.storage)
            .field("experiment", &self.config.experiment)
            .field("triggers", &self.config.triggers)
            .field("keep", &self.config.keep)
            .finish_non_exhaustive()
    }
}
