//! Any `ObjectStore`, driven from blocking threads.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Read},
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use object_store::{
    Attribute, Attributes, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutOptions, path::Path,
};
use tokio::{runtime::Runtime, sync::Semaphore};

use super::{Backend, Producer, Profile, multipart};
use crate::{Error, threads};

/// `object_store` retries most failures by itself. These tries are for those that it does not: a
/// cut listing, a 409, an upload that the server has forgotten.
const TRIES: u32 = 5;
/// A failure that took this long has been retried enough already.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct ObjectBackend {
    store: Arc<dyn ObjectStore>,
    base: Path,
    /// Text that must not appear in an error, though a server may echo it.
    secrets: Vec<String>,
    takes_content_types: AtomicBool,
    parts_in_flight: Arc<Semaphore>,
}

impl ObjectBackend {
    pub fn new(store: Arc<dyn ObjectStore>, base: Path, secrets: Vec<String>) -> Self {
        let parts_in_flight = Arc::new(Semaphore::new(multipart::PARTS_IN_FLIGHT));
        Self { store, base, secrets, takes_content_types: true.into(), parts_in_flight }
    }

    fn path(&self, key: &str) -> Path {
        self.base
            .parts()
            .chain(key.split('/').filter(|part| !part.is_empty()).map(Into::into))
            .collect()
    }

    fn call<T: Send + 'static, F>(
        &self,
        key: &str,
        request: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        wait(request(self.store.clone(), self.path(key)))?.map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &object_store::Error) -> io::Error {
        use object_store::Error as Object;
        let mut text = error.to_string();
        // Listings report every status as a generic error.
        let has = |status: &str| text.contains(&format!("status code: {status}"));
        let kind = match error {
            Object::NotFound { .. } => ErrorKind::NotFound,
            Object::AlreadyExists { .. } | Object::Precondition { .. } => ErrorKind::AlreadyExists,
            Object::PermissionDenied { .. } | Object::Unauthenticated { .. } => {
                ErrorKind::PermissionDenied
            }
            Object::NotImplemented { .. } | Object::NotSupported { .. } => ErrorKind::Unsupported,
            _ if has("401") || has("403") => ErrorKind::PermissionDenied,
            _ if has("404") => ErrorKind::NotFound,
            _ if has("507") => ErrorKind::StorageFull,
            _ => ErrorKind::Other,
        };
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
        if let Some(root) =
            causes.last().map(ToString::to_string).filter(|root| !text.contains(root))
        {
            text = format!("{text} ({root})");
        }
        let text = self.secrets.iter().fold(text, |text, secret| text.replace(secret, "[hidden]"));
        io::Error::new(kind, text.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// Writes with a content type, or without if the store has none.
    fn typed<T>(&self, key: &str, write: impl Fn(Attributes) -> io::Result<T>) -> io::Result<T> {
        if self.takes_content_types.load(Ordering::Relaxed) {
            let kind = if key.ends_with(".json") {
                "application/json"
            } else {
                "application/octet-stream"
            };
            match write(Attributes::from_iter([(Attribute::ContentType, kind)])) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    self.takes_content_types.store(false, Ordering::Relaxed);
                }
                result => return result,
            }
        }
        write(Attributes::new())
    }

    fn put(&self, key: &str, bytes: &Bytes, mode: &PutMode) -> io::Result<()> {
        self.typed(key, |attributes| {
            let options = PutOptions { mode: mode.clone(), attributes, ..Default::default() };
            let payload = bytes.clone().into();
            self.call(key, async |store, path| {
                store.put_opts(&path, payload, options).await.map(drop)
            })
        })
    }

    fn upload_in_parts(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()> {
        let upload = self.typed(key, |attributes| {
            self.call(key, async |store, path| {
                store.put_multipart_opts(&path, attributes.into()).await
            })
        })?;
        let explain = |error: object_store::Error| self.explain(&error);
        multipart::upload(upload, size, &self.parts_in_flight, &explain, produce)
    }
}

impl Backend for ObjectBackend {
    fn profile(&self) -> Profile {
        Profile { writers: 4, readers: 12, acts_late: true }
    }

    fn list(&self, directory: &str, after: Option<&str>) -> io::Result<Vec<String>> {
        let list = || {
            let offset = after.map(|name| self.path(&format!("{directory}/{name}")));
            self.call(directory, async |store, path| match offset {
                Some(offset) => {
                    let objects = store.list_with_offset(Some(&path), &offset);
                    objects.map_ok(|object| object.location).try_collect().await
                }
                None => {
                    let listing = store.list_with_delimiter(Some(&path)).await?;
                    let objects = listing.objects.into_iter().map(|object| object.location);
                    Ok(objects.chain(listing.common_prefixes).collect::<Vec<_>>())
                }
            })
        };
        let paths = retry(list).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                io::Error::new(error.kind(), format!("the bucket does not exist ({error})"))
            }
            _ => error,
        })?;
        let directory = self.path(directory);
        let name = |path: &Path| Some(path.prefix_match(&directory)?.next()?.as_ref().to_owned());
        Ok(paths.iter().filter_map(name).collect())
    }

    fn size(&self, key: &str) -> io::Result<u64> {
        retry(|| self.call(key, async |store, path| Ok(store.head(&path).await?.size)))
    }

    fn get(&self, key: &str, limit: u64) -> io::Result<Vec<u8>> {
        let get = async move |store: Arc<dyn ObjectStore>, path| {
            let object = store.get(&path).await?;
            if object.meta.size > limit { Ok(None) } else { object.bytes().await.map(Some) }
        };
        let bytes = retry(|| self.call(key, |store, path| async move { get(store, path).await }))?;
        bytes.map(Vec::from).ok_or_else(|| ErrorKind::FileTooLarge.into())
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Box<dyn Read>> {
        let read = || {
            let options = GetOptions { range: Some(range.clone().into()), ..Default::default() };
            self.call(key, async |store, path| {
                store.get_opts(&path, options).await?.into_stream().try_collect().await
            })
        };
        Ok(Box::new(Received(retry(read)?)))
    }

    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.put(key, &Bytes::copy_from_slice(bytes), &PutMode::Create)
    }

    fn replace(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let bytes = Bytes::copy_from_slice(bytes);
        retry(|| self.put(key, &bytes, &PutMode::Overwrite))
    }

    fn upload(&self, key: &str, size: u64, produce: Producer<'_>) -> io::Result<()> {
        if size <= multipart::PART_SIZE {
            let mut bytes = Vec::with_capacity(size as usize);
            produce(&mut bytes)?;
            let bytes = bytes.into();
            return retry(|| self.put(key, &bytes, &PutMode::Overwrite));
        }
        // A shard may rightly take longer than `PATIENCE`, so it always gets a second try.
        match self.upload_in_parts(key, size, produce) {
            Err(error) if may_pass(&error) => retry(|| self.upload_in_parts(key, size, produce)),
            result => result,
        }
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        match retry(|| self.call(key, async |store, path| store.delete(&path).await)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// The runtime that all requests run on, so that callers need none and may block their own.
pub fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let start = || {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(threads::cores()).thread_name("rekindle-io").enable_all().build()
    };
    RUNTIME.get_or_init(start).as_ref().map_err(io::Error::other)
}

pub fn wait<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
    Ok(block_on(runtime()?.spawn(future))?)
}

/// A tokio task that blocks here never yields, so it must not be held to its budget of polls.
pub fn block_on<F: Future>(future: F) -> F::Output {
    pollster::block_on(tokio::task::unconstrained(future))
}

/// Whether the same request might succeed later.
fn may_pass(error: &io::Error) -> bool {
    let is_ours = error.get_ref().is_some_and(|inner| inner.is::<Error>());
    // A request without a condition gets `AlreadyExists` only from a 409.
    !is_ours && matches!(error.kind(), ErrorKind::Other | ErrorKind::AlreadyExists)
}

fn retry<T>(mut request: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let started = Instant::now();
    for tried in 1..TRIES {
        match request() {
            Err(error) if may_pass(&error) && started.elapsed() < PATIENCE => {
                tracing::debug!("trying again: {error}");
                thread::sleep(Duration::from_millis(1 << tried));
            }
            result => return result,
        }
    }
    request()
}

/// A response's body in the pieces that it came in, so that it is copied only once.
struct Received(VecDeque<Bytes>);

impl Read for Received {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.0.pop_front_if(|piece| piece.is_empty()).is_some() {}
        self.0.front_mut().map_or(Ok(0), |piece| piece.reader().read(out))
    }
}
