//! Takes over a store and restores its head, in an order that harms no healthy run.

use std::sync::Arc;

use rekindle_runtime::Rank;
use rekindle_state::{Difference, RestoreOptions, RestoreReport, Stateful, raw::Live};

use crate::{
    CheckpointInfo, Error, ErrorKind, Result,
    fit::Fit,
    format::Id,
    load::{CloseOnDrop, Gate, Stored, expired},
    log::{Entry, History, Kind, Log, Record},
    storage::Storage,
    store::chase,
    threads::Task,
    writer::{fenced, other_experiment, require_epoch},
};

/// What a run was resumed from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resumed {
    /// The checkpoint.
    pub checkpoint: CheckpointInfo,
    /// What was restored, and which settings have changed.
    pub report: RestoreReport,
    /// The newer checkpoints that were [passed over](crate::Checkpointer::fall_back_on_damage),
    /// newest first, each with its damage.
    pub skipped: Vec<(CheckpointInfo, Error)>,
}

pub struct Resume {
    pub storage: Storage,
    pub experiment: String,
    pub rank: Rank,
    pub options: RestoreOptions,
    pub may_fall_back: bool,
    pub skipped: Vec<(Arc<Entry>, Error)>,
}

impl Resume {
    /// Returns a log that ends with our claim, and what was restored.
    pub async fn run(
        self,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<(Log, Option<(Stored, Resumed)>)> {
        let (live, gate) = (Live::of(state)?, Gate::default());
        // A claim that nobody waits for any more would fence the caller's next try.
        let _close = CloseOnDrop(gate.clone());
        let (mut resume, (mut log, mut fitting)) =
            self.off_thread(move |resume| chase(|| resume.claim(&live, &gate))).await?;
        let (stored, report) = loop {
            let Some(fit) = fitting else {
                return Ok(Live::of(state)?.check_usable().map(|()| (log, None))?);
            };
            let stored = fit.stored.clone();
            match fit.carry_out(state).await {
                Ok(report) => break (stored, report),
                Err(error) => resume.pass_over(&log, &stored.entry, error)?,
            }
            let (live, history) = (Live::of(state)?, log.history().clone());
            (resume, fitting) =
                resume.off_thread(move |resume| resume.choose(&history, &live)).await?;
        };
        // Only now is the history changed: damage may lie in a shard that all checkpoints share.
        if !resume.skipped.is_empty() {
            let sound = stored.entry.id;
            (resume, log) = resume
                .off_thread(move |resume| resume.roll_back(&mut log, sound).map(|()| log))
                .await?;
        }
        let resumed = resume.resumed(&stored.entry, report);
        Ok((log, Some((stored, resumed))))
    }

    pub fn resumed(&self, entry: &Entry, report: RestoreReport) -> Resumed {
        let skipped =
            self.skipped.iter().map(|(entry, error)| (CheckpointInfo::new(entry), error.clone()));
        Resumed { checkpoint: CheckpointInfo::new(entry), report, skipped: skipped.collect() }
    }

    /// Whether a checkpoint fits this rank.
    pub fn fit(&self, entry: &Arc<Entry>, live: &Live, known: Option<Difference>) -> Result<Fit> {
        Fit::new(&Stored::open(&self.storage, entry)?, self.rank, live, &self.options, known)
    }

    /// Fails unless an older checkpoint may be tried, after this one could not be restored.
    pub fn pass_over(&mut self, log: &Log, entry: &Arc<Entry>, error: Error) -> Result<()> {
        // Only a writer's commit can drop the head, and we had claimed the store.
        if error.kind() == ErrorKind::Expired && self.skipped.is_empty() {
            return Err(fenced(&self.storage, log.history().last.epoch));
        }
        self.skip(entry, error)
    }

    async fn off_thread<T: Send + 'static>(
        mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        Task::spawn(move || work(&mut self).map(|result| (self, result))).await
    }

    pub fn claim(&mut self, live: &Live, gate: &Gate) -> Result<(Log, Option<Fit>)> {
        Log::prepare(&self.storage)?;
        let mut log = Log::read(&self.storage)?;
        let head_of = |history: &History| history.head().map(|head| head.id);
        let (mut epoch, mut head, mut fitting) = (None, None, None);
        log.append(|history| {
            // A misconfigured job must not fence a healthy one, so the check comes first. But one
            // writer's checkpoints fit alike, and checking each might never catch up with it.
            if fitting.is_none() || epoch != Some(history.last.epoch) {
                (epoch, head) = (Some(history.last.epoch), head_of(history));
                fitting = self.choose(history, live)?;
            }
            gate.enter().map(|_| Record {
                experiment: self.experiment.clone(),
                ..history.draft(Kind::Claim)
            })
        })?;
        if head != head_of(log.history()) {
            self.skipped.clear();
            fitting = self.choose(log.history(), live).map_err(|error| match error.kind() {
                ErrorKind::Expired => fenced(&self.storage, log.history().last.epoch),
                _ => error,
            })?;
        }
        Ok((log, fitting))
    }

    pub fn roll_back(&self, log: &mut Log, sound: Id) -> Result<()> {
        let epoch = log.history().last.epoch;
        log.append(|history| {
            require_epoch(&self.storage, epoch, history)?;
            let head = Some(history.find(sound).ok_or_else(|| expired(sound))?.clone());
            let damaged = self.skipped.iter().map(|(entry, _)| entry.id).collect();
            Ok(Record { head, damaged, ..history.draft(Kind::Rollback) })
        })
    }

    /// The head or, if that is allowed, the newest checkpoint before it that is not damaged.
    pub fn choose(&mut self, history: &History, live: &Live) -> Result<Option<Fit>> {
        let other = other_experiment(&history.last.experiment, &self.experiment);
        let Some(head) = history.head() else {
            return other.map_or(Ok(None), |other| Err(Error::mismatch(vec![other])));
        };
        // One with a later step was abandoned by a rollback.
        let older = history
            .retained
            .iter()
            .rev()
            .skip(1)
            .filter(|e| !e.damaged && e.id.step <= head.id.step);
        for entry in [head].into_iter().chain(older) {
            if self.skipped.iter().any(|(skipped, _)| skipped.id == entry.id) {
                continue;
            }
            match self.fit(entry, live, other.clone()) {
                Ok(fitting) => return Ok(Some(fitting)),
                Err(error) => self.skip(entry, error)?,
            }
        }
        let (.., first) = self.skipped.first().expect("the head was skipped").clone();
        Err(first.advise("no older checkpoint is sound either"))
    }

    fn skip(&mut self, entry: &Arc<Entry>, error: Error) -> Result<()> {
        match error.kind() {
            ErrorKind::Corrupt if self.may_fall_back => {
                tracing::warn!("falling back past step {}: {error}", entry.id.step);
                self.skipped.push((entry.clone(), error));
                Ok(())
            }
            ErrorKind::Corrupt => Err(error.advise(
                "put the file back from a copy, or go on from an older checkpoint with `rekindle \
                 rollback` or `fall_back_on_damage`",
            )),
            _ => Err(match self.skipped.first() {
                Some((_, damage)) if error.kind() == ErrorKind::Mismatch => {
                    let differences =
                        Vec::from_iter(error.differences().iter().map(ToString::to_string));
                    damage.clone().advise(format_args!(
                        "step {} does not fit: {}",
                        entry.id.step,
                        differences.join("; ")
                    ))
                }
                _ => error,
            }),
        }
    }
}
