//! The one party that may commit to a store, for as long as no other takes over.

use std::{collections::BTreeMap, io::Write, mem, sync::Arc};

use rekindle_runtime::warn;

use crate::{
    Error, ErrorKind, Result,
    base::nonce::nonce,
    format::{
        Ancestry, CHECKPOINTS, Entry, Id, Kind, Manifest, Record, Rule, Segment,
        sealed::{self, Sealed},
    },
    protocol::{
        expiry::committed_manifest,
        log::{Anchor, History, Lineage, Log, fenced},
        recorder::Recorder,
        retention::{Retention, Standing, metrics_of},
        segments,
        sweep::Sweeper,
    },
    storage::Storage,
};

pub struct Writer {
    pub recorder: Recorder,
    log: Log,
    sweeper: Sweeper,
    retention: Retention,
    epoch: u64,
    last_attempt: u64,
    /// That of the last record that had been seen when the last attempt began.
    nonce_before_attempt: String,
    last_committed_attempt: u64,
    /// The attempt whose record has been sent, and may or may not be in the log.
    in_doubt: Option<(Arc<Entry>, Arc<Manifest>)>,
    /// The commits that the caller has not yet taken note of.
    commits: Vec<Arc<Entry>>,
}

impl Writer {
    /// `log` ends with the caller's claim, which has the rules to save under.
    pub fn new(log: Log) -> Self {
        let retention = Retention::new(log.history().last.rules.clone());
        Self {
            recorder: Recorder::default(),
            sweeper: Sweeper::new(log.storage()),
            retention,
            epoch: log.history().last.epoch,
            last_attempt: 0,
            nonce_before_attempt: String::new(),
            last_committed_attempt: 0,
            in_doubt: None,
            commits: Vec::new(),
            log,
        }
    }

    pub fn storage(&self) -> &Storage {
        self.log.storage()
    }

    pub fn history(&self) -> &History {
        self.log.history()
    }

    pub fn anchor(&self) -> Anchor {
        Anchor::of(&self.history().last)
    }

    /// The head, unless a commit that may yet replace it is in doubt.
    pub fn certain_head(&self) -> Option<Id> {
        let head = self.history().head().filter(|_| self.log.is_settled());
        head.map(|head| head.id)
    }

    /// Names a new attempt. It does not touch the store.
    pub fn next_attempt(&mut self, step: u64) -> Id {
        self.last_attempt += 1;
        self.nonce_before_attempt = self.history().last.nonce.clone();
        Id {
            epoch: self.epoch,
            attempt: self.last_attempt,
            seq: self.history().last.seq,
            step,
            nonce: nonce() as u32,
        }
    }

    pub fn nonce_before_attempt(&self) -> &str {
        &self.nonce_before_attempt
    }

    /// Checks the fence and sweeps, before an attempt's shards are written.
    pub fn prepare(&mut self) -> Result<()> {
        self.check_fence()?;
        // What killed saves left goes first, or it could fill the disk before any save succeeds.
        self.sweep();
        Ok(())
    }

    /// For a writer that continues the store's run without having restored its head.
    pub fn go_on_from_head(&mut self) -> Result<()> {
        let Some(head) = self.history().head().cloned() else { return Ok(()) };
        let manifest = match committed_manifest(self.storage(), &head) {
            Ok(manifest) => Some(manifest),
            Err(error) if error.is_damage() => {
                warn(format_args!("the history of metrics starts again: {error}"));
                None
            }
            Err(error) => return Err(error),
        };
        self.go_on_from(&head, manifest.as_ref())
    }

    /// Continues the run of a retained checkpoint, and reads the values that the rules go by.
    pub fn go_on_from(&mut self, entry: &Arc<Entry>, manifest: Option<&Manifest>) -> Result<()> {
        let history = self.log.history();
        // The last writer may have added late values since the caller read the entry.
        let entry = history.find(entry.id).unwrap_or(entry);
        self.retention.read_scores(self.log.storage(), entry, &history.retained)?;
        self.recorder.inherit(entry, manifest);
        Ok(())
    }

    pub fn rules(&self) -> &[Rule] {
        self.retention.rules()
    }

    /// The best values that the rules hold checkpoints of.
    pub fn standings(&self) -> Vec<Standing> {
        self.retention.standings(&self.history().retained)
    }

    /// Has the recorder take in what it was given, which may take a read.
    pub fn catch_up_with_metrics(&mut self) -> Result<()> {
        let storage = self.log.storage();
        let history = self.log.history();
        self.recorder.catch_up(storage, history, |parent| {
            self.retention.read_scores(storage, parent, &history.retained)
        })?;
        self.retention.scores.apply(self.recorder.unsaved());
        Ok(())
    }

    /// What the attempt `id` descends from.
    pub fn ancestry(&self, id: Id) -> Result<Ancestry> {
        self.recorder.ancestry(self.storage(), self.history(), &self.sweeper.spared_ids(), id)
    }

    /// Writes what is new in the history of metrics, and returns all its segments. If only that
    /// fails, it returns `None`: the weights are saved all the same, and the next save tries again.
    pub fn write_history(&mut self, id: Id) -> Result<Option<Vec<Segment>>> {
        if let Ok(segments) = self.recorder.write(self.log.storage(), id) {
            return Ok(Some(segments));
        }
        // This fails if it was the whole store that could not be reached.
        self.check_fence()?;
        match self.recorder.write(self.log.storage(), id) {
            Ok(segments) => Ok(Some(segments)),
            Err(error) => {
                self.check_fence()?;
                warn(format_args!("step {} is saved without its latest metrics: {error}", id.step));
                Ok(None)
            }
        }
    }

    /// The values recorded at `step`, for rules and picks to go by.
    pub fn recorded_at(&self, step: u64) -> BTreeMap<String, f64> {
        self.recorder.values_at(step, &metrics_of(self.rules()))
    }

    /// Writes an attempt's manifest, and makes all its files durable.
    pub fn write_manifest(&self, manifest: &Manifest) -> Result<Entry> {
        let storage = self.storage();
        let key = manifest.id.manifest_key();
        let Sealed { hash, bytes } = sealed::seal_pretty(manifest)?;
        let mut produce = |out: &mut dyn Write| out.write_all(&bytes);
        let uploaded = storage.backend.upload(&key, bytes.len() as u64, &mut produce);
        uploaded.map_err(|error| storage.failed("write", &key, error))?;
        storage.sync_directory(&manifest.id.directory())?;
        storage.sync_directory(CHECKPOINTS)?;
        Ok(Entry::new(hash, manifest))
    }

    /// Makes an attempt the head, once its manifest is written. After a failure it may be called
    /// again, and commits nothing twice.
    pub fn commit(&mut self, entry: &Arc<Entry>, manifest: &Arc<Manifest>) -> Result<()> {
        if let Some((doubted, _)) = &self.in_doubt
            && doubted.id == entry.id
            && self.log.settle()?
        {
            self.record_commit();
            return Ok(());
        }
        let lineage = Lineage::without_reading(entry);
        let listed = Arc::new(entry.abridged());

        let storage = self.storage().clone();
        self.in_doubt = Some((entry.clone(), manifest.clone()));
        self.log.append(|history| {
            require_no_other_writer(&storage, self.epoch, self.last_committed_attempt, history)?;
            let mut record = history.draft(Kind::Commit);
            if !self.retention.rules().is_empty() {
                let mut retained = history.retained.clone();
                retained.push(listed.clone());
                record.drop = self.retention.select_drops(&retained, &lineage);
            }
            record.experiment.clone_from(&manifest.experiment);
            record.attempt = entry.id.attempt;
            record.head = Some(listed.clone());
            Ok(record)
        })?;
        self.record_commit();
        Ok(())
    }

    /// Adds to the head the values that were recorded at its step after its commit.
    pub fn commit_late_values(&mut self, head: Id, values: &BTreeMap<String, f64>) -> Result<()> {
        let storage = self.storage().clone();
        self.log.append_if(|history| {
            require_no_other_writer(&storage, self.epoch, self.last_committed_attempt, history)?;
            let Some(mut entry) = history.head().filter(|entry| entry.id == head).cloned() else {
                return Ok(None);
            };
            let bits = values.iter().map(|(name, value)| (name.clone(), value.to_bits()));
            Arc::make_mut(&mut entry).late.extend(bits);
            Ok(Some(Record { head: Some(entry), ..history.draft(Kind::Metrics) }))
        })?;
        if let Some(entry) = self.log.history().find(head) {
            self.recorder.follow_late_values(entry);
            self.retention.scores.apply(&segments::late_values(entry));
        }
        Ok(())
    }

    /// Clears away an attempt that has failed, and returns the error to report.
    pub fn abandon(&mut self, id: Id, error: Error) -> Error {
        if self.in_doubt.as_ref().is_some_and(|(entry, _)| entry.id == id) {
            if !self.log.is_settled() {
                return error.advise("the next save finds out");
            }
            self.in_doubt = None;
        }
        // A newer writer's sweep pulls files from under an upload, so any error may mean a fence.
        match self.check_fence() {
            Ok(()) => self.sweeper.delete_attempt(id),
            Err(fence) if fence.kind() == ErrorKind::Fenced => {
                self.sweeper.delete_attempt(id);
                return fence;
            }
            Err(_) => self.sweeper.delete_attempt_later(id),
        }
        error
    }

    pub fn take_commits(&mut self) -> Vec<Arc<Entry>> {
        mem::take(&mut self.commits)
    }

    /// Fails if another writer has taken over.
    pub fn check_fence(&mut self) -> Result<()> {
        self.settle()?;
        let storage = self.storage().clone();
        let attempt = self.last_committed_attempt;
        require_no_other_writer(&storage, self.epoch, attempt, self.history())?;
        self.log.catch_up()?;
        require_no_other_writer(&storage, self.epoch, attempt, self.history())
    }

    /// Leftovers cost only space, so a failure here does not fail a save.
    pub fn sweep(&mut self) {
        if let Err(error) = self.sweeper.sweep(&mut self.log) {
            warn(format_args!("old files were left in place: {error}"));
        }
    }

    /// Finds out what became of an earlier attempt that is in doubt.
    fn settle(&mut self) -> Result<()> {
        if self.log.settle()? {
            self.record_commit();
        } else if let Some((entry, _)) = self.in_doubt.take() {
            self.sweeper.delete_attempt(entry.id);
        }
        Ok(())
    }

    /// The attempt that was in doubt is now known to be the head.
    fn record_commit(&mut self) {
        let Some((entry, manifest)) = self.in_doubt.take() else { return };
        self.last_committed_attempt = entry.id.attempt;
        self.sweeper.remember(&manifest);
        self.recorder.follow(&entry, &manifest);
        tracing::info!("committed {} to {}", entry.id, self.storage());
        self.commits.push(entry);
    }
}

/// A commit in our epoch that is not ours can only have been copied in from another store.
fn require_no_other_writer(
    storage: &Storage,
    epoch: u64,
    attempt: u64,
    history: &History,
) -> Result<()> {
    if history.last.epoch == epoch && history.last.attempt == attempt {
        return Ok(());
    }
    Err(fenced(storage, epoch))
}
