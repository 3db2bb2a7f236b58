//! Reads the files of a metric history, and checks them.

use rekindle_runtime::warn;
use rekindle_state::{Event, MetricHistory, raw::Delta};

use crate::{
    Error, ErrorKind, Result,
    base::threads,
    format::{Entry, Hash, Id, Segment, segment},
    protocol::{
        expiry::{committed_manifest, missing, retry_if_expired},
        log::survey,
    },
    storage::Storage,
};

/// As much of a history as can be read.
#[derive(Default)]
pub struct Readable {
    /// An event marks the end of each gap.
    pub history: Delta,
    /// Each segment that could not be read, and why.
    pub gaps: Vec<(Id, Error)>,
}

/// Empty if the store holds no checkpoint.
pub fn history_of_head(storage: &Storage) -> Result<MetricHistory> {
    retry_if_expired(|| match survey::last_record(storage)?.and_then(|last| last.head) {
        Some(head) => history_of(storage, &head),
        None => Ok(MetricHistory::new()),
    })
}

/// For the user, who is warned of each gap.
pub fn history_of(storage: &Storage, entry: &Entry) -> Result<MetricHistory> {
    let manifest = committed_manifest(storage, entry)?;
    let readable = read_of(storage, entry, &manifest.history)?;
    for (_, error) in &readable.gaps {
        warn(format_args!("the history of metrics has a gap: {error}"));
    }
    Ok(readable.history.added)
}

/// The history of a checkpoint whose manifest lists `segments`.
pub fn read_of(storage: &Storage, entry: &Entry, segments: &[Segment]) -> Result<Readable> {
    let mut readable = read(storage, entry.id, segments)?;
    readable.history.append(&late_values(entry));
    Ok(readable)
}

/// What was recorded at a checkpoint's step after its commit. Only the log holds that.
pub fn late_values(entry: &Entry) -> Delta {
    let mut late = Delta::default();
    for (name, value) in entry.late_values() {
        late.added.insert(entry.id.step, name, value);
    }
    late
}

/// Reads segments that the checkpoint `owner` lists. It fails only if the store cannot be reached,
/// or has dropped that checkpoint.
pub fn read(storage: &Storage, owner: Id, segments: &[Segment]) -> Result<Readable> {
    // All are fetched first, since a writer may soon have merged them and deleted them.
    let fetch = |segment: &Segment, _: &mut _| fetch_if_sound(storage, owner, segment);
    let files = threads::map(storage.profile().readers, segments, fetch)?;

    let mut readable = Readable::default();
    for (segment, file) in segments.iter().zip(files) {
        let key = segment::key(segment.id);
        let decoded = file.and_then(|bytes| {
            let decoded = segment::decode_onto(&mut readable.history, &bytes);
            decoded
                .map_err(|problem| storage.corrupt(&key, format_args!("is not valid: {problem}")))
        });
        let Err(error) = decoded else { continue };
        if let Some(step) = segment.rewound_to {
            readable.history.rewind(step);
        }
        let text = format!("values up to here are missing, since {key} cannot be read");
        readable.history.added.insert_event(Event::new(segment.id.step, "history", text));
        readable.gaps.push((segment.id, error));
    }
    Ok(readable)
}

/// The inner error is about this one file, and the outer about the store.
fn fetch_if_sound(storage: &Storage, owner: Id, segment: &Segment) -> Result<Result<Vec<u8>>> {
    let mut fetched = fetch(storage, owner, segment);
    if fetched.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
        // If the store answers for another file, and again not for this one, the fault is the file's.
        storage.size(&owner.manifest_key())?;
        fetched = fetch(storage, owner, segment);
    }
    match fetched {
        Err(error) if error.kind() == ErrorKind::Expired => Err(error),
        fetched => Ok(fetched),
    }
}

/// A segment's bytes, once they have passed their checksum.
pub fn fetch(storage: &Storage, owner: Id, segment: &Segment) -> Result<Vec<u8>> {
    const HOLDS: &str = " (it holds metrics, and a resume does not need it)";
    let key = segment::key(segment.id);
    match storage.get(&key, segment.size)? {
        Some(bytes) if Hash::of(&bytes) == segment.xxh3 => Ok(bytes),
        Some(_) => Err(storage.corrupt(&key, format_args!("fails its checksum{HOLDS}"))),
        None => Err(missing(storage, owner, &key, HOLDS)),
    }
}
