use std::{
    collections::BTreeSet,
    fs,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use candle_core::{Device, Tensor};
use rekindle_weights::{Error, Hub};
use tempfile::{TempDir, tempdir};

use crate::mock_hub::{Fault, Files, MODEL, MockHub, etag};

const TEMPLATE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";

fn weights(name: &str, value: f32) -> Vec<u8> {
    let tensor = Tensor::full(value, 1000, &Device::Cpu).unwrap();
    safetensors::serialize([(name, tensor)], None).unwrap()
}

fn files(value: f32) -> Files {
    let files = [
        ("config.json", br#"{"model_type": "llama"}"#.to_vec()),
        (TEMPLATE, b"{{ messages }}".to_vec()),
        ("modules.json", br#"[{"path": ""}, {"path": "1_Pooling"}]"#.to_vec()),
        ("1_Pooling/config.json", b"{}".to_vec()),
        (WEIGHTS, weights("norm.weight", value)),
    ];
    files.map(|(name, content)| (name.to_owned(), content)).into()
}

fn setup() -> (MockHub, TempDir, Hub) {
    let mock = MockHub::start();
    mock.push("main", files(1.));
    let cache = tempdir().unwrap();
    let hub = Hub::new(&mock.endpoint, cache.path());
    (mock, cache, hub)
}

#[test]
fn the_weights_come_last_with_progress_and_the_cache_gets_nothing_but_the_files() -> Result<()> {
    let (mock, _cache, hub) = setup();
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&heard);
    let hub = hub.on_progress(move |download| {
        log.lock().unwrap().push((download.file.to_owned(), download.done, download.total));
    });
    let model = hub.locate(MODEL, None)?;
    assert!(mock.take_requests().iter().all(|request| request.file != WEIGHTS));

    let base = model.open()?;
    assert_eq!((base.source(), base.revision()), (MODEL, Some(&*mock.state().branches["main"])));
    let size = files(1.)[WEIGHTS].len() as u64;
    assert_eq!(heard.lock().unwrap().last(), Some(&(WEIGHTS.to_owned(), size, Some(size))));
    for (name, content) in files(1.) {
        assert_eq!(fs::read(model.folder().join(name))?, content);
    }
    assert_eq!(fs::read_dir(model.folder())?.count(), files(1.).len());
    Ok(())
}

#[test]
fn what_is_not_the_file_is_never_cached_as_it() -> Result<()> {
    for file in [TEMPLATE, WEIGHTS] {
        for fault in [Fault::Status(429), Fault::Status(200), Fault::Garbled] {
            let (mock, _cache, hub) = setup();
            mock.state().faults.insert(file.into(), [fault; 5].into());
            let error = hub.locate(MODEL, None).and_then(|model| model.open()).unwrap_err();
            assert!(matches!(&error, Error::Hub(message) if message.contains(file)), "{error}");
            let cached = hub.clone().offline().locate(MODEL, None)?;
            assert!(!cached.folder().join(file).exists() && cached.open().is_err());

            // One fault is left, which a retry gets past.
            let base = hub.locate(MODEL, None)?.open()?;
            assert_eq!(fs::read(base.folder().join(file))?, files(1.)[file]);
        }
    }
    Ok(())
}

#[test]
fn a_transfer_that_is_cut_goes_on_where_it_was() -> Result<()> {
    let (mock, _cache, hub) = setup();
    mock.state().faults.insert(WEIGHTS.into(), [Fault::Cut; 6].into());
    hub.locate(MODEL, None)?.open()?;
    let from_store = mock.take_requests().into_iter().filter(|request| request.is_to_store);
    let starts = Vec::from_iter(from_store.map(|request| request.start));
    assert!(starts.len() == 7 && starts.is_sorted_by(|left, right| left < right), "{starts:?}");
    Ok(())
}

#[test]
fn an_error_text_that_another_client_has_cached_is_replaced_or_refused() -> Result<()> {
    let (_mock, _cache, hub) = setup();
    let template = hub.locate(MODEL, None)?.folder().join(TEMPLATE);
    fs::write(&template, "Too many requests")?;
    let message = hub.clone().offline().locate(MODEL, None).unwrap_err().to_string();
    assert!(message.contains(TEMPLATE) && message.contains("damaged"), "{message}");
    hub.locate(MODEL, None)?;
    assert_eq!(fs::read(template)?, files(1.)[TEMPLATE]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_cache_that_transformers_has_filled_serves_offline_and_without_a_token() -> Result<()> {
    let (mock, cache, hub) = setup();
    let message = hub.clone().offline().locate(MODEL, None).unwrap_err().to_string();
    assert!(message.contains("HF_HUB_OFFLINE"), "{message}");

    let commit = mock.state().branches["main"].clone();
    let root = cache.path().join("models--team--model");
    let snapshot = root.join("snapshots").join(&commit);
    for folder in [&snapshot, &root.join("blobs"), &root.join("refs")] {
        fs::create_dir_all(folder)?;
    }
    fs::write(root.join("refs/main"), &commit)?;
    for name in ["config.json", WEIGHTS] {
        let blob = format!("blobs/{}", etag(name, &files(1.)[name]));
        fs::write(root.join(&blob), &files(1.)[name])?;
        std::os::unix::fs::symlink(format!("../../{blob}"), snapshot.join(name))?;
    }
    hub.clone().offline().locate(MODEL, None)?.open()?;
    assert!(mock.take_requests().is_empty());

    // The model has a chat template that this cache knows nothing of.
    mock.state().is_busy = true;
    assert!(hub.locate(MODEL, None).unwrap_err().to_string().contains("429"));
    mock.state().is_busy = false;

    mock.state().token = Some("secret".into());
    assert_eq!(hub.locate(MODEL, None)?.open()?.revision(), Some(&*commit));
    Ok(())
}

#[test]
fn a_token_opens_a_gated_model_and_goes_to_the_hub_alone() -> Result<()> {
    let (mock, _cache, hub) = setup();
    mock.state().token = Some("secret".into());
    assert!(hub.locate(MODEL, None).unwrap_err().to_string().contains("HF_TOKEN"));
    mock.take_requests();

    let model = hub.token("secret\n").locate(MODEL, None)?;
    model.open()?;
    assert!(!format!("{model:?}").contains("secret"));
    let requests = mock.take_requests().into_iter();
    let seen = BTreeSet::from_iter(requests.map(|request| (request.is_to_store, request.token)));
    assert_eq!(seen, [(false, Some("secret".into())), (true, None)].into());
    Ok(())
}

#[test]
fn a_recorded_commit_needs_no_request_and_stays_when_its_branch_moves() -> Result<()> {
    let (mock, _cache, hub) = setup();
    let first = hub.locate(MODEL, None)?.open()?;
    mock.push("main", files(2.));
    mock.take_requests();
    assert_eq!(hub.locate(MODEL, first.revision())?.open()?.hash(), first.hash());
    assert!(mock.take_requests().is_empty());
    // Until the new weights are there, the cache still serves the old ones.
    let moved = hub.locate(MODEL, None)?;
    assert_eq!(hub.clone().offline().locate(MODEL, None)?.open()?.hash(), first.hash());
    assert_ne!(moved.open()?.hash(), first.hash());
    assert_eq!(hub.clone().offline().locate(MODEL, None)?.folder(), moved.folder());

    let mut sharded = files(3.);
    sharded.remove(WEIGHTS);
    sharded.insert("one.safetensors".into(), weights("a", 1.));
    sharded.insert("two.safetensors".into(), weights("b", 1.));
    let index = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
    sharded.insert("model.safetensors.index.json".into(), index.into());
    mock.push("sharded", sharded);
    assert_eq!(hub.locate(MODEL, Some("sharded"))?.open()?.tensors().len(), 2);
    Ok(())
}

#[test]
fn a_wrong_name_or_revision_is_an_error_that_names_it() {
    let (_mock, cache, hub) = setup();
    for (name, revision, quoted) in [
        ("team/other", None, "team/other"),
        ("./no/such/folder", None, "no/such/folder"),
        (MODEL, Some("v9"), "v9"),
        (MODEL, Some("../main"), "../main"),
    ] {
        let message = hub.locate(name, revision).unwrap_err().to_string();
        assert!(message.contains(quoted), "{message}");
    }
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
}
