//! One suite, run unchanged on every kind of store.

use std::sync::{Arc, Barrier, LazyLock};

use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt, local::LocalFileSystem, memory::InMemory};
use tokio::runtime::Runtime;

use crate::support::*;

/// A new, empty store, and a way to its objects that does not go through rekindle.
pub struct Place {
    pub store: Store,
    pub objects: Arc<dyn ObjectStore>,
    pub directory: Option<tempfile::TempDir>,
}

impl Place {
    fn memory() -> Result<Self> {
        let objects: Arc<dyn ObjectStore> = Arc::new(InMemory::new());
        Ok(Self { store: Store::from_object_store(objects.clone(), "")?, objects, directory: None })
    }

    fn directory() -> Result<Self> {
        let directory = tempdir()?;
        let objects = Arc::new(LocalFileSystem::new_with_prefix(&directory)?);
        Ok(Self { store: Store::open(&directory)?, objects, directory: Some(directory) })
    }

    /// It takes no content types, and keeps emptied directories.
    fn local_file_system() -> Result<Self> {
        let Self { objects, directory, .. } = Self::directory()?;
        Ok(Self { store: Store::from_object_store(objects.clone(), "/")?, objects, directory })
    }

    #[cfg(feature = "aws")]
    fn minio() -> Result<Self> {
        let endpoint = loopback("AWS_ENDPOINT_URL")?;
        let builder = object_store::aws::AmazonS3Builder::from_env().with_endpoint(endpoint);
        Self::served("s3", builder.with_bucket_name("tests").with_allow_http(true).build()?)
    }

    #[cfg(feature = "azure")]
    fn azurite() -> Result<Self> {
        let builder = object_store::azure::MicrosoftAzureBuilder::new()
            .with_endpoint(loopback("AZURE_STORAGE_ENDPOINT")?)
            .with_account(std::env::var("AZURE_STORAGE_ACCOUNT")?)
            .with_access_key(std::env::var("AZURE_STORAGE_KEY")?);
        Self::served("az", builder.with_container_name("tests").with_allow_http(true).build()?)
    }

    #[cfg(any(feature = "aws", feature = "azure"))]
    fn served(scheme: &str, bucket: impl ObjectStore) -> Result<Self> {
        let base = format!("runs/é {:016x}", fastrand::u64(..));
        let store = Store::open(format!("{scheme}://tests/{base}"))?;
        let base = object_store::path::Path::parse(base)?;
        let objects = Arc::new(object_store::prefix::PrefixStore::new(bucket, base));
        Ok(Self { store, objects, directory: None })
    }

    fn with_objects<T>(
        &self,
        use_them: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> Result<T> {
        // A client's connections belong to the runtime that made them.
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        Ok(RUNTIME.block_on(use_them(&*self.objects))?)
    }

    fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        let mut keys: Vec<String> = self.with_objects(async |objects| {
            objects
                .list(Some(&prefix.into()))
                .map_ok(|object| object.location.to_string())
                .try_collect()
                .await
        })?;
        keys.sort();
        Ok(keys)
    }

    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.with_objects(async |objects| objects.put(&key.into(), bytes.into()).await.map(drop))
    }

    fn get(&self, key: &str) -> Result<Vec<u8>> {
        self.with_objects(async |objects| Ok(objects.get(&key.into()).await?.bytes().await?.into()))
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.with_objects(async |objects| objects.delete(&key.into()).await)
    }
}

/// These tests must never reach a real cloud.
#[cfg(any(feature = "aws", feature = "azure"))]
fn loopback(variable: &str) -> Result<String> {
    let endpoint = std::env::var(variable).unwrap_or_default();
    anyhow::ensure!(endpoint.starts_with("http://127.0.0.1:"), "run this by `cargo xtask servers`");
    Ok(endpoint)
}

fn an_empty_store_is_a_fresh_start_and_reading_it_writes_nothing(place: &Place) -> Result<()> {
    assert_eq!(head_step(&place.store)?, None);
    assert!(place.keys("")?.is_empty());
    assert!(start(writer(&place.store)).resumed().is_none());
    assert_eq!(head_step(&place.store)?, None);
    Ok(())
}

fn the_last_commit_is_resumed_whatever_its_step(place: &Place) -> Result<()> {
    let saved = save_steps(&place.store, [5, 9, 7]);
    let mut model = Model::blank();
    let run = writer(&place.store).resume(&mut model)?;
    assert_eq!((model.whole_step(), &run.resumed().unwrap().checkpoint), (7, &saved[2]));
    Ok(())
}

fn a_shard_of_several_parts_and_chunks_comes_back(place: &Place) -> Result<()> {
    const LEN: usize = (17 << 20) / 4 + 3;
    let (mut model, mut restored) = (Model::sized(LEN), Model::sized(LEN));
    writer(&place.store).resume(&mut model)?.save(model.go_to(1))?;
    writer(&place.store).resume(&mut restored)?;
    assert_eq!(restored.whole_step(), 1);
    Ok(())
}

fn a_slow_older_writer_cannot_move_the_head_back(place: &Place) -> Result<()> {
    let mut older = start(writer(&place.store));
    older.save(&Model::at(1))?;
    assert_eq!(head_step(&place.store)?, Some(1), "a reader does not fence");
    older.save(&Model::at(2))?;
    save_steps(&place.store, [10]);
    let before = place.keys("")?;
    for _ in 0..2 {
        fails(older.save(&Model::at(3)), ErrorKind::Fenced, "another writer took over");
    }
    assert_eq!((head_step(&place.store)?, place.keys("")?), (Some(10), before));
    Ok(())
}

fn of_writers_that_claim_at_once_exactly_one_can_save(place: &Place) -> Result<()> {
    let barrier = Barrier::new(4);
    let claim = || {
        barrier.wait();
        start(writer(&place.store))
    };
    let runs = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(claim)).map(|thread| thread.join().unwrap())
    });
    let outcomes = runs.map(|mut run| run.save(&Model::at(1)).err().map(|error| error.kind()));
    assert_eq!(outcomes.iter().flatten().collect::<Vec<_>>(), [&ErrorKind::Fenced; 3]);
    Ok(())
}

fn retention_deletes_what_no_kept_checkpoint_needs_and_nothing_else(place: &Place) -> Result<()> {
    let mut run = start(writer(&place.store).keep_last(2));
    let first = run.save(&Model::at(9))?.id;
    let notes = format!("checkpoints/{first}/notes.txt");
    place.put(&notes, "mine".into())?;
    let later = [8, 7, 6].map(|step| run.save(&Model::at(step)).unwrap().id);

    let mut expected = vec![notes, format!("checkpoints/{first}/model-r0000-01.safetensors")];
    for id in &later[1..] {
        expected.extend(
            ["manifest.json", "model-r0000-00.safetensors"]
                .map(|file| format!("checkpoints/{id}/{file}")),
        );
    }
    expected.sort();
    assert_eq!((place.keys("checkpoints")?, head_step(&place.store)?), (expected, Some(6)));
    Ok(())
}

fn a_reader_whose_checkpoint_is_dropped_is_told_so(place: &Place) -> Result<()> {
    let mut run = start(writer(&place.store).keep_last(1));
    run.save(&Model::at(1))?;
    let slow = place.store.head()?.unwrap();
    run.save(&Model::at(2))?;
    fails(slow.restore(&mut Model::blank()), ErrorKind::Expired, "dropped");
    Ok(())
}

fn damage_is_an_error_that_names_the_file(place: &Place) -> Result<()> {
    save_steps(&place.store, [1]);
    for key in place.keys("checkpoints")? {
        let sound = place.get(&key)?;
        let mut flipped = sound.clone();
        flipped[sound.len() - 5] ^= 1;
        for damaged in
            [Some(flipped), Some(sound[..sound.len() - 1].into()), Some(Vec::new()), None]
        {
            damaged.map_or_else(|| place.delete(&key), |bytes| place.put(&key, bytes))?;
            fails(head_step(&place.store), ErrorKind::Corrupt, &key);
        }
        place.put(&key, sound)?;
    }
    assert_eq!(head_step(&place.store)?, Some(1));
    Ok(())
}

fn a_cut_log_is_neither_resumed_nor_swept(place: &Place) -> Result<()> {
    save_steps(&place.store, [1, 2]);
    for record in place.keys("log")?.iter().rev() {
        place.delete(record)?;
        let before = place.keys("")?;
        fails(head_step(&place.store), ErrorKind::Incomplete, "finish copying");
        fails(
            writer(&place.store).resume(&mut Model::blank()),
            ErrorKind::Incomplete,
            "is missing",
        );
        assert_eq!(place.keys("")?, before);
    }
    Ok(())
}

fn pins_and_prunes_let_a_writer_go_on_and_a_rollback_fences_it(place: &Place) -> Result<()> {
    let (store, mut run) = (&place.store, start(writer(&place.store).keep_last(2)));
    run.save(&Model::at(1))?;
    store.pin(&Pick::Head)?;
    (2..5).try_for_each(|step| run.save(&Model::at(step)).map(drop))?;
    assert_eq!(steps(store.list()?), [1, 3, 4]);
    assert_eq!(steps(store.prune(&[Keep::Last(1)])?), [3]);
    assert!(!place.keys("checkpoints")?.iter().any(|key| key.contains("step-00000003")));
    run.save(&Model::at(5))?;

    store.rollback(&Pick::Step(1))?;
    fails(run.save(&Model::at(6)), ErrorKind::Fenced, "another writer");
    assert_eq!((steps(store.list()?), head_step(store)?), (vec![4, 5, 1], Some(1)));
    assert_eq!(store.verify_all()?.damage, []);
    Ok(())
}

fn a_damaged_log_is_reported_and_repaired(place: &Place) -> Result<()> {
    save_steps(&place.store, [1, 2]);
    let last = place.keys("log")?.pop().unwrap();
    place.put(&last, "{}".into())?;
    assert!(place.store.verify_all()?.damage[0].message.contains(&last));
    assert_eq!(steps(place.store.repair(&Pick::Head)?.checkpoints), [1, 2]);
    save_steps(&place.store, [3]);
    assert_eq!(
        (steps(place.store.list()?), place.store.verify_all()?.damage),
        (vec![1, 2, 3], vec![])
    );
    Ok(())
}

fn a_copy_goes_in_and_is_updated_and_comes_out(place: &Place) -> Result<()> {
    const LEN: usize = (9 << 20) / 4;
    let source = Store::memory();
    let mut model = Model::sized(LEN);
    let mut run = writer(&source).keep_last(1).resume(&mut model)?;
    for step in [1, 2] {
        run.save(model.go_to(step))?;
        assert_eq!(source.copy_to(&place.store, &CopyOptions::new())?.damage, []);
    }
    // The manifest, the weight, and the frozen tensor of the first save.
    assert_eq!(place.keys("checkpoints")?.len(), 3);

    let out = Store::memory();
    assert_eq!(place.store.copy_to(&out, &CopyOptions::new())?.damage, []);
    let mut restored = Model::sized(LEN);
    writer(&out).resume(&mut restored)?;
    assert_eq!(restored.whole_step(), 2);
    Ok(())
}

macro_rules! on_every_store {
    ($($test:ident)*) => {
        on_every_store!(@store memory #[cfg(test)]: $($test)*);
        on_every_store!(@store directory #[cfg(test)]: $($test)*);
        on_every_store!(@store local_file_system #[cfg(test)]: $($test)*);
        #[cfg(feature = "aws")]
        on_every_store!(@store minio #[ignore = "needs `cargo xtask servers`"]: $($test)*);
        #[cfg(feature = "azure")]
        on_every_store!(@store azurite #[ignore = "needs `cargo xtask servers`"]: $($test)*);
    };
    (@store $store:ident #[$attribute:meta]: $($test:ident)*) => {
        mod $store {
            $(
                #[test]
                #[$attribute]
                fn $test() -> anyhow::Result<()> {
                    super::$test(&super::Place::$store()?)
                }
            )*
        }
    };
}

on_every_store! {
    an_empty_store_is_a_fresh_start_and_reading_it_writes_nothing
    the_last_commit_is_resumed_whatever_its_step
    a_shard_of_several_parts_and_chunks_comes_back
    a_slow_older_writer_cannot_move_the_head_back
    of_writers_that_claim_at_once_exactly_one_can_save
    retention_deletes_what_no_kept_checkpoint_needs_and_nothing_else
    a_reader_whose_checkpoint_is_dropped_is_told_so
    damage_is_an_error_that_names_the_file
    a_cut_log_is_neither_resumed_nor_swept
    pins_and_prunes_let_a_writer_go_on_and_a_rollback_fences_it
    a_damaged_log_is_reported_and_repaired
    a_copy_goes_in_and_is_updated_and_comes_out
}
