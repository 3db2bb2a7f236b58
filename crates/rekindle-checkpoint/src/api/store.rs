use std::{fmt, path::Path, slice, sync::Arc};

use object_store::{ObjectStore, memory::InMemory};
use parking_lot::Mutex;
use rekindle_state::MetricHistory;

use crate::{
    Checkpoint, CheckpointInfo, Pick, Progress, Result,
    base::threads::Task,
    format::Entry,
    pipeline::restore::Stored,
    protocol::{
        expiry::retry_if_expired,
        log::{History, Lineage, Log, survey},
        segments,
    },
    session::Saver,
    storage::{ObjectBackend, Storage, base_path},
};

/// The place that holds one experiment's checkpoints. Clones are cheap, and share everything.
///
/// Making one reads and writes nothing. Reading needs only read access, and never disturbs a
/// writer.
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Store, Value};
///
/// let store = Store::memory();
/// assert!(store.head()?.is_none());
///
/// let mut state = Value(1);
/// let saved = Checkpointer::new(&store, "demo").resume(&mut state)?.save(&state)?;
/// let head = store.head()?.expect("a checkpoint was saved");
/// assert_eq!(head.info().id, saved.id);
/// assert_eq!(store.list()?.len(), 1);
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
#[derive(Clone)]
pub struct Store {
    pub(crate) storage: Storage,
    /// The claim that [`save_model_checkpoint`](crate::save_model_checkpoint) saves under.
    pub(crate) claim: Arc<Mutex<Option<Saver>>>,
}

impl Store {
    /// The store in a directory, or at a `file://`, `s3://`, `gs://` or `az://` URL.
    ///
    /// A writer creates a missing directory. For a reader it is an error, since it may be a typing
    /// mistake or a disk that is not mounted. A cloud needs the feature `aws`, `gcp` or `azure`, and
    /// is set up by its usual environment variables.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the location or a cloud's settings are
    /// malformed, and [`Unsupported`](crate::ErrorKind::Unsupported) if the scheme is unknown or
    /// its feature is off.
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        Storage::open(location.as_ref(), &[]).map(Self::new)
    }

    /// Like [`open`](Self::open), with options that win over the environment.
    ///
    /// They are `object_store`'s configuration keys for that cloud, such as `endpoint`, `region`
    /// and `timeout`. Any other name is an error.
    ///
    /// # Errors
    ///
    /// As [`open`](Self::open), and [`InvalidInput`](crate::ErrorKind::InvalidInput) for an unknown
    /// option, or any option for a directory.
    pub fn open_with(
        location: impl AsRef<Path>,
        options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let options: Vec<(String, String)> =
            options.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Storage::open(location.as_ref(), &options).map(Self::new)
    }

    /// Like [`open`](Self::open), but creates a missing directory at once, so that a reader finds
    /// an empty store.
    ///
    /// # Errors
    ///
    /// As [`open`](Self::open). Also [`Unavailable`](crate::ErrorKind::Unavailable) if the
    /// directory cannot be made, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is part
    /// of another store.
    pub fn create(location: impl AsRef<Path>) -> Result<Self> {
        let store = Self::open(location)?;
        Log::prepare(&store.storage)?;
        Ok(store)
    }

    /// An empty store that lasts as long as its clones do.
    pub fn memory() -> Self {
        let backend = ObjectBackend::new(Arc::new(InMemory::new()), "".into());
        Self::new(Storage::new("memory", backend))
    }

    /// The store under `base` in any `ObjectStore` that has `PutMode::Create`. Slashes around
    /// `base` do not matter.
    ///
    /// Durability is then that store's business: a `LocalFileSystem` syncs only if it was built
    /// `with_fsync`. Requests run on a tokio runtime of this crate's own.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `base` is not a valid object path.
    pub fn from_object_store(store: Arc<dyn ObjectStore>, base: &str) -> Result<Self> {
        let path = base_path(base)?;
        let name = format!("{store}/{path}");
        Ok(Self::new(Storage::new(name, ObjectBackend::new(store, path))))
    }

    /// Has `report` called, from any thread, as tensors are saved, restored or verified. It should
    /// return quickly, and not touch the tensors.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.storage.observer = Some(Arc::new(report));
        self
    }

    /// The head: the checkpoint that a run would resume from.
    ///
    /// `None` is proven by a listing. A store that is missing, unreachable or half copied is an
    /// error.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the store is missing, cannot be reached
    ///   or refuses.
    /// - [`Incomplete`](crate::ErrorKind::Incomplete) if part of the log is missing, as in a copy
    ///   that has not finished.
    /// - [`Corrupt`](crate::ErrorKind::Corrupt) if the log or the manifest is damaged.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the store is in a newer format, or is
    ///   one of syvain-training-utils.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the location is part of a store, such
    ///   as one checkpoint's directory.
    /// - [`Expired`](crate::ErrorKind::Expired) if a writer drops the head every time before its
    ///   manifest is read.
    pub fn head(&self) -> Result<Option<Checkpoint>> {
        retry_if_expired(|| {
            let last = survey::last_record(&self.storage)?;
            let Some(head) = last.and_then(|last| last.head) else { return Ok(None) };
            let stored = Stored::open(&self.storage, &head)?;
            let info = CheckpointInfo::with_manifest(&head, &stored.manifest);
            Ok(Some(Checkpoint::new(stored, info)))
        })
    }

    /// [`head`](Self::head), without blocking.
    ///
    /// # Errors
    ///
    /// As [`head`](Self::head).
    pub async fn head_async(&self) -> Result<Option<Checkpoint>> {
        let store = self.clone();
        Task::spawn(move || store.head()).await
    }

    /// The checkpoint that `pick` names.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is none. Otherwise, as
    /// [`head`](Self::head).
    pub fn checkpoint(&self, pick: &Pick) -> Result<Checkpoint> {
        retry_if_expired(|| {
            let history = survey::history(&self.storage)?;
            let entry = pick.among(&history.retained, &self.storage)?;
            let stored = Stored::open(&self.storage, &entry)?;
            Ok(Checkpoint::new(stored, self.info_of(&entry, &history)?))
        })
    }

    /// The retained checkpoints, in the order in which each last became the head.
    ///
    /// # Errors
    ///
    /// As [`head`](Self::head), for the log.
    pub fn list(&self) -> Result<Vec<CheckpointInfo>> {
        let history = survey::history(&self.storage)?;
        let lineage = Lineage::of(&self.storage, &history)?;
        CheckpointInfo::of_all(&self.storage, &history.retained, &lineage)
    }

    /// The curves and events of a run, from its start to the checkpoint that `pick` names. A
    /// checkpoint that was saved without [metrics](crate::Metrics) has none.
    ///
    /// If a file of the history is damaged, the rest is returned with a warning. An event named
    /// `history` then marks the gap.
    ///
    /// ```
    /// use rekindle_checkpoint::{Checkpointer, Components, Metrics, Pick, Store};
    ///
    /// let store = Store::memory();
    /// let metrics = Metrics::new();
    /// let mut step = 0;
    /// let checkpointer = Checkpointer::new(&store, "demo").keep_last(1);
    /// let mut run = checkpointer.resume(&mut Components::new().with_step(&mut step))?;
    /// for loss in [0.9, 0.5] {
    ///     step += 1;
    ///     metrics.record(step, "loss", loss)?;
    ///     run.save(&Components::new().with_step(&mut step).with_metrics(&metrics))?;
    /// }
    /// assert_eq!(store.history(&Pick::Head)?.series("loss"), [(1, 0.9), (2, 0.5)]);
    /// # Ok::<(), rekindle_checkpoint::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`checkpoint`](Self::checkpoint).
    pub fn history(&self, pick: &Pick) -> Result<MetricHistory> {
        retry_if_expired(|| {
            let retained = survey::history(&self.storage)?.retained;
            let entry = pick.among(&retained, &self.storage)?;
            segments::history_of(&self.storage, &entry)
        })
    }

    /// The stores that lie directly within this location, by name: the runs in a folder of runs.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the location cannot be listed.
    pub fn stores_within(&self) -> Result<Vec<(String, Self)>> {
        let mut names = self.storage.list("", None)?;
        names.sort();
        let mut stores = Vec::new();
        for name in names {
            let storage = self.storage.within(&name);
            if survey::has_log(&storage)? {
                stores.push((name, Self::new(storage)));
            }
        }
        Ok(stores)
    }

    /// Describes `entry`, and finds out whether a rollback has abandoned it.
    pub(crate) fn info_of(&self, entry: &Arc<Entry>, history: &History) -> Result<CheckpointInfo> {
        let head = history.head().unwrap_or(entry);
        let lineage = Lineage::trace(&self.storage, head, slice::from_ref(entry))?;
        let mut described =
            CheckpointInfo::of_all(&self.storage, slice::from_ref(entry), &lineage)?;
        Ok(described.remove(0))
    }

    pub(crate) fn new(storage: Storage) -> Self {
        Self { storage, claim: Arc::default() }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.storage.fmt(f)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.storage).finish()
    }
}
