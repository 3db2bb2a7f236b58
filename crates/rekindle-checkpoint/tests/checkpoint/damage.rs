//! Stores that are damaged, half copied or not ours.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn no_flipped_byte_loads() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    save_steps(&store, [1]);
    let mut stored = files(directory.path().join("checkpoints"));
    stored.insert(record_path(&directory, 2), fs::read(record_path(&directory, 2))?);
    assert_eq!(stored.len(), 4);
    for (path, sound) in stored {
        for index in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[index] ^= 1 << (index % 8);
            fs::write(&path, flipped)?;
            fails(head_step(&store), ErrorKind::Corrupt, path.to_str().unwrap());
        }
        fs::write(&path, sound)?;
    }
    Ok(())
}

#[test]
fn a_damaged_tensor_is_named_and_a_failed_resume_gives_no_writer() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let id = save_steps(&store, [1, 2]).remove(1).id;
    let shard = directory.path().join(format!("checkpoints/{id}/model-r0000-00.safetensors"));
    let mut bytes = fs::read(&shard)?;
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(shard, bytes)?;

    let mut model = Model::blank();
    fails(writer(&store).resume(&mut model), ErrorKind::Corrupt, "`model:weight`");
    assert!(model.integrity.check().is_err());

    let run = writer(&store).fall_back_on_damage().resume(&mut model)?;
    let [(skipped, why)] = &run.resumed().unwrap().skipped[..] else { panic!("{run:?}") };
    assert_eq!((model.whole_step(), skipped.step, why.kind()), (1, 2, ErrorKind::Corrupt));
    assert_eq!(head_step(&store)?, Some(1));
    Ok(())
}

#[test]
fn a_store_that_lacks_any_set_of_its_files_is_never_taken_for_fresh() -> Result<()> {
    let source = tempdir()?;
    save_steps(&Store::open(&source)?, [1, 2]);
    let all = Vec::from_iter(files(&source));
    assert_eq!(all.len(), 9);
    for present in 0..1 << all.len() {
        let copy = tempdir()?;
        for (_, (path, bytes)) in
            all.iter().enumerate().filter(|(index, _)| present >> index & 1 == 1)
        {
            let path = copy.path().join(path.strip_prefix(&source)?);
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, bytes)?;
        }
        let has =
            |part: &str| files(&copy).keys().any(|path| path.to_str().unwrap().contains(part));
        match head_step(&Store::open(&copy)?) {
            Ok(Some(2)) => {}
            // Such a copy is just what a kill would have left before the rest was written.
            Ok(Some(_)) => assert!(!has("latest.json") && !has("03.json"), "{present:b}"),
            Ok(None) => {
                assert!(!has("manifest") && !has("latest.json") && !has("02.json"), "{present:b}")
            }
            Err(error) => assert!(
                matches!(error.kind(), ErrorKind::Incomplete | ErrorKind::Corrupt),
                "{error}"
            ),
        }
    }
    Ok(())
}

#[test]
fn a_gap_in_the_log_stops_a_writer() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    save_steps(&store, [1, 2]);
    fs::remove_file(record_path(&directory, 2))?;
    fails(writer(&store).resume(&mut Model::blank()), ErrorKind::Incomplete, "02.json is missing");
    Ok(())
}

#[test]
fn the_pointer_decides_nothing() -> Result<()> {
    let directory = tempdir()?;
    let (store, pointer) = (Store::open(&directory)?, directory.path().join("latest.json"));
    save_steps(&store, [1]);
    let stale = fs::read(&pointer)?;
    save_steps(&store, [2]);
    for content in [Some(stale), Some(Vec::new()), None] {
        content
            .map_or_else(|| fs::remove_file(&pointer), |content| fs::write(&pointer, content))?;
        assert_eq!(head_step(&store)?, Some(2));
    }
    Ok(())
}

#[test]
fn a_predecessors_checkpoint_is_not_a_fresh_start() -> Result<()> {
    let directory = tempdir()?;
    fs::write(directory.path().join("checkpoint-manifest-v1.json"), "{}")?;
    let store = Store::open(&directory)?;
    fails(store.head(), ErrorKind::Unsupported, "rekindle import");
    fails(writer(&store).resume(&mut Model::blank()), ErrorKind::Unsupported, "rekindle import");
    assert_eq!(files(&directory).len(), 1);
    Ok(())
}

#[test]
fn nothing_older_is_swept_while_a_retained_manifest_is_unreadable() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let mut first_run = start(writer(&store).keep_last(3));
    let saved = [1, 2, 3].map(|step| first_run.save(&Model::at(step)).unwrap());
    fs::write(directory.path().join(format!("checkpoints/{}/manifest.json", saved[1].id)), "")?;
    let mut run = start(writer(&store).keep_last(3));
    let is_there =
        || directory.path().join(format!("checkpoints/{}/manifest.json", saved[0].id)).exists();
    run.save(&Model::at(4))?;
    assert!(is_there());
    run.save(&Model::at(5))?;
    assert!(!is_there());
    Ok(())
}

/// The checksums fit, so only the reader's own checks stand in the way.
#[test]
fn a_manifest_that_makes_no_sense_is_refused_by_its_key() -> Result<()> {
    let weight = "/components/model/tensors/weight";
    let deep = (0..200).fold(json!(0), |inner, _| json!([inner]));
    let cases = [
        ("/format".into(), json!(1000), ErrorKind::Unsupported, "upgrade rekindle"),
        ("/chunk_size".into(), json!(0), ErrorKind::Corrupt, "chunk_size"),
        (
            "/components/model".into(),
            json!({"colour": 1}),
            ErrorKind::Corrupt,
            "unknown field `colour`",
        ),
        ("/components/model/value".into(), deep, ErrorKind::Corrupt, "recursion limit"),
        (format!("{weight}/dtype"), json!("BOOL"), ErrorKind::Corrupt, "no dtype"),
        (format!("{weight}/shape"), json!([u64::MAX, 2]), ErrorKind::Corrupt, "too large"),
        (format!("{weight}/shape"), json!([5]), ErrorKind::Corrupt, "fewer bytes"),
        (format!("{weight}/slices/0/offset"), json!(u64::MAX), ErrorKind::Corrupt, "outside"),
        (format!("{weight}/slices/0/chunks"), json!([]), ErrorKind::Corrupt, "one hash"),
        (
            format!("{weight}/slices/0/file"),
            json!("../../secret"),
            ErrorKind::Corrupt,
            "not listed",
        ),
    ];
    let outside = [
        "../x-r0-0.safetensors",
        "/x-r0-0.safetensors",
        "checkpoints/step-00000001.1-1-1-00000000/../x-r0-0.safetensors",
    ];
    let file = json!({"size": 8, "header_size": 8, "header": "0", "data": "0"});
    let outside = outside
        .map(|key| ("/files".into(), json!({key: file}), ErrorKind::Corrupt, "within the store"));
    for (pointer, value, kind, mention) in cases.into_iter().chain(outside) {
        let directory = tempdir()?;
        let store = Store::open(&directory)?;
        let key = format!("checkpoints/{}/manifest.json", save_steps(&store, [1])[0].id);
        let hash = reseal(&directory.path().join(&key), |manifest| {
            *manifest.pointer_mut(&pointer).unwrap() = value
        });
        reseal(&record_path(&directory, 2), |record| record["head"]["manifest"] = hash.into());
        assert!(fails(store.head(), kind, mention).to_string().contains(&key));
    }
    Ok(())
}

#[test]
fn an_oversized_manifest_is_refused_unread() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let key = format!("checkpoints/{}/manifest.json", save_steps(&store, [1])[0].id);
    fs::File::create(directory.path().join(key))?.set_len(1 << 40)?;
    fails(store.head(), ErrorKind::Corrupt, "over the limit");
    Ok(())
}

#[test]
fn a_fallback_that_finds_nothing_sound_leaves_the_history_as_it_was() -> Result<()> {
    let directory = tempdir()?;
    let store = Store::open(&directory)?;
    let first = save_steps(&store, [1, 2, 3]).remove(0).id;
    let shared = directory.path().join(format!("checkpoints/{first}/model-r0000-01.safetensors"));
    let sound = fs::read(&shared)?;
    fs::write(&shared, [&sound[..sound.len() - 1], &[0xff]].concat())?;
    let resume = || writer(&store).fall_back_on_damage().resume(&mut Model::blank());
    fails(resume(), ErrorKind::Corrupt, "no older checkpoint is sound");

    fs::write(&shared, sound)?;
    assert_eq!(resume()?.resumed().unwrap().checkpoint.step, 3);
    Ok(())
}
