//! An object store in memory, each call of which a test can fail, stall or interleave.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::RwLock;
use rekindle_checkpoint::{
    Store,
    object_store::{memory::InMemory, path::Path, *},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Get,
    List,
    Create,
    Put,
    Delete,
    StartUpload,
    /// With its size.
    Part(usize),
    Complete,
    Abort,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub op: Op,
    pub key: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The request never arrives.
    Before,
    /// The store acts, and the reply is lost.
    After,
    /// The server answers 404.
    NotFound,
    /// The server answers 403, which no client retries.
    Denied,
    /// The server answers 507.
    Full,
    /// A `Create` overwrites.
    IgnoreCondition,
}

type Hook = Arc<dyn Fn(&Call) -> Option<Fault> + Send + Sync>;

/// One client of a store. Clones are the same client.
#[derive(Clone, Default)]
pub struct Flaky {
    pub objects: Arc<InMemory>,
    pub bytes_read: Arc<AtomicU64>,
    hook: Arc<RwLock<Option<Hook>>>,
}

impl Flaky {
    pub fn store(&self) -> Store {
        Store::from_object_store(Arc::new(self.clone()), "base").unwrap()
    }

    /// Another client of the same objects, with no hook.
    pub fn other(&self) -> Self {
        Self { objects: self.objects.clone(), ..Self::default() }
    }

    /// `hook` runs before each call, and may block.
    pub fn on_call(&self, hook: impl Fn(&Call) -> Option<Fault> + Send + Sync + 'static) {
        *self.hook.write() = Some(Arc::new(hook));
    }

    pub fn heal(&self) {
        *self.hook.write() = None;
    }

    /// The keys below `prefix`, from the base.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let objects = self.objects.list(Some(&format!("base/{prefix}").into()));
        let keys = objects.map_ok(|object| object.location.as_ref()["base/".len()..].to_owned());
        pollster::block_on(keys.try_collect()).unwrap()
    }

    /// Every object, by its full key.
    pub fn contents(&self) -> BTreeMap<Path, Bytes> {
        let read = |object: ObjectMeta| async {
            let bytes = self.objects.get(&object.location).await?.bytes().await?;
            Ok((object.location, bytes))
        };
        pollster::block_on(self.objects.list(None).and_then(read).try_collect()).unwrap()
    }

    /// Deletes every object, and puts `contents` in their place.
    pub fn replace_contents(&self, contents: &BTreeMap<Path, Bytes>) {
        for key in self.keys("") {
            pollster::block_on(self.objects.delete(&format!("base/{key}").into())).unwrap();
        }
        for (key, bytes) in contents {
            pollster::block_on(self.objects.put(key, bytes.clone().into())).unwrap();
        }
    }

    async fn fault(&self, op: Op, key: &Path) -> Option<Fault> {
        let (hook, call) = (self.hook.read().clone()?, Call { op, key: key.to_string() });
        tokio::task::spawn_blocking(move || hook(&call)).await.unwrap()
    }

    async fn call<T>(&self, op: Op, key: &Path, act: impl Future<Output = Result<T>>) -> Result<T> {
        suffer(self.fault(op, key).await, act).await
    }

    fn listing(
        &self,
        prefix: Option<&Path>,
        all: BoxStream<'static, Result<ObjectMeta>>,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let (client, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        stream::once(async move { client.call(Op::List, &prefix, async { Ok(all) }).await })
            .try_flatten()
            .boxed()
    }
}

async fn suffer<T>(fault: Option<Fault>, act: impl Future<Output = Result<T>>) -> Result<T> {
    let lost = || Error::Generic { store: "flaky", source: "the connection was reset".into() };
    match fault {
        Some(Fault::Before) => Err(lost()),
        Some(Fault::After) => act.map(|_| Err(lost())).await,
        Some(Fault::NotFound) => Err(Error::NotFound { path: String::new(), source: "404".into() }),
        Some(Fault::Denied) => {
            Err(Error::PermissionDenied { path: String::new(), source: "403".into() })
        }
        Some(Fault::Full) => {
            Err(Error::Generic { store: "flaky", source: "status code: 507".into() })
        }
        Some(Fault::IgnoreCondition) | None => act.await,
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl ObjectStore for Flaky {
    async fn put_opts(
        &self,
        key: &Path,
        payload: PutPayload,
        mut options: PutOptions,
    ) -> Result<PutResult> {
        let fault = self
            .fault(if options.mode == PutMode::Create { Op::Create } else { Op::Put }, key)
            .await;
        if fault == Some(Fault::IgnoreCondition) {
            options.mode = PutMode::Overwrite;
        }
        suffer(fault, self.objects.put_opts(key, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        key: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let inner =
            self.call(Op::StartUpload, key, self.objects.put_multipart_opts(key, options)).await?;
        Ok(Box::new(Upload { client: self.clone(), key: key.clone(), inner }))
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        let has_body = !options.head;
        let got = self.call(Op::Get, key, self.objects.get_opts(key, options)).await?;
        self.bytes_read
            .fetch_add(u64::from(has_body) * (got.range.end - got.range.start), Ordering::Relaxed);
        Ok(got)
    }

    async fn get_ranges(&self, key: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.call(Op::Get, key, self.objects.get_ranges(key, ranges)).await
    }

    fn delete_stream(
        &self,
        keys: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let client = self.clone();
        let delete = move |key: Path| {
            let client = client.clone();
            async move {
                client
                    .call(Op::Delete, &key, client.objects.delete(&key))
                    .await
                    .map(|()| key.clone())
            }
        };
        keys.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.listing(prefix, self.objects.list(prefix))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.listing(prefix, self.objects.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call(
            Op::List,
            &prefix.cloned().unwrap_or_default(),
            self.objects.list_with_delimiter(prefix),
        )
        .await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.call(Op::Put, to, self.objects.copy_opts(from, to, options)).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.call(Op::Put, to, self.objects.rename_opts(from, to, options)).await
    }
}

#[derive(Debug)]
struct Upload {
    client: Flaky,
    key: Path,
    inner: Box<dyn MultipartUpload>,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (client, key, op) =
            (self.client.clone(), self.key.clone(), Op::Part(data.content_length()));
        let part = self.inner.put_part(data);
        async move { client.call(op, &key, part).await }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.client.call(Op::Complete, &self.key, self.inner.complete()).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.client.call(Op::Abort, &self.key, self.inner.abort()).await
    }
}

impl fmt::Display for Flaky {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("flaky")
    }
}

impl fmt::Debug for Flaky {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
