use std::{fmt, path::Path, time::Duration};

use rekindle_runtime::{Rank, StopSignal};
use rekindle_state::{RestoreOptions, Stateful, raw::Live};

use crate::{
    CheckpointInfo, Error, Keep, RankedRun, Ranks, Result, Run, Store,
    due::Triggers,
    resume::Resume,
    writer::{Policy, Writer, check_name},
};

/// Says when to save and what to keep, and then [resumes](Self::resume) or starts a [`Run`].
#[must_use]
pub struct Checkpointer {
    resume: Resume,
    triggers: Triggers,
    policy: Policy,
}

impl Checkpointer {
    /// For the store at `location`; see [`Store::open`].
    pub fn open(location: impl AsRef<Path>, experiment: impl Into<String>) -> Result<Self> {
        Ok(Self::new(&Store::open(location)?, experiment))
    }

    /// For this store. A store belongs to the first `experiment` that writes to it, and refuses
    /// any other.
    pub fn new(store: &Store, experiment: impl Into<String>) -> Self {
        let resume = Resume {
            storage: store.storage.clone(),
            experiment: experiment.into(),
            rank: Rank::SOLO,
            options: RestoreOptions::new(),
            may_fall_back: false,
            skipped: Vec::new(),
        };
        Self { resume, triggers: Triggers::default(), policy: Policy::default() }
    }

    /// Makes a save [due](Run::save_if_due) whenever the step reaches or passes a multiple of this.
    pub fn every_steps(mut self, steps: u64) -> Self {
        self.triggers.steps = Some(steps);
        self
    }

    /// Makes a save [due](Run::save_if_due) when this long has passed since the last one began.
    pub fn every(mut self, interval: Duration) -> Self {
        self.triggers.interval = Some(interval);
        self
    }

    /// Makes a save [due](Run::save_if_due) when a stop is requested.
    pub fn on_stop(mut self, stop: &StopSignal) -> Self {
        self.triggers.stop = Some(stop.clone());
        self
    }

    /// Short for `keep(Keep::Last(count))`.
    pub fn keep_last(self, count: usize) -> Self {
        self.keep(Keep::Last(count))
    }

    /// Adds a rule for what to keep. With none, everything is kept.
    pub fn keep(mut self, rule: Keep) -> Self {
        self.policy.keep.push(rule);
        self
    }

    /// Has `report` called as soon as each checkpoint is committed, on the thread that saved it.
    pub fn on_commit(mut self, report: impl FnMut(&CheckpointInfo) + Send + 'static) -> Self {
        self.policy.on_commit.push(Box::new(report));
        self
    }

    /// Lets a setting, such as `optimizer.lr`, or all the settings below one, such as `config`,
    /// differ from the checkpoint's. The program's value wins, and the next checkpoint records
    /// the change.
    pub fn allow_change(mut self, setting: impl Into<String>) -> Self {
        self.resume.options = self.resume.options.allow_change(setting);
        self
    }

    /// Lets the program add or remove components and tensors since the checkpoint. What it has
    /// added keeps its value; [`Resumed::report`](crate::Resumed::report) lists both.
    pub fn allow_partial(mut self) -> Self {
        self.resume.options = self.resume.options.allow_partial();
        self
    }

    /// Saves weights and optimizer state even if they hold NaNs or infinities.
    pub fn allow_non_finite(mut self) -> Self {
        self.policy.allow_non_finite = true;
        self
    }

    /// If the head is damaged, resumes from the newest checkpoint that is not, and says so in
    /// [`Resumed::skipped`](crate::Resumed::skipped). By default that is an error.
    pub fn fall_back_on_damage(mut self) -> Self {
        self.resume.may_fall_back = true;
        self
    }

    /// Takes over the store, and restores its head into `state` if it has one.
    ///
    /// Any earlier writer is fenced, but only once the checkpoint is known to fit `state`. See
    /// [`Checkpoint::restore`](crate::Checkpoint::restore) for what a failure leaves.
    pub fn resume(self, state: &mut (impl Stateful + ?Sized)) -> Result<Run> {
        pollster::block_on(self.resume_async(state))
    }

    /// [`resume`](Self::resume), without blocking.
    pub async fn resume_async(self, state: &mut (impl Stateful + ?Sized)) -> Result<Run> {
        self.validate(state)?;
        let Self { resume, triggers, policy } = self;
        let storage = resume.storage.clone();
        let (log, restored) = resume.run(state).await?;
        let mut writer = Writer::new(&storage, log, policy);
        let resumed = restored.map(|(stored, resumed)| {
            // Tensors that were not read have not been verified.
            writer.sound_head = resumed.report.unused.is_empty().then_some(stored.manifest);
            writer.record_changes(&resumed.report.changed);
            resumed
        });
        Ok(Run::new(writer, triggers.start(state.current_step()?), resumed))
    }

    /// [`resume`](Self::resume), for one process of several. Every rank calls it, with the same
    /// store, and all succeed or all fail. The checkpoint may be from any number of ranks.
    pub fn resume_with_ranks<'a>(
        self,
        mut ranks: Ranks<'a>,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<RankedRun<'a>> {
        let experiments =
            ranks.agree("resume", self.validate(state).map(|()| self.resume.experiment.clone()))?;
        Ranks::require_alike("the experiment", &experiments)?;
        RankedRun::resume(ranks, self.resume, self.triggers, self.policy, state)
    }

    fn validate(&self, state: &(impl Stateful + ?Sized)) -> Result<()> {
        check_name("the experiment's name", &self.resume.experiment)?;
        self.policy.keep.iter().try_for_each(Keep::validate)?;
        if self.triggers.steps == Some(0) {
            return Err(Error::invalid("cannot save every 0 steps; give 1 or more"));
        }
        if self.triggers.steps.is_some() && Live::of(state)?.step.is_none() {
            return Err(Error::invalid(
                "`every_steps` would never save, since this state has no step; add a counter with \
                 `Components::with_step`, or use `State::step`",
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for Checkpointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpointer")
            .field("store", &self.resume.storage)
            .field("experiment", &self.resume.experiment)
            .field("triggers", &self.triggers)
            .field("keep", &self.policy.keep)
            .finish_non_exhaustive()
    }
}
