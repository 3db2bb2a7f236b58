//! What the training thread does for a save: it decides when, agrees on it with the other ranks,
//! and hands the state to the background.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::channel::oneshot;
use rekindle_device::Limits;
use rekindle_runtime::{StopSignal, warn};
use rekindle_state::{Change, MetricHistory, Stateful, raw::Listener};
use serde::{Deserialize, Serialize};

use super::{
    Config,
    background::{Background, Outcome},
    best::BestValues,
    due::Due,
    late::LateValues,
    messages::Ticket,
    peers::{Peers, rank_lost, require_alike},
    resume::{self, Start},
    resumed::Resumed,
    saver::{OnCommit, Saver},
};
use crate::{
    Error, ErrorKind, Result,
    pipeline::save::Capture,
    protocol::{info::CheckpointInfo, segments},
    session::SaveOptions,
    storage::Storage,
};

/// How often a wait looks at the deadlines of an outage.
const TICK: Duration = Duration::from_millis(50);

/// Where a save reads the tensors from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadFrom {
    /// The live ones, so the caller has to wait for the save.
    Live,
    /// A copy, so the caller may go on.
    Snapshot,
}

/// What is behind a `Run`.
pub struct Driver<P: Peers> {
    pub peers: P,
    storage: Storage,
    pub due: Due,
    pub resumed: Option<Resumed>,
    /// Whether the ranks have agreed that a stop was requested.
    pub is_stopping: bool,
    /// When this rank first heard of it.
    stop_requested: Option<Instant>,
    snapshot_limits: Limits,
    /// The step that the run began at, if its state has one.
    first_step: Option<u64>,
    /// Those that the run was resumed with.
    components: Vec<String>,
    late: Arc<LateValues>,
    background: Background,
}

/// How one rank stands.
#[derive(Serialize, Deserialize)]
struct Status {
    is_busy: bool,
    is_in_outage: bool,
    is_stopping: bool,
}

/// One rank's answer to whether a save is due.
#[derive(Serialize, Deserialize)]
struct Vote {
    step: u64,
    is_due: bool,
    status: Status,
}

impl<P: Peers> Driver<P> {
    /// Takes over the store and restores its head, by the steps in [`resume`].
    pub async fn resume(
        mut peers: P,
        config: Config,
        on_commit: Vec<OnCommit>,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<Self> {
        let Start { leader, restored, feed, components, step } =
            resume::run(&mut peers, &config, state).await?;
        let best = leader.as_ref().map(|leader| leader.best.clone()).unwrap_or_default();
        let late = leader.as_ref().map(|leader| leader.late.clone()).unwrap_or_default();
        let due = Due::new(config.triggers.clone(), Arc::clone(&best), state.current_step()?);
        let storage = config.storage.clone();
        let snapshot_limits = config.snapshot_limits;
        let saver = Saver::new(config, on_commit, &peers, leader, restored.as_ref(), feed);
        let background = Background::new(saver);
        let listener = metric_listener(best, Arc::clone(&late), background.late_value_writer());
        background.saver().listen_to_metrics(listener);
        Ok(Self {
            peers,
            storage,
            due,
            resumed: restored.map(|restored| restored.resumed),
            is_stopping: false,
            stop_requested: None,
            snapshot_limits,
            first_step: step,
            components,
            late,
            background,
        })
    }

    pub fn history(&self) -> Result<MetricHistory> {
        segments::history_of_head(&self.storage)
    }

    /// Whether a save is due on any rank. It also reports an earlier save's failure.
    pub async fn is_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        let mut joined = self.background.try_join();
        loop {
            let vote = joined.and_then(|()| self.vote(state));
            let votes = self.peers.exchange("save_if_due", vote);
            let votes = votes.inspect_err(|error| self.handle_shared_failure(error))?;
            require_alike("the step", votes.iter().map(|vote| vote.step))?;
            self.is_stopping |= votes.iter().any(|vote| vote.status.is_stopping);

            let is_due = votes.iter().any(|vote| vote.is_due);
            let is_in_outage = self.note_outage(votes.iter().map(|vote| &vote.status));
            if !is_due || is_in_outage {
                return Ok(false);
            }
            let is_busy = votes.iter().any(|vote| vote.status.is_busy);
            if !is_busy || !self.background.outage().is_tolerated() {
                return Ok(true);
            }
            // The save in flight may yet turn out to be held up, and then training goes on.
            joined = self.tick().await;
        }
    }

    pub async fn save_if_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        let is_due = self.is_due(state).await?;
        if is_due {
            self.start_save(state, &SaveOptions::new(), ReadFrom::Snapshot).await?;
        }
        Ok(is_due)
    }

    pub async fn save(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
        source: ReadFrom,
    ) -> Result<CheckpointInfo> {
        self.start_save(state, options, source).await?;
        match self.wait_together().await? {
            Some(Outcome::Committed(info)) => Ok(info),
            _ => unreachable!("a save commits or fails"),
        }
    }

    /// Waits for the last save, and starts the next. From a snapshot, it returns once no change to
    /// the state can reach the save.
    pub async fn start_save(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
        source: ReadFrom,
    ) -> Result<()> {
        let earlier = self.wait_together().await;
        let capture =
            earlier.and_then(|_| options.validate()).and_then(|()| self.capture(state, source));
        let (ticket, capture) = self.agree_on_save(capture, options)?;
        self.due.record_start(capture.step, &options.metrics);
        let mut saver = self.background.saver();
        saver.collect_metrics(&capture);
        // A caller that waits for the save releases the commit at once.
        self.late.open(capture.step, saver.has_metrics());
        drop(saver);

        let options = options.clone();
        // Nothing is sent: dropping `until_locked` is the signal.
        let (until_locked, locks_taken) = oneshot::channel::<()>();
        self.background.start(move |saver| {
            let saved = match source {
                ReadFrom::Live => {
                    // The caller waits for the whole save, so no tensor needs a lock.
                    drop(until_locked);
                    saver.save(ticket, &capture, &options)
                }
                ReadFrom::Snapshot => saver.save_snapshot(ticket, capture, until_locked, &options),
            };
            saved.map(Outcome::Committed)
        });
        // This blocks even in async code: until the locks are held, the borrow of the state must last.
        let _ = pollster::block_on(locks_taken);
        Ok(())
    }

    /// Waits for this rank's save, without asking the others.
    pub async fn wait(&mut self) -> Result<Option<CheckpointInfo>> {
        match self.wait_alone().await? {
            Some(Outcome::Committed(info)) => Ok(Some(info)),
            _ => Ok(None),
        }
    }

    pub async fn finish(
        &mut self,
        state: &(impl Stateful + ?Sized),
        source: ReadFrom,
    ) -> Result<Option<CheckpointInfo>> {
        let earlier = self.wait_together().await.map(drop);
        let earlier = self.peers.all_succeed("finish", earlier);
        let last = self.save_if_changed(state, source).await;
        match (earlier, last) {
            (Err(error), Ok(_)) => {
                Err(error.advise("that was an earlier save, and the final state has been saved"))
            }
            (Err(error), Err(last)) if error.kind() != last.kind() => {
                Err(error.advise(format_args!("the final save failed too: {last}")))
            }
            (_, last) => last,
        }
    }

    async fn save_if_changed(
        &mut self,
        state: &(impl Stateful + ?Sized),
        source: ReadFrom,
    ) -> Result<Option<CheckpointInfo>> {
        let mut saved = None;
        if !self.is_stored(state).await? {
            saved = Some(self.save_last(state, source).await?);
        }
        // Only now, so that a kill while it reads loses no work.
        if !self.is_head_whole(state, saved.is_some()).await? {
            saved = Some(self.save_last(state, source).await?);
        }
        let has_just_saved = saved.is_some();
        self.background.start(move |saver| {
            saver.close(has_just_saved)?;
            Ok(Outcome::Closed)
        });
        let closed = self.wait_together().await;
        self.peers.all_succeed("close", closed)?;
        Ok(saved)
    }

    async fn save_last(
        &mut self,
        state: &(impl Stateful + ?Sized),
        source: ReadFrom,
    ) -> Result<CheckpointInfo> {
        let saved = self.save(state, &SaveOptions::new(), source).await;
        self.peers.all_succeed("conclude", saved)
    }

    /// Whether the head holds exactly the state of every rank.
    async fn is_stored(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        let earlier = self.wait_together().await;
        let capture = earlier.and_then(|_| self.capture(state, ReadFrom::Live));
        let capture = self.peers.all_succeed("describe", capture)?;
        self.background.saver().collect_metrics(&capture);
        self.holds_on_every_rank("compare", move |saver| saver.is_stored(&capture)).await
    }

    /// Reads back the shards that the head shares with other checkpoints, and mends those that it can.
    async fn is_head_whole(
        &mut self,
        state: &(impl Stateful + ?Sized),
        has_just_saved: bool,
    ) -> Result<bool> {
        let capture = self.capture(state, ReadFrom::Live);
        let capture = self.peers.all_succeed("describe", capture)?;
        let was_stopping = self.is_stopping;
        let stop = self.due.stop_signal();
        let is_stopping = move || was_stopping || stop.as_ref().is_some_and(StopSignal::requested);
        let check =
            move |saver: &mut Saver| saver.read_back_head(&capture, has_just_saved, is_stopping);
        self.holds_on_every_rank("read back", check).await
    }

    async fn holds_on_every_rank(
        &mut self,
        topic: &'static str,
        check: impl FnOnce(&mut Saver) -> Result<bool> + Send + 'static,
    ) -> Result<bool> {
        self.background.start(move |saver| Ok(Outcome::Checked(check(saver)?)));
        let outcome = self.wait_together().await;
        let holds = outcome.map(|outcome| matches!(outcome, Some(Outcome::Checked(true))));
        Ok(!self.peers.exchange(topic, holds)?.contains(&false))
    }

    /// Lists the state for a save. The tensors reach the host later, on the saving thread.
    fn capture(&self, state: &(impl Stateful + ?Sized), source: ReadFrom) -> Result<Capture> {
        let capture = match source {
            ReadFrom::Live => Capture::of(state)?.lent_by(self.background.lender()),
            ReadFrom::Snapshot => self.capture_for_snapshot(state)?,
        };
        let mut missing = self.components.clone();
        missing.retain(|name| !capture.components.contains_key(name));
        if !missing.is_empty() {
            return Err(Error::invalid(format_args!(
                "nothing was saved: the state lacks {missing:?}, which the run was resumed with, so \
                 this program could not resume from it; give every save the same state as `resume`"
            )));
        }
        Ok(capture)
    }

    fn capture_for_snapshot(&self, state: &(impl Stateful + ?Sized)) -> Result<Capture> {
        let mut limits = self.snapshot_limits;
        // Until this process has taken a step, nothing tells how much of a GPU one needs.
        if self.first_step == Some(state.current_step()?) {
            limits.on_gpu = 0;
        }
        Capture::for_snapshot(state, limits, self.background.lender())
    }

    /// Gets rank 0's ticket, once it is clear that all ranks are ready to save the same step.
    fn agree_on_save(
        &mut self,
        capture: Result<Capture>,
        options: &SaveOptions,
    ) -> Result<(Ticket, Capture)> {
        let proposal = match &capture {
            Ok(capture) => {
                let ticket = self.background.saver().issue_ticket(capture.step, options);
                Ok((capture.step, ticket))
            }
            Err(error) => Err(error.clone()),
        };
        let proposals = self.peers.exchange("save", proposal);
        let proposals = proposals.inspect_err(|_| self.due.record_failure())?;
        require_alike("the step", proposals.iter().map(|(step, _)| *step))?;
        let ticket = proposals.into_iter().next().and_then(|(_, ticket)| ticket);
        let ticket = ticket.ok_or_else(|| rank_lost("rank 0 has sent no ticket"))?;
        Ok((ticket, capture?))
    }

    /// Waits for the job. While outages are tolerated the ranks keep in touch, so that all give up
    /// together, also if only one has lost the store.
    async fn wait_together(&mut self) -> Result<Option<Outcome>> {
        if !self.background.outage().is_tolerated() {
            return self.wait_alone().await;
        }
        self.late.release();
        let mut joined = self.background.try_join();
        loop {
            let status = joined.and_then(|()| self.status());
            let statuses = self.peers.exchange("wait", status);
            let statuses = statuses.inspect_err(|error| self.handle_shared_failure(error))?;
            if statuses.iter().any(|status| status.is_stopping) {
                self.stop_requested.get_or_insert_with(Instant::now);
            }
            self.note_outage(statuses.iter());
            if !statuses.iter().any(|status| status.is_busy) {
                self.background.saver().commit_late_values();
                return Ok(self.background.take_outcome());
            }
            joined = self.tick().await;
        }
    }

    async fn wait_alone(&mut self) -> Result<Option<Outcome>> {
        if let Err(error) = self.join_or_give_up().await {
            self.peers.note_failure(&error);
            self.due.record_failure();
            return Err(error);
        }
        Ok(self.background.take_outcome())
    }

    async fn join_or_give_up(&mut self) -> Result<()> {
        self.late.release();
        if self.background.outage().is_tolerated() {
            while self.status()?.is_busy {
                self.background.join_within(TICK).await?;
            }
        } else {
            self.background.join().await?;
        }
        self.background.saver().commit_late_values();
        Ok(())
    }

    /// Waits a moment for this rank's job or, if that has ended, for the other ranks'.
    async fn tick(&mut self) -> Result<()> {
        if self.background.is_busy() {
            self.background.join_within(TICK).await
        } else {
            // The all-gather that follows waits for them.
            Ok(())
        }
    }

    fn vote(&mut self, state: &(impl Stateful + ?Sized)) -> Result<Vote> {
        let status = self.status()?;
        let step = state.current_step()?;
        self.late.hear_loop(step);
        Ok(Vote { step, is_due: self.due.at(step), status })
    }

    /// Fails, and cancels the job, if an outage has lasted too long.
    fn status(&mut self) -> Result<Status> {
        let is_stopping = self.is_stopping || self.due.is_stop_requested();
        if is_stopping {
            self.stop_requested.get_or_insert_with(Instant::now);
        }
        let is_busy = self.background.is_busy();
        if is_busy && let Err(error) = self.background.outage().check_deadline(self.stop_requested)
        {
            self.cancel();
            return Err(error);
        }
        Ok(Status { is_busy, is_in_outage: self.is_in_outage(), is_stopping })
    }

    /// Returns whether any rank is waiting for the store. This rank then waits for that one.
    fn note_outage<'a>(&self, mut statuses: impl Iterator<Item = &'a Status>) -> bool {
        let is_in_outage = statuses.any(|status| status.is_in_outage);
        if is_in_outage {
            self.background.outage().last_seen.set_to_now();
        }
        is_in_outage
    }

    fn is_in_outage(&self) -> bool {
        self.background.is_busy() && self.background.outage().is_ongoing()
    }

    /// All ranks have just been told of a failure, so none must report it a second time.
    fn handle_shared_failure(&mut self, error: &Error) {
        self.due.record_failure();
        if matches!(error.kind(), ErrorKind::RankLost | ErrorKind::OutcomeUnknown) {
            self.cancel();
        } else if self.peers.rank().world_size() > 1 {
            self.background.discard();
        }
    }

    fn cancel(&mut self) {
        self.background.outage().set_cancelled(true);
        self.background.discard();
    }
}

/// What hears each value as the loop records it.
fn metric_listener(
    best: Arc<BestValues>,
    late: Arc<LateValues>,
    write_late_values: impl Fn() + Send + Sync + 'static,
) -> Listener {
    Arc::new(move |change| match change {
        Change::Value { step, name, value } => {
            best.hear_value(step, name, value);
            if late.hear_value(step, name, value) {
                write_late_values();
            }
        }
        Change::Rewind { .. } => {
            best.hear_restore();
            late.close();
        }
        _ => {}
    })
}

impl<P: Peers> Drop for Driver<P> {
    fn drop(&mut self) {
        self.late.close();
        let outage = self.background.outage();
        // The other ranks may never come to this point.
        if self.peers.rank().world_size() > 1 {
            outage.set_cancelled(true);
        }
        if outage.is_cancelled() && outage.is_ongoing() {
            return;
        }
        // The program is on its way out, so an outage holds it up no longer than after a stop request.
        self.stop_requested.get_or_insert_with(Instant::now);
        // The loop may be panicking already, and a second panic would abort the process.
        let join = AssertUnwindSafe(|| pollster::block_on(self.join_or_give_up()));
        if let Ok(Err(error)) = panic::catch_unwind(join) {
            warn(format_args!("a background save failed: {error}"));
        }
    }
}
