//! One rank's side of a save, from the ticket to the outcome. It never uses the all-gather.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};

use rekindle_device::Snapshot;
use rekindle_runtime::{Rank, warn};
use rekindle_state::raw::{Feed, Listener};

use super::{
    Config, follower,
    leader::Leader,
    messages::Ticket,
    outage::{Outage, Tolerance},
    peers::Peers,
    resumed::Restored,
};
use crate::{
    Error, ErrorKind, Result,
    base::threads,
    format::Entry,
    pipeline::{
        restore::Stored,
        save::{Baseline, Capture, Part, ReadBack, WritePlan},
    },
    protocol::{info::CheckpointInfo, mailbox::Mailbox},
    session::SaveOptions,
    storage::Storage,
};

/// A scheduler kills a process soon after its stop request, and then may not start it again.
const READ_BACK_AFTER_STOP: Duration = Duration::from_secs(5);

pub type OnCommit = Box<dyn FnMut(&CheckpointInfo) + Send>;

/// What a rank keeps from one save to the next.
pub struct Saver {
    storage: Storage,
    rank: Rank,
    timeout: Duration,
    outage: Arc<Outage>,
    allow_non_finite: bool,
    on_commit: Vec<OnCommit>,
    /// Only rank 0 has one.
    leader: Option<Leader>,
    /// The checkpoint that the state was last restored from or saved as.
    head: Option<Arc<Entry>>,
    /// What this rank may point to, for as long as that checkpoint is the head.
    baseline: Option<Baseline>,
    read_back: ReadBack,
    has_saved: bool,
    /// The last snapshot's memory. Touching fresh pages takes longer than copying into them.
    spare: Snapshot,
    feed: Feed,
}

impl Saver {
    /// For a run that has just resumed. Only rank 0 has a leader.
    pub fn new(
        config: Config,
        on_commit: Vec<OnCommit>,
        peers: &impl Peers,
        leader: Option<Leader>,
        restored: Option<&Restored>,
        feed: Feed,
    ) -> Self {
        // Tensors that were not read have not been verified.
        let verified = restored.filter(|restored| restored.resumed.report.unused.is_empty());
        Self {
            outage: Arc::new(Outage::new(&config.storage, config.tolerance)),
            storage: config.storage,
            rank: peers.rank(),
            timeout: peers.timeout(),
            allow_non_finite: config.allow_non_finite,
            on_commit,
            leader,
            head: restored.map(|restored| restored.stored.entry.clone()),
            baseline: verified.map(|restored| Baseline::of_manifest(&restored.stored.manifest)),
            read_back: ReadBack::default(),
            has_saved: false,
            spare: Snapshot::default(),
            feed,
        }
    }

    /// For a process that saves on its own thread, with no run around it.
    pub fn standalone(leader: Leader, allow_non_finite: bool) -> Self {
        let storage = leader.writer.storage().clone();
        Self {
            outage: Arc::new(Outage::new(&storage, Tolerance::NONE)),
            storage,
            rank: Rank::SOLO,
            timeout: Duration::MAX,
            allow_non_finite,
            on_commit: Vec::new(),
            leader: Some(leader),
            head: None,
            baseline: None,
            read_back: ReadBack::default(),
            has_saved: false,
            spare: Snapshot::default(),
            feed: Feed::default(),
        }
    }

    /// A whole save, for a [standalone](Self::standalone) saver.
    pub fn save_alone(
        &mut self,
        capture: &Capture,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        self.collect_metrics(capture);
        let ticket = self.leader().issue_ticket(capture.step, options);
        self.save(ticket, capture, options)
    }

    /// Only for rank 0.
    pub fn leader(&mut self) -> &mut Leader {
        self.leader.as_mut().expect("rank 0 has a leader")
    }

    pub fn outage(&self) -> &Arc<Outage> {
        &self.outage
    }

    /// `None` on any rank but the first. It does not touch the store.
    pub fn issue_ticket(&mut self, step: u64, options: &SaveOptions) -> Option<Ticket> {
        self.leader.as_mut().map(|leader| leader.issue_ticket(step, options))
    }

    /// Takes what has been recorded so far, for the next commit. Only rank 0's is kept.
    pub fn collect_metrics(&mut self, capture: &Capture) {
        self.feed.follow(&capture.metrics);
        let recorded = self.feed.take();
        if let Some(leader) = &mut self.leader {
            leader.writer.recorder.add(recorded);
        }
    }

    /// Whether the state records metrics.
    pub fn has_metrics(&self) -> bool {
        !self.feed.is_empty()
    }

    pub fn listen_to_metrics(&self, listener: Listener) {
        self.feed.listen(listener);
    }

    /// Does nothing on any rank but the first, or if no value has come since the last commit.
    pub fn commit_late_values(&mut self) {
        if let Some(leader) = &mut self.leader {
            leader.commit_late_values();
        }
    }

    /// Saves from the live tensors.
    pub fn save(
        &mut self,
        ticket: Ticket,
        capture: &Capture,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        self.run_attempt(ticket, Ok(capture), options)
    }

    /// Copies the tensors, and saves the copy. `until_locked` is dropped once no change to a tensor
    /// can reach it.
    pub fn save_snapshot(
        &mut self,
        ticket: Ticket,
        mut capture: Capture,
        until_locked: impl Send + Sync,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        let copied = capture.take_snapshot(mem::take(&mut self.spare), until_locked);
        // Only now: until the copy is done, the optimizer is waiting for it.
        threads::lower_priority();
        let saved = self.run_attempt(ticket, copied.map(|()| &capture), options);
        self.spare = capture.snapshot.take().unwrap_or_default();
        self.spare.clear();
        // With a rank dead, the loop may hang in its own collectives and never ask.
        if self.rank.world_size() > 1
            && let Err(error) = &saved
        {
            warn(error);
        }
        saved
    }

    /// Whether the head holds exactly this rank's state and metrics, and still has its files.
    pub fn is_stored(&mut self, capture: &Capture) -> Result<bool> {
        if let Some(leader) = &mut self.leader {
            self.outage.retry(|| leader.writer.catch_up_with_metrics())?;
            if leader.writer.recorder.has_news() {
                return Ok(false);
            }
        }
        let Some(head) = self.head.as_ref().filter(|head| head.id.step == capture.step) else {
            return Ok(false);
        };
        let opened = self.outage.retry(|| {
            let stored = Stored::open(&self.storage, head)?;
            if self.leader.is_some() {
                stored.check_sizes()?;
            }
            Ok(stored.manifest)
        });
        let manifest = match opened {
            Ok(manifest) => manifest,
            Err(error) if error.is_damage() => {
                warn(format_args!("step {} is saved again: {error}", capture.step));
                return Ok(false);
            }
            // The save that follows finds out who dropped it.
            Err(error) if error.kind() == ErrorKind::Expired => return Ok(false),
            Err(error) => return Err(error),
        };
        let world_size = self.rank.world_size();
        if world_size > 1 && world_size != manifest.world_size {
            return Ok(false);
        }
        capture.is_stored_in(&manifest.seen_by(self.rank.index()))
    }

    /// Reads back the shards that the head shares with other checkpoints, and mends them from `capture`.
    /// Returns whether the head is whole. While `is_stopping`, it reads only for a short time.
    pub fn read_back_head(
        &mut self,
        capture: &Capture,
        has_just_saved: bool,
        is_stopping: impl Fn() -> bool,
    ) -> Result<bool> {
        // Without a save, the head is the one that the restore has read.
        let Some(baseline) = self.baseline.as_ref().filter(|_| self.has_saved) else {
            return Ok(true);
        };
        let started = Instant::now();
        let should_give_up = || is_stopping() && started.elapsed() > READ_BACK_AFTER_STOP;
        self.outage.retry(|| {
            let slices = baseline.shared_slices(!has_just_saved);
            self.read_back.check_all(&self.storage, baseline, slices, capture, should_give_up)
        })
    }

    /// Ends a run, once every rank has the outcome of the last save.
    pub fn close(&mut self, has_just_saved: bool) -> Result<()> {
        let Some(leader) = &mut self.leader else { return Ok(()) };
        if !has_just_saved {
            self.outage.retry(|| leader.writer.prepare())?;
        }
        if self.rank.world_size() > 1 {
            leader.clear_mailboxes();
        }
        Ok(())
    }

    /// The whole of a save on this rank: it writes its part, and then commits (rank 0) or waits for
    /// the verdict (the others).
    ///
    /// A rank whose `capture` has failed still takes part, so that the others hear why.
    fn run_attempt(
        &mut self,
        mut ticket: Ticket,
        capture: Result<&Capture>,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        let outage = self.outage.clone();
        let last_outage = outage.last_seen.clone();
        let mailbox = Mailbox::open(&self.storage, ticket.id, self.rank, self.timeout, last_outage);

        let write = AssertUnwindSafe(|| self.write_part(&mut ticket, capture?));
        let (part, panicked) = match panic::catch_unwind(write) {
            Ok(part) => (part, None),
            Err(payload) => {
                (Err(Error::new(ErrorKind::System, "the save panicked")), Some(payload))
            }
        };
        let baseline = part.as_ref().ok().map(|part| Baseline::of_part(ticket.id, part));

        let outcome = match &mut self.leader {
            Some(leader) => leader.conclude(&mailbox, &outage, part, options),
            None => follower::hand_in_and_wait(&mailbox, &outage, &mut ticket, part),
        };
        // After a failure the head may be either checkpoint.
        self.head = outcome.as_ref().ok().cloned();
        if outcome.is_ok() {
            self.baseline = baseline;
            self.has_saved = true;
        }
        if let Some(payload) = panicked {
            panic::resume_unwind(payload);
        }

        // The other ranks have been told by now, so they wait for neither of these.
        self.report_commits();
        let head = outcome?;
        if let Some(leader) = &mut self.leader {
            leader.writer.sweep();
        }
        Ok(CheckpointInfo::new(&head))
    }

    /// Checks that the store is still this job's, and writes this rank's shards.
    fn write_part(&mut self, ticket: &mut Ticket, capture: &Capture) -> Result<Part> {
        let storage = &self.storage;
        let outage = &self.outage;
        if self.rank.world_size() == 1 {
            capture.require_whole_tensors()?;
        }
        match &mut self.leader {
            Some(leader) => outage.retry(|| leader.writer.prepare())?,
            None => outage.retry(|| ticket.anchor.check_fence(storage, ticket.id.epoch))?,
        }
        let baseline = self.baseline.as_ref().filter(|baseline| Some(baseline.id) == ticket.reuse);
        let read_back = &mut self.read_back;
        let plan = outage.retry(|| {
            WritePlan::new(storage, capture, self.rank, baseline, read_back, self.allow_non_finite)
        })?;
        let part = outage.retry(|| plan.execute(storage, ticket.id))?;
        // A caller that has given up may have changed the tensors while they were read.
        if outage.is_cancelled() && capture.snapshot.is_none() {
            return Err(Error::new(ErrorKind::Unavailable, "the save was given up"));
        }
        Ok(part)
    }

    /// Calls the `on_commit` hooks.
    fn report_commits(&mut self) {
        let commits = match &mut self.leader {
            // Among them may be an earlier save, whose outcome has only now become known.
            Some(leader) => leader.writer.take_commits(),
            None => Vec::from_iter(self.head.clone()),
        };
        for entry in commits {
            let info = CheckpointInfo::new(&entry);
            for on_commit in &mut self.on_commit {
                on_commit(&info);
            }
        }
    }
}
