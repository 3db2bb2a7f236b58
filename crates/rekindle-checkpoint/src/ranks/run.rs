use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::FutureExt;
use rekindle_state::Stateful;
use serde::{Deserialize, Serialize};

use super::{
    Ranks, lost,
    member::{Duty, Member, Ticket},
    resume::{Joined, join},
};
use crate::{
    CheckpointInfo, Error, Result, Resumed, SaveOptions,
    background::{Background, Saved, conclude},
    due::{Due, Triggers},
    resume::Resume,
    save::Capture,
    writer::{Policy, Writer},
};

/// A [`Run`](crate::Run) that several processes share, from
/// [`Checkpointer::resume_with_ranks`](crate::Checkpointer::resume_with_ranks).
///
/// Every rank makes the same calls in the same order, and gets the same answers. Rank 0's rules
/// for what to keep, and its label and metrics, are the ones that count. End with
/// [`finish`](Self::finish): a run that is dropped does not wait for other ranks, so its last save
/// may not be committed.
pub struct RankedRun<'a> {
    ranks: Ranks<'a>,
    background: Background<Member>,
    is_abandoned: Arc<AtomicBool>,
    due: Due,
    is_stopping: bool,
    /// A commit that `is_due` has seen. `wait` returns it, or its answer would depend on timing.
    unreported: Option<CheckpointInfo>,
    resumed: Option<Resumed>,
}

#[derive(Serialize, Deserialize)]
struct Vote {
    step: u64,
    is_due: bool,
    is_stopping: bool,
}

impl<'a> RankedRun<'a> {
    pub(crate) fn resume(
        mut ranks: Ranks<'a>,
        resume: Resume,
        triggers: Triggers,
        policy: Policy,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<Self> {
        let storage = resume.storage.clone();
        let Joined { log, restored } = join(&mut ranks, resume, state)?;
        let (head, resumed) = restored.unzip();
        let duty = match log {
            Some(log) => {
                let mut writer = Writer::new(&storage, log, policy);
                resumed.iter().for_each(|resumed| writer.record_changes(&resumed.report.changed));
                Duty::Lead(writer.into())
            }
            None => Duty::Follow(policy),
        };
        let (rank, timeout, is_abandoned) =
            (ranks.rank, ranks.timeout, Arc::<AtomicBool>::default());
        let member = Member {
            storage,
            rank,
            timeout,
            is_abandoned: is_abandoned.clone(),
            duty,
            head,
            committed: None,
        };
        let due = triggers.start(state.current_step()?);
        Ok(Self {
            ranks,
            background: Background::new(member),
            is_abandoned,
            due,
            is_stopping: false,
            unreported: None,
            resumed,
        })
    }

    /// What the state was restored from, or `None` on a fresh start.
    pub fn resumed(&self) -> Option<&Resumed> {
        self.resumed.as_ref()
    }

    /// Whether any rank has had a [stop request](crate::Checkpointer::on_stop). It turns true on
    /// all ranks in the same call of [`save_if_due`](Self::save_if_due) or [`is_due`](Self::is_due),
    /// so it is safe as the loop's condition, which a rank's own signal is not.
    pub fn stop_requested(&self) -> bool {
        self.is_stopping
    }

    /// Starts a [background save](Self::save_in_background) if one is [due](Self::is_due), and
    /// returns whether it did.
    pub fn save_if_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        let is_due = self.is_due(state)?;
        if is_due {
            self.save_in_background(state, &SaveOptions::new())?;
        }
        Ok(is_due)
    }

    /// Whether a save is due on any rank, at the cost of one all-gather. It also reports an earlier
    /// save's failure, as soon as one rank knows of it.
    pub fn is_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        let earlier = self.background.wait().now_or_never().transpose();
        let vote = earlier.and_then(|saved| {
            self.unreported = saved.flatten().or(self.unreported.take());
            let (step, is_stopping) = (state.current_step()?, self.due.is_stopping());
            Ok(Vote { step, is_due: self.due.at(step), is_stopping })
        });
        let votes = self.ranks.agree("save_if_due", vote).inspect_err(|_| self.settle_failure())?;
        Ranks::require_alike("the step", &Vec::from_iter(votes.iter().map(|vote| vote.step)))?;
        self.is_stopping |= votes.iter().any(|vote| vote.is_stopping);
        Ok(votes.iter().any(|vote| vote.is_due))
    }

    /// Saves, and returns once the checkpoint of all ranks is committed. Nothing is copied.
    pub fn save(&mut self, state: &(impl Stateful + ?Sized)) -> Result<CheckpointInfo> {
        self.save_with(state, &SaveOptions::new())
    }

    /// [`save`](Self::save), with a label, metrics or a pin.
    pub fn save_with(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        let capture = self.wait().and_then(|_| Capture::of(state));
        self.save_now(capture, options)
    }

    /// Returns once the ranks have agreed, and saves the values that `state` has now. This takes
    /// host memory for one copy of this rank's state.
    pub fn save_in_background(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<()> {
        let capture = self.wait().and_then(|_| Capture::of(state));
        let capture = capture.and_then(|mut capture| capture.prepare_snapshot().map(|()| capture));
        let ((ticket, capture), options) = (self.begin(capture, options)?, options.clone());
        self.background.start(capture, move |member, capture| {
            // With a rank dead, the loop may hang in its own collectives and never ask.
            member
                .save(ticket, capture, &options)
                .map(Some)
                .inspect_err(|error| tracing::error!("{error}"))
        });
        Ok(())
    }

    /// Waits for the background save, if one is outstanding, and returns what it committed. It does
    /// not use the all-gather.
    pub fn wait(&mut self) -> Result<Option<CheckpointInfo>> {
        let unreported = self.unreported.take();
        let saved = pollster::block_on(self.background.wait()).map(|saved| saved.or(unreported));
        self.ranks.notice(saved).inspect_err(|_| self.due.failed())
    }

    /// Waits for the background save, and then saves `state` unless the head holds exactly that.
    /// Returns the checkpoint if it saved one. An earlier failure is returned all the same.
    pub fn finish(&mut self, state: &(impl Stateful + ?Sized)) -> Result<Option<CheckpointInfo>> {
        let earlier = self.wait();
        let earlier = self.ranks.all_succeed("finish", earlier);
        conclude(earlier, self.save_if_changed(state))
    }

    fn save_if_changed(&mut self, state: &(impl Stateful + ?Sized)) -> Saved {
        let capture = Capture::of(state);
        let is_saved = capture
            .as_ref()
            .map_err(Error::clone)
            .and_then(|c| self.background.saver().is_saved(c));
        let is_changed = self.ranks.agree("compare", is_saved)?.contains(&false);
        let saved = is_changed.then(|| self.save_now(capture, &SaveOptions::new())).transpose();
        let saved = self.ranks.all_succeed("conclude", saved)?;
        let closed = self.background.saver().close();
        self.ranks.all_succeed("close", closed).map(|()| saved)
    }

    fn save_now(
        &mut self,
        capture: Result<Capture>,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        let (ticket, capture) = self.begin(capture, options)?;
        let saved = self.background.saver().save(ticket, Ok(&capture), options);
        self.ranks.notice(saved).inspect_err(|_| self.due.failed())
    }

    /// Gets the ticket, once it is clear that all ranks are ready to save the same step.
    fn begin(
        &mut self,
        capture: Result<Capture>,
        options: &SaveOptions,
    ) -> Result<(Ticket, Capture)> {
        let ready = capture.as_ref().map_err(Error::clone).and_then(|capture| {
            options.validate()?;
            Ok((capture.step, self.background.saver().issue_ticket(capture.step, options)?))
        });
        let ready = self.ranks.agree("save", ready).inspect_err(|_| self.due.failed())?;
        let (steps, tickets): (Vec<_>, Vec<_>) = ready.into_iter().unzip();
        Ranks::require_alike("the step", &steps)?;
        self.due.began(steps[0]);
        Ok((tickets[0].ok_or_else(|| lost("rank 0 has sent no ticket"))?, capture?))
    }

    /// All ranks have just been told of a failure, so none must report it a second time.
    fn settle_failure(&mut self) {
        self.due.failed();
        if self.ranks.lost.is_none() {
            let _ = self.wait();
        } else {
            self.is_abandoned.store(true, Ordering::Relaxed);
        }
    }
}

impl Drop for RankedRun<'_> {
    fn drop(&mut self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }
}

impl fmt::Debug for RankedRun<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RankedRun")
            .field("ranks", &self.ranks)
            .field("due", &self.due)
            .field("resumed", &self.resumed)
            .finish_non_exhaustive()
    }
}
