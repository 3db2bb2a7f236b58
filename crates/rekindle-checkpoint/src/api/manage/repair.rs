//! The way on from a damaged or cut log: a new history, from the checkpoints that are there.

use std::sync::Arc;

use serde::Serialize;

use crate::{
    CheckpointInfo, Damage, Error, ErrorKind, Pick, Result, Store,
    api::inspect::Verifier,
    format::{Entry, Kind, Record},
    protocol::{
        documents::{read_manifest, read_record},
        log::{History, Lineage, Log, survey::Survey},
    },
    storage::Storage,
};

/// What [`Store::repair`] has made of a store.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Repaired {
    /// The new head.
    pub head: CheckpointInfo,
    /// All the checkpoints of the new history, the head last.
    pub checkpoints: Vec<CheckpointInfo>,
    /// What was found damaged.
    pub damage: Vec<Damage>,
}

impl Store {
    /// Starts a new history from the checkpoints in the store, when its log is
    /// [`Corrupt`](ErrorKind::Corrupt) or [`Incomplete`](ErrorKind::Incomplete). `pick` is among
    /// the sound ones, where the head is the newest.
    ///
    /// It reads every checkpoint, **fences any running writer**, and deletes nothing. A pin or a
    /// later label survives unless its record is among those lost.
    ///
    /// # Errors
    ///
    /// - [`Corrupt`](ErrorKind::Corrupt) if no checkpoint is sound, and
    ///   [`NotFound`](ErrorKind::NotFound) if `pick` names none that is. Nothing has changed.
    /// - [`Unavailable`](ErrorKind::Unavailable) if the store fails, or is written to during the
    ///   repair.
    /// - [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if it fails while the record is written.
    /// - [`Unsupported`](ErrorKind::Unsupported) if it is in a newer format.
    pub fn repair(&self, pick: &Pick) -> Result<Repaired> {
        let storage = &self.storage;
        let mut survey = Survey::take(storage)?;
        let mut known = salvage(storage, &survey)?;
        survey.directories.sort();
        let Scan { mut sound, unsound, damage, experiment } = scan(storage, &survey, &known)?;
        if let Some(experiment) = experiment {
            known.last.experiment = experiment;
        }
        if sound.is_empty() {
            let message = format_args!(
                "{storage} holds no sound checkpoint, so nothing was changed; bring the files back \
                 from a copy, or start in a new store"
            );
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        sort_newest_last(&mut sound, &known.last);
        let head = pick.among(&sound, storage)?;

        // A history lists its head last.
        let mut retained = unsound;
        retained.extend(sound);
        retained.retain(|entry| entry.id != head.id);
        retained.push(head.clone());

        known.last.seq = highest_seq(&survey);
        append_repair(storage, known, &retained)?;
        let lineage = Lineage::trace(storage, &head, &retained)?;
        let checkpoints =
            retained.iter().map(|entry| CheckpointInfo::placed(entry, &lineage)).collect();
        Ok(Repaired { head: CheckpointInfo::new(&head), checkpoints, damage })
    }
}

/// As much of the history as the readable records tell.
fn salvage(storage: &Storage, survey: &Survey) -> Result<History> {
    let mut readable = Vec::new();
    for &seq in survey.records.iter().rev() {
        let record = match read_record(storage, seq) {
            Ok(Some(record)) => record,
            Ok(None) => continue,
            Err(error) if error.kind() == ErrorKind::Corrupt => continue,
            Err(error) => return Err(error),
        };
        // A record that lists every checkpoint makes the earlier ones needless.
        let has_full_list = record.retained.is_some();
        readable.push(record);
        if has_full_list {
            break;
        }
    }
    let mut history = History::default();
    for record in readable.into_iter().rev() {
        history.apply(record);
    }
    Ok(history)
}

/// What the checkpoints' directories hold, whatever the log says.
#[derive(Default)]
struct Scan {
    sound: Vec<Arc<Entry>>,
    /// Those with a readable manifest and a damaged shard.
    unsound: Vec<Arc<Entry>>,
    damage: Vec<Damage>,
    /// The one in the last readable manifest.
    experiment: Option<String>,
}

/// Reads every byte of every checkpoint. Only the pins and labels are taken from `known`.
fn scan(storage: &Storage, survey: &Survey, known: &History) -> Result<Scan> {
    let mut verifier = Verifier::new(storage);
    let mut found = Scan::default();
    for &id in &survey.directories {
        let (hash, manifest) = match read_manifest(storage, id) {
            Ok(Some(read)) => read,
            // An unfinished save, or the shards that outlive a dropped checkpoint.
            Ok(None) => continue,
            Err(error) => {
                found.damage.push(Damage::of(Some(id), error)?);
                continue;
            }
        };
        let mut entry = Entry::new(hash, &manifest);
        if let Some(logged) = known.find(id) {
            entry.pinned = logged.pinned;
            entry.label.clone_from(&logged.label);
        }
        let mut entry = Arc::new(entry);
        let errors = match verifier.check(&entry) {
            Ok(errors) => errors,
            // It lacks a file and the log does not list it: a killed save, or one half swept.
            Err(error) if error.kind() == ErrorKind::Expired => continue,
            Err(error) => return Err(error),
        };
        found.experiment = Some(manifest.experiment);
        for error in errors {
            Arc::make_mut(&mut entry).damaged = true;
            found.damage.push(Damage::of(Some(id), error)?);
        }
        if entry.damaged {
            found.unsound.push(entry);
        } else {
            found.sound.push(entry);
        }
    }
    Ok(found)
}

/// Ids do not show a rollback. So the head of the last readable record goes after all that were
/// saved before that record, and only later saves go after it.
fn sort_newest_last(entries: &mut [Arc<Entry>], last: &Record) {
    entries.sort_by_key(|entry| {
        let is_later = last.precedes(entry.id);
        let was_head = last.head.as_ref().is_some_and(|head| head.id == entry.id);
        (is_later, was_head)
    });
}

/// The highest record number that anything in the store mentions. The repair goes after it, or the
/// log would still look cut.
fn highest_seq(survey: &Survey) -> u64 {
    let in_directories = survey.directories.iter().map(|id| id.seq).max().unwrap_or(0);
    let in_pointer = survey.pointer.as_ref().map_or(0, |pointer| pointer.seq);
    let in_log = survey.records.last().copied().unwrap_or(0);
    let highest = in_directories.max(in_pointer).max(in_log);
    // The repair needs a number too.
    highest.min(Record::LAST_SEQ - 1)
}

/// Appends the record that starts the new history, right after the last of `known`.
fn append_repair(storage: &Storage, known: History, retained: &[Arc<Entry>]) -> Result<()> {
    let seq = known.last.seq + 1;
    Log::prepare(storage)?;
    Log::at(storage, known).append(|history| {
        let draft = history.draft(Kind::Repair);
        // Another party has taken the number, so the scan is out of date.
        if draft.seq != seq {
            let message = format_args!(
                "{storage} was written to during the repair; stop that, and try again"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(Record { retained: Some(retained.to_vec()), ..draft })
    })
}
