use std::{fmt, path::Path, sync::Arc};

use object_store::{ObjectStore, memory::InMemory};
use parking_lot::Mutex;

use crate::{
    Checkpoint, CheckpointInfo, ErrorKind, Pick, Progress, Result,
    load::Stored,
    log::{Log, survey},
    storage::{ObjectBackend, Storage, base_path},
    threads::Task,
    writer::Writer,
};

/// How often a reader follows a head that is dropped under it.
const CHASES: usize = 10;

/// The place that holds one experiment's checkpoints. Clones are cheap, and share everything.
///
/// Making one reads and writes nothing. Reading needs only read access, and never disturbs a
/// writer.
#[derive(Clone)]
pub struct Store {
    pub(crate) storage: Storage,
    /// The claim that [`save_model_checkpoint`](crate::save_model_checkpoint) saves under.
    pub(crate) claim: Arc<Mutex<Option<Writer>>>,
}

impl Store {
    /// The store in a directory, or at a `file://`, `s3://`, `gs://` or `az://` URL.
    ///
    /// A writer creates a missing directory. For a reader it is an error, since it may be a typing
    /// mistake or a disk that is not mounted. A cloud needs the feature `aws`, `gcp` or `azure`, and
    /// is set up by its usual environment variables.
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        Storage::open(location.as_ref(), &[]).map(Self::new)
    }

    /// Like [`open`](Self::open), with options that win over the environment.
    ///
    /// They are `object_store`'s configuration keys for that cloud, such as `endpoint`, `region`
    /// and `timeout`. Any other name is an error.
    pub fn open_with(
        location: impl AsRef<Path>,
        options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let options = options.into_iter().map(|(name, value)| (name.into(), value.into()));
        Storage::open(location.as_ref(), &Vec::from_iter(options)).map(Self::new)
    }

    /// Like [`open`](Self::open), but creates a missing directory at once, so that a reader finds
    /// an empty store.
    pub fn create(location: impl AsRef<Path>) -> Result<Self> {
        Self::open(location).and_then(|store| Log::prepare(&store.storage).map(|()| store))
    }

    /// An empty store that lasts as long as its clones do.
    pub fn memory() -> Self {
        Self::new(Storage::new("memory", ObjectBackend::new(Arc::new(InMemory::new()), "".into())))
    }

    /// The store under `base` in any `ObjectStore` that has `PutMode::Create`. Slashes around
    /// `base` do not matter.
    ///
    /// Durability is then that store's business: a `LocalFileSystem` syncs only if it was built
    /// `with_fsync`. Requests run on a tokio runtime of this crate's own.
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
    pub fn head(&self) -> Result<Option<Checkpoint>> {
        chase(|| {
            let head = survey::last_record(&self.storage)?.and_then(|last| last.head);
            head.map(|head| Stored::open(&self.storage, &head).map(Checkpoint::new)).transpose()
        })
    }

    /// [`head`](Self::head), without blocking.
    pub async fn head_async(&self) -> Result<Option<Checkpoint>> {
        let store = self.clone();
        Task::spawn(move || store.head()).await
    }

    /// The checkpoint that `pick` names, or [`NotFound`](ErrorKind::NotFound).
    pub fn checkpoint(&self, pick: &Pick) -> Result<Checkpoint> {
        chase(|| {
            let entry = pick.among(&survey::history(&self.storage)?.retained, &self.storage)?;
            Stored::open(&self.storage, &entry).map(Checkpoint::new)
        })
    }

    /// The retained checkpoints, in the order in which each last became the head.
    pub fn list(&self) -> Result<Vec<CheckpointInfo>> {
        let retained = survey::history(&self.storage)?.retained;
        Ok(retained.iter().map(|entry| CheckpointInfo::new(entry)).collect())
    }

    pub(crate) fn new(storage: Storage) -> Self {
        Self { storage, claim: Arc::default() }
    }
}

/// Runs `read` again while a live writer drops the checkpoint that it has picked.
pub(crate) fn chase<T>(mut read: impl FnMut() -> Result<T>) -> Result<T> {
    let is_final =
        |result: &Result<T>| !result.as_ref().is_err_and(|e| e.kind() == ErrorKind::Expired);
    (1..CHASES).map(|_| read()).find(is_final).unwrap_or_else(read)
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
