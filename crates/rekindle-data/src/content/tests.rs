//! Files that take too long to hash at a start. A patience of zero makes any file one of those.

use std::{fs, path::Path};

use super::*;

const SIZE: usize = 100_000;

fn open(path: &Path, patience: Duration) -> Arc<Contents> {
    let content = Content::open(path, &fs::File::open(path).unwrap()).unwrap();
    Contents::with_patience(vec![("tokens".into(), Arc::new(content))], patience)
}

/// What a save records before the thread has hashed anything.
fn record_unhashed(path: &Path) -> InputRecords {
    let contents = open(path, Duration::ZERO);
    contents.started.call_once(|| {});
    contents.record().unwrap()
}

#[test]
fn a_change_that_is_found_after_the_start_stops_the_next_save_and_the_batches() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, [1; SIZE]).unwrap();
    let stored = open(file.path(), PATIENCE).record().unwrap();

    for (byte, is_same) in [(1, true), (2, false)] {
        fs::write(&file, [byte; SIZE]).unwrap();
        let contents = open(file.path(), Duration::ZERO);
        assert_eq!(contents.compare(&stored), []);
        contents.expect(&stored);
        contents.start();
        if is_same {
            assert_eq!(contents.record().unwrap()["tokens"]["xxh3"], stored["tokens"]["xxh3"]);
            contents.check().unwrap();
            continue;
        }
        let refusal = contents.record().unwrap_err().to_string();
        assert!(refusal.contains("not the file that the checkpoint was trained on"), "{refusal}");
        while contents.check().is_ok() {
            thread::yield_now();
        }
    }
}

#[test]
fn a_file_with_its_recorded_times_is_not_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, [1; SIZE]).unwrap();
    let mut stored = open(file.path(), PATIENCE).record().unwrap();
    // Reading the file would show that this is not its hash.
    stored.get_mut("tokens").unwrap()["xxh3"] = "0".into();

    let contents = open(file.path(), PATIENCE);
    assert_eq!(contents.compare(&stored), []);
    contents.expect(&stored);
    assert_eq!(contents.record().unwrap(), stored);
}

#[test]
fn without_a_hash_only_the_same_times_or_a_faithful_copy_will_do() {
    let folder = tempfile::tempdir().unwrap();
    let original = folder.path().join("original");
    fs::write(&original, [1; SIZE]).unwrap();
    let stored = record_unhashed(&original);
    assert!(stored["tokens"]["xxh3"].is_null());
    assert_eq!(open(&original, PATIENCE).compare(&stored), []);

    let modified = fs::metadata(&original).unwrap().modified().unwrap();
    let write_with_old_time = |path: &Path, byte: u8| {
        fs::write(path, [byte; SIZE]).unwrap();
        fs::File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
    };
    let copy = folder.path().join("copy");
    write_with_old_time(&copy, 1);
    assert_eq!(open(&copy, PATIENCE).compare(&stored), []);
    write_with_old_time(&original, 2);
    assert_eq!(open(&original, PATIENCE).compare(&stored).len(), 1);
}
