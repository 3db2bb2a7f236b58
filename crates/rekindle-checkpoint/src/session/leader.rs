//! Rank 0's duties in a save: it collects every rank's part, commits them as one checkpoint, and
//! tells the others. Alone, it has nobody to wait for or to tell.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use rekindle_runtime::{CANDLE_VERSION, StopSignal, warn};
use rekindle_state::{Event, raw::Delta};

use super::{
    best::BestValues,
    late::LateValues,
    messages::{Receipt, Ticket, Verdict},
    outage::Outage,
    resumed::Restored,
};
use crate::{
    Error, ErrorKind, Result,
    base::{error::Failure, threads},
    format::{
        Ancestry, Entry, Id, Manifest, Rule, Segment,
        manifest::{CHUNK_SIZE, Change, Curriculum, Origin},
        sealed::Document,
    },
    pipeline::save::{Contents, Part, merge},
    protocol::{
        log::Log,
        mailbox::{self, Mailbox},
        writer::Writer,
    },
    session::SaveOptions,
};

/// What every manifest says of the run that wrote it.
#[derive(Default)]
pub struct RunInfo {
    pub experiment: String,
    pub run_id: String,
    pub candle_version: String,
    pub curriculum: Option<Curriculum>,
    /// The settings that the resume was allowed to change. Only the first commit records them.
    pub changed: Vec<Change>,
    pub origin: Option<Origin>,
}

/// What rank 0 takes from a resume into its saves.
pub struct Claim {
    /// It ends with the claim, or with the rollback past damaged checkpoints that followed it.
    pub log: Log,
    /// The step that the state is at now, if it has one.
    pub step: Option<u64>,
}

/// The part of a [`Saver`](super::Saver) that only rank 0 has.
pub struct Leader {
    pub writer: Writer,
    pub run: RunInfo,
    pub best: Arc<BestValues>,
    pub late: Arc<LateValues>,
}

impl Leader {
    /// `log` ends with the caller's claim.
    pub fn new(log: Log) -> Self {
        let run = RunInfo {
            experiment: log.history().last.experiment.clone(),
            run_id: rekindle_runtime::generate_run_id(),
            candle_version: CANDLE_VERSION.into(),
            ..RunInfo::default()
        };
        Self { writer: Writer::new(log), run, best: Arc::default(), late: Arc::default() }
    }

    /// For a run that has just resumed. It reads the history of metrics, if a rule goes by that.
    pub(super) fn resuming(
        claim: Claim,
        restored: Option<&Restored>,
        stop: Option<StopSignal>,
    ) -> Result<Self> {
        let mut leader = Self::new(claim.log);
        let mut records_late = false;
        if let Some(restored) = restored {
            leader.go_on_from(restored, claim.step)?;
            records_late =
                restored.stored.manifest.records_late || !restored.stored.entry.late.is_empty();
        }
        let saved_step = restored.and(claim.step);
        leader.best = Arc::new(BestValues::new(leader.writer.standings(), saved_step));
        leader.late = Arc::new(LateValues::new(records_late, stop));
        Ok(leader)
    }

    /// Takes up a checkpoint's history, and adds what the resume has changed. `step` is the state's.
    fn go_on_from(&mut self, restored: &Restored, step: Option<u64>) -> Result<()> {
        let manifest = &restored.stored.manifest;
        let step = step.unwrap_or(manifest.step);
        let mut changes = Delta::default();
        // After a partial resume, the state may count its steps anew.
        if step < manifest.step {
            changes.rewind(step);
        }
        for difference in &restored.resumed.report.changed {
            let change = Change {
                name: difference.name.clone(),
                from: difference.stored.clone(),
                to: difference.live.clone(),
            };
            let text = format!("changed from {} to {}", change.from, change.to);
            changes.added.insert_event(Event::new(step, &change.name, text));
            self.run.changed.push(change);
        }
        self.writer.go_on_from(&restored.stored.entry, Some(manifest))?;
        self.writer.recorder.add_delta(changes);
        Ok(())
    }

    pub(super) fn issue_ticket(&mut self, step: u64, options: &SaveOptions) -> Ticket {
        let reuse = if options.full_rewrite { None } else { self.writer.certain_head() };
        Ticket { id: self.writer.next_attempt(step), reuse, anchor: self.writer.anchor() }
    }

    /// Commits the attempt or, if any part of it has failed, clears it away.
    pub(super) fn conclude(
        &mut self,
        mailbox: &Mailbox,
        outage: &Outage,
        own: Result<Part>,
        options: &SaveOptions,
    ) -> Result<Arc<Entry>> {
        let committed = self.collect_and_commit(mailbox, outage, own, options);
        let outcome = committed.map_err(|error| self.writer.abandon(mailbox.id, error));
        if mailbox.rank.world_size() > 1 {
            announce(mailbox, outage, &outcome);
        }
        outcome
    }

    /// Commits the values that were recorded at the head's step after its save had taken the last.
    pub(super) fn commit_late_values(&mut self) {
        let Some(head) = self.writer.certain_head() else { return };
        let values = self.late.take(head.step);
        // After a failure, the next save has them.
        if !values.is_empty() && self.writer.commit_late_values(head, &values).is_ok() {
            self.best.set_standings(self.writer.standings());
        }
    }

    pub(super) fn clear_mailboxes(&self) {
        let epoch = self.writer.history().last.epoch;
        if let Err(error) = mailbox::clear(self.writer.storage(), |id| id.epoch <= epoch) {
            warn(format_args!("old files were left in place: {error}"));
        }
    }

    fn collect_and_commit(
        &mut self,
        mailbox: &Mailbox,
        outage: &Outage,
        own: Result<Part>,
        options: &SaveOptions,
    ) -> Result<Arc<Entry>> {
        let parts = match mailbox.rank.world_size() {
            1 => vec![own?],
            _ => self.collect(mailbox, outage, own)?,
        };
        let contents = merge(parts)?;
        outage.retry(|| self.writer.catch_up_with_metrics())?;
        self.wait_for_late_values(mailbox, options);
        outage.retry(|| self.writer.catch_up_with_metrics())?;
        let ancestry = outage.retry(|| self.writer.ancestry(mailbox.id))?;
        let written = outage.retry(|| self.writer.write_history(mailbox.id))?;
        let has_all_metrics = written.is_some();
        let history = written.unwrap_or_else(|| self.writer.recorder.saved_segments());
        let manifest = Arc::new(self.manifest(mailbox.id, contents, ancestry, history, options));
        let entry = outage.retry(|| self.writer.write_manifest(&manifest))?;
        let entry = Arc::new(entry);
        outage.retry(|| self.writer.commit(&entry, &manifest))?;
        if has_all_metrics {
            self.writer.recorder.mark_saved();
        }
        self.best.set_standings(self.writer.standings());
        Ok(entry)
    }

    /// Holds the commit until the loop moves on, and adds what it has recorded at this step meanwhile.
    fn wait_for_late_values(&mut self, mailbox: &Mailbox, options: &SaveOptions) {
        let step = mailbox.id.step;
        let recorded = self.writer.recorded_at(step);
        let mut ruled = self.writer.rules().iter().filter_map(Rule::metric);
        let is_value_expected = ruled
            .any(|metric| !recorded.contains_key(metric) && !options.metrics.contains_key(metric));
        // The other ranks wait for the verdict only so long.
        self.late.hold(is_value_expected, mailbox.timeout / 2);

        let mut late = Delta::default();
        for (name, value) in self.late.take(step) {
            late.added.insert(step, &name, value);
        }
        self.writer.recorder.add_delta(late);
    }

    /// Waits for every rank's receipt, also after a failure: the attempt is then deleted, and
    /// nobody must still be writing to it.
    fn collect(
        &mut self,
        mailbox: &Mailbox,
        outage: &Outage,
        own: Result<Part>,
    ) -> Result<Vec<Part>> {
        let is_late = mailbox.waited() > mailbox.timeout;
        let followers = Vec::from_iter(1..mailbox.rank.world_size());
        let mut silent = followers.clone();
        let mut last_error = None;
        for () in mailbox.polls(mailbox.timeout) {
            match outage.retry(|| mailbox.silent_among(&followers)) {
                Ok(ranks) => {
                    silent = ranks;
                    last_error = None;
                }
                Err(error) => last_error = Some(error),
            }
            if silent.is_empty() || outage.is_cancelled() {
                break;
            }
            // A newer job sweeps receipts away, so they would never all be in.
            if let Err(error) = self.writer.check_fence()
                && error.kind() == ErrorKind::Fenced
            {
                return Err(error);
            }
        }
        // Rank 0 is held to the same timeout as the others.
        if is_late {
            silent.insert(0, 0);
        }
        if !silent.is_empty() {
            return Err(last_error.unwrap_or_else(|| late(&silent, mailbox)));
        }

        let read = |rank: &usize, _: &mut _| {
            mailbox.read::<Receipt>(*rank)?.ok_or_else(|| late(&[*rank], mailbox))
        };
        let readers = mailbox.storage.profile().readers;
        let receipts = outage.retry(|| threads::map(readers, &followers, read))?;
        let mut parts = vec![own.map_err(|error| error.on_rank(0))?];
        for (rank, receipt) in followers.into_iter().zip(receipts) {
            parts.push(receipt.map_err(|failure| Error::from(failure).on_rank(rank))?);
        }
        Ok(parts)
    }

    fn manifest(
        &self,
        id: Id,
        contents: Contents,
        ancestry: Ancestry,
        history: Vec<Segment>,
        options: &SaveOptions,
    ) -> Manifest {
        let versions = BTreeMap::from([
            ("candle".into(), self.run.candle_version.clone()),
            ("rekindle".into(), env!("CARGO_PKG_VERSION").into()),
        ]);
        let is_first_commit = self.writer.history().last.attempt == 0;
        Manifest {
            format: Manifest::NEWEST_VERSION,
            id,
            experiment: self.run.experiment.clone(),
            run_id: self.run.run_id.clone(),
            step: id.step,
            created: Timestamp::now(),
            log_nonce: Some(self.writer.nonce_before_attempt().to_owned()),
            ancestry: Some(ancestry),
            label: options.label.clone(),
            metrics: options.metrics.clone(),
            recorded: self.writer.recorded_at(id.step),
            records_late: self.late.have_occurred(),
            rules: self.writer.rules().to_vec(),
            pinned: options.pin,
            curriculum: self.run.curriculum,
            changed: if is_first_commit { self.run.changed.clone() } else { Vec::new() },
            origin: self.run.origin.clone(),
            versions,
            world_size: contents.world_size,
            chunk_size: CHUNK_SIZE,
            files: contents.files,
            history,
            components: contents.components,
        }
    }
}

/// Leaves the verdict, trying for as long as the others look for it.
fn announce(mailbox: &Mailbox, outage: &Outage, outcome: &Result<Arc<Entry>>) {
    let verdict: Verdict = outcome.clone().map_err(|error| Failure::from(&error));
    // The store is another job's now, and the other ranks find that out for themselves.
    if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Fenced) {
        let _ = mailbox.post(&verdict);
        return;
    }
    let mut posted = Ok(());
    for () in mailbox.polls(mailbox.verdict_timeout()) {
        posted = outage.retry(|| mailbox.post(&verdict));
        if posted.is_ok() || outage.is_cancelled() {
            break;
        }
    }
    if let Err(error) = posted.and_then(|()| mailbox.delete_receipts()) {
        warn(format_args!("while telling the ranks the outcome of {}: {error}", mailbox.id));
    }
}

fn late(ranks: &[usize], mailbox: &Mailbox) -> Error {
    const SHOWN: usize = 16;
    let mut names = Vec::from_iter(ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")));
    if ranks.len() > SHOWN {
        names.push(format!("{} more", ranks.len() - SHOWN));
    }
    let message = format_args!(
        "step {} was not committed: after {:.0?}, the share of {} was not written in time; end \
         this job and start it again, with a longer timeout if the store is only slow",
        mailbox.id.step,
        mailbox.waited(),
        names.join(", ")
    );
    Error::new(ErrorKind::RankLost, message)
}
