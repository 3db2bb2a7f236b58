//! The one party that may commit to a store, for as long as no other takes over.

use std::{collections::BTreeMap, io::Write, sync::Arc};

use jiff::Timestamp;
use rekindle_runtime::CANDLE_VERSION;
use rekindle_state::Difference;

use crate::{
    CheckpointInfo, Error, ErrorKind, Keep, Result, SaveOptions,
    format::{
        self, CHECKPOINTS, Id, Manifest,
        manifest::{CHUNK_SIZE, Change, Curriculum, Origin},
    },
    log::Kind,
    log::{Entry, History, Log},
    retention,
    save::{self, Capture, Contents, Reusable, Rules},
    storage::Storage,
    sweep::Sweeper,
};

pub type OnCommit = Box<dyn FnMut(&CheckpointInfo) + Send>;

/// What a writer does at every save.
#[derive(Default)]
pub struct Policy {
    pub keep: Vec<Keep>,
    pub allow_non_finite: bool,
    pub on_commit: Vec<OnCommit>,
}

/// What a writer records at every save.
#[derive(Default)]
pub struct About {
    pub experiment: String,
    pub run_id: String,
    pub candle_version: String,
    pub curriculum: Option<Curriculum>,
    /// Recorded until the first commit.
    pub changed: Vec<Change>,
    pub origin: Option<Origin>,
}

pub struct Writer {
    pub policy: Policy,
    pub about: About,
    /// The head, if this writer has written or verified every byte of it.
    pub sound_head: Option<Arc<Manifest>>,
    storage: Storage,
    log: Log,
    sweeper: Sweeper,
    epoch: u64,
    attempt: u64,
    /// The attempt whose record is unsettled.
    in_doubt: Option<Arc<Manifest>>,
}

impl Writer {
    /// `log` ends with the caller's claim.
    pub fn new(storage: &Storage, log: Log, policy: Policy) -> Self {
        let (run_id, candle_version) = (rekindle_runtime::generate_run_id(), CANDLE_VERSION.into());
        let experiment = log.history().last.experiment.clone();
        Self {
            policy,
            about: About { experiment, run_id, candle_version, ..About::default() },
            sound_head: None,
            storage: storage.clone(),
            sweeper: Sweeper::new(storage),
            epoch: log.history().last.epoch,
            attempt: 0,
            in_doubt: None,
            log,
        }
    }

    pub fn history(&self) -> &History {
        self.log.history()
    }

    pub fn save(&mut self, capture: &Capture, options: &SaveOptions) -> Result<CheckpointInfo> {
        options.validate()?;
        let id = self.begin(capture.step)?;
        let reuse =
            self.sound_head.as_deref().filter(|_| !options.full_rewrite).map(Reusable::all_of);
        let rules = Rules {
            allow_non_finite: self.policy.allow_non_finite,
            reuse: reuse.as_ref(),
            rank: 0,
        };
        let contents = save::write_all(&self.storage, id, capture, rules);
        self.conclude(id, contents, options).inspect(|_| self.sweep())
    }

    /// Starts an attempt, whose shards may then be written.
    pub fn begin(&mut self, step: u64) -> Result<Id> {
        self.settle()?;
        // What killed saves left goes first, or it could fill the disk before any save succeeds.
        self.sweep();
        self.check_fence()?;
        self.attempt += 1;
        let (epoch, attempt, seq) = (self.epoch, self.attempt, self.history().last.seq);
        Ok(Id { epoch, attempt, seq, step, nonce: format::nonce() as u32 })
    }

    /// Commits an attempt or, if any part of it has failed, clears it away.
    pub fn conclude(
        &mut self,
        id: Id,
        contents: Result<Contents>,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        let uploaded = contents.and_then(|contents| self.upload(id, contents, options));
        let committed = uploaded.and_then(|(entry, manifest)| {
            self.in_doubt = Some(manifest.clone());
            self.commit(entry).map(|()| self.committed(manifest))
        });
        committed.map_err(|error| self.clean_up(id, error))
    }

    /// Has the next commit record what a resume was allowed to change.
    pub fn record_changes(&mut self, changed: &[Difference]) {
        self.about.changed.extend(changed.iter().cloned().map(|difference| Change {
            name: difference.name,
            from: difference.stored,
            to: difference.live,
        }));
    }

    /// Saves unless the head holds exactly this already.
    pub fn save_if_changed(&mut self, capture: &Capture) -> Result<Option<CheckpointInfo>> {
        self.settle()?;
        if self.sound_head.as_ref().map_or(Ok(false), |head| capture.is_stored_in(head))? {
            return self.leave_as_it_is().map(|()| None);
        }
        self.save(capture, &SaveOptions::new()).map(Some)
    }

    /// What is left of a save when the head holds the state already.
    pub fn leave_as_it_is(&mut self) -> Result<()> {
        self.settle()?;
        self.sweep();
        self.check_fence()
    }

    fn upload(
        &self,
        id: Id,
        contents: Contents,
        options: &SaveOptions,
    ) -> Result<(Entry, Arc<Manifest>)> {
        let Contents { world_size, files, components } = contents;
        let versions =
            [("candle", &*self.about.candle_version), ("rekindle", env!("CARGO_PKG_VERSION"))];
        let manifest = Manifest {
            format: format::VERSION,
            id,
            experiment: self.about.experiment.clone(),
            run_id: self.about.run_id.clone(),
            step: id.step,
            created: Timestamp::now(),
            label: options.label.clone(),
            metrics: options.metrics.clone(),
            curriculum: self.about.curriculum,
            changed: self.about.changed.clone(),
            origin: self.about.origin.clone(),
            versions: BTreeMap::from(versions.map(|(name, version)| (name.into(), version.into()))),
            world_size,
            chunk_size: CHUNK_SIZE,
            files,
            components,
        };
        let (key, (hash, bytes)) = (id.manifest_key(), manifest.seal()?);
        let mut produce = |out: &mut dyn Write| out.write_all(&bytes);
        let uploaded = self.storage.backend.upload(&key, bytes.len() as u64, &mut produce);
        uploaded.map_err(|error| self.storage.failed("write", &key, &error))?;
        self.storage.sync_directory(&id.directory())?;
        self.storage.sync_directory(CHECKPOINTS)?;
        Ok((Entry { pinned: options.pin, ..Entry::new(hash, &manifest) }, manifest.into()))
    }

    fn commit(&mut self, entry: Entry) -> Result<()> {
        let entry = Arc::new(entry);
        self.log.append(|history| {
            require_epoch(&self.storage, self.epoch, history)?;
            let mut record = history.draft(Kind::Commit);
            if !self.policy.keep.is_empty() {
                let retained = [&history.retained[..], std::slice::from_ref(&entry)].concat();
                record.drop = retention::to_drop(&self.policy.keep, &retained);
            }
            record.experiment.clone_from(&self.about.experiment);
            record.attempt = entry.id.attempt;
            record.head = Some(entry.clone());
            Ok(record)
        })
    }

    fn committed(&mut self, manifest: Arc<Manifest>) -> CheckpointInfo {
        let entry = self.history().head().expect("a commit has just been appended");
        let info = CheckpointInfo::new(entry);
        self.in_doubt = None;
        self.about.changed.clear();
        self.sweeper.remember(&manifest);
        self.sound_head = Some(manifest);
        tracing::info!("committed {} to {}", info.id, self.storage);
        self.policy.on_commit.iter_mut().for_each(|on_commit| on_commit(&info));
        info
    }

    fn clean_up(&mut self, id: Id, error: Error) -> Error {
        if !self.log.is_settled() {
            return error.advise("the next save finds out");
        }
        self.in_doubt = None;
        // A newer writer's sweep pulls files from under an upload, so any error may mean a fence.
        let fence = self.check_fence();
        let is_reachable =
            !fence.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
        self.sweeper.abandon(id, is_reachable);
        fence.err().filter(|fence| fence.kind() == ErrorKind::Fenced).unwrap_or(error)
    }

    fn settle(&mut self) -> Result<()> {
        let is_in = self.log.settle()?;
        match self.in_doubt.take() {
            Some(manifest) if is_in => drop(self.committed(manifest)),
            Some(manifest) => self.sweeper.abandon(manifest.id, true),
            None => {}
        }
        Ok(())
    }

    pub fn check_fence(&mut self) -> Result<()> {
        require_epoch(&self.storage, self.epoch, self.history())?;
        self.log.catch_up()?;
        require_epoch(&self.storage, self.epoch, self.history())
    }

    /// Litter costs only space, so a failure here does not fail a save.
    pub fn sweep(&mut self) {
        if let Err(error) = self.sweeper.sweep(&mut self.log) {
            tracing::warn!("old files were left in place: {error}");
        }
    }
}

pub fn require_epoch(storage: &Storage, epoch: u64, history: &History) -> Result<()> {
    if history.last.epoch == epoch { Ok(()) } else { Err(fenced(storage, epoch)) }
}

pub fn fenced(storage: &Storage, epoch: u64) -> Error {
    let message = format_args!(
        "another writer took over {storage} after this one (log record {epoch}), which can no \
         longer save; stop this process, or give each run a store of its own"
    );
    Error::new(ErrorKind::Fenced, message)
}

/// How a store's experiment differs from the caller's, if it does.
pub fn other_experiment(history_says: &str, experiment: &str) -> Option<Difference> {
    let differs = !history_says.is_empty() && history_says != experiment;
    differs.then(|| {
        Difference::new(
            "experiment",
            format_args!("{history_says:?}"),
            format_args!("{experiment:?}"),
        )
    })
}

/// Checks a name that goes into every log record.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    const LIMIT: usize = 256;
    if name.trim().is_empty() || name.len() > LIMIT {
        let found = name.len();
        return Err(Error::invalid(format_args!(
            "{what} must not be blank or over {LIMIT} bytes long, and has {found}"
        )));
    }
    Ok(())
}
