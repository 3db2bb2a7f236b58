//! The way on from a damaged or cut log: a new history, from the checkpoints that are there.

use std::sync::Arc;

use rekindle_runtime::warn;
use serde::Serialize;

use crate::{
    CheckpointInfo, Damage, Error, ErrorKind, Pick, Result, Store,
    api::inspect::Verifier,
    format::{Entry, Id, Kind, Record, record::CHAINED_SINCE},
    protocol::{
        documents::{read_manifest, read_record},
        log::{History, Lineage, Log, survey::Survey, unfinished},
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
    /// The ids of the checkpoints that it has pinned, since a lost record may have.
    pub pinned_in_doubt: Vec<String>,
}

impl Store {
    /// Starts a new history from the checkpoints in the store, when its log is
    /// [`Corrupt`](ErrorKind::Corrupt) or [`Incomplete`](ErrorKind::Incomplete). `pick` is among
    /// the sound ones, where the head is the newest.
    ///
    /// It reads every checkpoint, **fences any running writer**, and deletes nothing. If a record is lost
    /// that may have pinned or labelled a checkpoint, all that it may have concerned are pinned, and a
    /// warning says so.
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
        let Salvaged { mut known, last_in_doubt } = salvage(storage, &survey)?;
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

        let pinned_in_doubt = pin_those_before(last_in_doubt, &mut retained);
        known.last.seq = highest_seq(&survey);
        append_repair(storage, known, &retained)?;
        if survey.complete_to.is_some() {
            unfinished::end(storage)?;
        }
        if let Some(seq) = last_in_doubt.filter(|_| !pinned_in_doubt.is_empty()) {
            warn(format_args!(
                "{} is lost, and may have held a pin or a label. So {} checkpoints from before it are \
                 now pinned; release those that you do not need with `rekindle pin --undo`",
                storage.locate(&Record::key(seq)),
                pinned_in_doubt.len()
            ));
        }
        let lineage = Lineage::trace(storage, &head, &retained)?;
        let checkpoints = CheckpointInfo::of_all(storage, &retained, &lineage)?;
        let head = checkpoints.last().cloned().unwrap_or_else(|| CheckpointInfo::new(&head));
        Ok(Repaired { head, checkpoints, damage, pinned_in_doubt })
    }
}

struct Salvaged {
    /// As much of the history as the readable records tell.
    known: History,
    /// The last lost record that may have been a pin or a label, which `known` then lacks.
    last_in_doubt: Option<u64>,
}

fn salvage(storage: &Storage, survey: &Survey) -> Result<Salvaged> {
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
    let last_in_doubt = last_in_doubt(survey, &readable);
    let mut known = History::default();
    for record in readable.into_iter().rev() {
        known.apply(record);
    }
    Ok(Salvaged { known, last_in_doubt })
}

/// `readable` goes from the log's end back to the last full list.
fn last_in_doubt(survey: &Survey, readable: &[Record]) -> Option<u64> {
    let mut seq = highest_seq(survey);
    let mut may_be_mark = !has_moved_head(survey, seq, readable.first());

    for record in readable {
        let lost_count = seq - record.seq.min(seq);
        match lost_count {
            0 => {}
            _ if may_be_mark => return Some(seq),
            1 => {}
            _ => return Some(seq - 1),
        }
        if record.retained.is_some() {
            return None;
        }
        // From format 3 on, the record after a pin or a label has a full list.
        may_be_mark = record.format < CHAINED_SINCE;
        seq = record.seq - 1;
    }
    Some(seq).filter(|seq| *seq > 0)
}

/// Whether the pointer shows that record `seq` has made another checkpoint the head, which no pin or
/// label does. `last_readable` may be the record before it.
fn has_moved_head(survey: &Survey, seq: u64, last_readable: Option<&Record>) -> bool {
    let pointer = survey.pointer.as_ref().filter(|pointer| pointer.seq == seq);
    let head_key = pointer.and_then(|pointer| pointer.checkpoint_key.as_deref());
    let Some((head, _)) = head_key.and_then(Id::split_key) else { return false };
    match last_readable.filter(|record| record.seq + 1 == seq) {
        Some(before) => before.head.as_ref().is_none_or(|entry| entry.id != head),
        // Its save began just before that record.
        None => head.seq.checked_add(1) == Some(seq),
    }
}

/// Pins the checkpoints whose saves began before the record `seq`, and returns their ids.
fn pin_those_before(seq: Option<u64>, retained: &mut [Arc<Entry>]) -> Vec<String> {
    let mut pinned = Vec::new();
    for entry in retained {
        // Its commit came after `id.seq`, and a mark after that.
        if !entry.pinned && Some(entry.id.seq.saturating_add(1)) < seq {
            Arc::make_mut(entry).pinned = true;
            pinned.push(entry.id.to_string());
        }
    }
    pinned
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

/// Reads every byte of every checkpoint. Only what came after a save is taken from `known`.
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
        let mut entry = Entry::new(hash, &manifest).abridged();
        if let Some(logged) = known.find(id) {
            entry.pinned = logged.pinned;
            entry.label.clone_from(&logged.label);
            entry.labelled_by_hand = logged.labelled_by_hand;
            entry.late.clone_from(&logged.late);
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
