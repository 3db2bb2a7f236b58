//! Takes over a store and restores its head, in an order that harms no healthy run.

use rekindle_state::{
    RestoreOptions, RestoreReport, Stateful,
    raw::{Live, Plan},
};

use crate::{
    CheckpointInfo, Error, ErrorKind, Result,
    format::Id,
    load::{Stored, expired},
    log::{History, Kind, Log},
    storage::Storage,
    store::chase,
    threads::Task,
    writer::other_experiment,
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

#[derive(Clone)]
pub struct Resume {
    pub storage: Storage,
    pub experiment: String,
    pub options: RestoreOptions,
    pub may_fall_back: bool,
    pub skipped: Vec<(Id, CheckpointInfo, Error)>,
}

/// A checkpoint that fits the live state.
type Fitting = (Stored, Plan);

impl Resume {
    /// Returns a log that ends with our claim, and what was restored.
    pub async fn run(
        mut self,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<(Log, Option<(Stored, Resumed)>)> {
        let mut held = None;
        loop {
            let live = Live::of(state)?;
            let claim = move || {
                let claimed = chase(|| self.claim(&live, held))?;
                Ok((self, live, claimed))
            };
            let (resume, live, (log, fitting)) = Task::spawn(claim).await?;
            self = resume;
            held = Some(log.history().last.epoch);
            let Some((stored, plan)) = fitting else {
                return Ok(live.check_usable().map(|()| (log, None))?);
            };
            match stored.carry_out(plan, state).await {
                Ok(report) => {
                    let checkpoint = CheckpointInfo::new(&stored.entry);
                    let skipped =
                        self.skipped.into_iter().map(|(_, info, error)| (info, error)).collect();
                    return Ok((log, Some((stored, Resumed { checkpoint, report, skipped }))));
                }
                Err(error) => self.skip(&stored.entry, error)?,
            }
        }
    }

    /// `held` is the epoch of an earlier claim of ours, whose checkpoint proved damaged.
    fn claim(&mut self, live: &Live, held: Option<u64>) -> Result<(Log, Option<Fitting>)> {
        Log::prepare(&self.storage)?;
        let mut log = Log::read(&self.storage)?;
        let storage = self.storage.clone();
        // A misconfigured job must not fence a healthy one, so the check comes first.
        let mut checked: Option<(u64, Option<Fitting>)> = None;
        log.append(|history| {
            if let Some(epoch) = held {
                crate::writer::require_epoch(&storage, epoch, history)?;
            }
            // One writer's checkpoints fit alike. Checking each might never catch up with it.
            let is_checked = checked.as_ref().is_some_and(|(epoch, fitting)| {
                *epoch == history.last.epoch && fitting.is_some() && self.skipped.is_empty()
            });
            if !is_checked {
                checked = Some((history.last.epoch, self.choose(history, live)?));
            }
            let mut record = history.draft(Kind::Claim);
            record.experiment = self.experiment.clone();
            if let Some((_, Some((stored, _)))) =
                checked.as_ref().filter(|_| !self.skipped.is_empty())
            {
                let id = stored.entry.id;
                record.kind = Kind::Rollback;
                record.head = Some(history.find(id).ok_or_else(|| expired(id))?.clone());
                record.damaged = self.skipped.iter().map(|(id, ..)| *id).collect();
            }
            Ok(record)
        })?;
        let head = log.history().head().map(|head| head.id);
        let fitting = match checked.and_then(|(_, fitting)| fitting) {
            Some(fitting) if Some(fitting.0.entry.id) != head => {
                let fitting = self.choose(log.history(), live)?;
                if fitting.as_ref().map(|(stored, _)| stored.entry.id) != head {
                    return self.claim(live, Some(log.history().last.epoch));
                }
                fitting
            }
            fitting => fitting,
        };
        Ok((log, fitting))
    }

    /// The head or, if that is allowed, the newest checkpoint before it that is not damaged.
    fn choose(&mut self, history: &History, live: &Live) -> Result<Option<Fitting>> {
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
            if self.skipped.iter().any(|(id, ..)| *id == entry.id) {
                continue;
            }
            let fit = |stored: Stored| {
                stored.plan(live, &self.options, other.clone()).map(|plan| (stored, plan))
            };
            match Stored::open(&self.storage, entry).and_then(fit) {
                Ok(fitting) => return Ok(Some(fitting)),
                Err(error) => self.skip(entry, error)?,
            }
        }
        let (.., first) = self.skipped.first().expect("the head was skipped").clone();
        Err(first.advise("no older checkpoint is sound either"))
    }

    fn skip(&mut self, entry: &crate::log::Entry, error: Error) -> Result<()> {
        match error.kind() {
            ErrorKind::Corrupt if self.may_fall_back => {
                tracing::warn!("falling back past step {}: {error}", entry.id.step);
                self.skipped.push((entry.id, CheckpointInfo::new(entry), error));
                Ok(())
            }
            ErrorKind::Corrupt => Err(error.advise(
                "put the file back from a copy, or go on from an older checkpoint with `rekindle \
                 rollback` or `fall_back_on_damage`",
            )),
            _ => Err(error),
        }
    }
}
