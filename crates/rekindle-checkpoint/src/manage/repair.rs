//! The way on from a damaged or cut log: a new history, from the checkpoints that are there.

use std::sync::Arc;

use serde::Serialize;

use crate::{
    CheckpointInfo, Damage, Error, ErrorKind, Pick, Result, Store,
    format::Manifest,
    inspect::Verifier,
    log::{Entry, History, Kind, Log, Record, survey::Survey},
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
    /// It reads every checkpoint, **fences any running writer**, and deletes nothing. A pin
    /// survives unless its record is among those lost.
    pub fn repair(&self, pick: &Pick) -> Result<Repaired> {
        let storage = &self.storage;
        let mut survey = Survey::take(storage)?;
        let mut known = salvage(storage, &survey)?;
        let (mut verifier, mut damage) = (Verifier::new(storage), Vec::new());
        let (mut sound, mut unsound) = (Vec::new(), Vec::new());
        survey.directories.sort();
        for &id in &survey.directories {
            let (hash, manifest) = match Manifest::read(storage, id) {
                Ok(Some(found)) => found,
                Ok(None) => continue,
                Err(error) => {
                    damage.push(Damage::of(Some(id), error)?);
                    continue;
                }
            };
            let pinned = known.find(id).is_some_and(|entry| entry.pinned);
            let mut entry = Arc::new(Entry { pinned, ..Entry::new(hash, &manifest) });
            known.last.experiment = manifest.experiment;
            for error in verifier.check(&entry)? {
                Arc::make_mut(&mut entry).damaged = true;
                damage.push(Damage::of(Some(id), error)?);
            }
            if entry.damaged { unsound.push(entry) } else { sound.push(entry) }
        }
        if sound.is_empty() {
            let message = format_args!(
                "{storage} holds no sound checkpoint, so nothing was changed; bring the files back \
                 from a copy, or start in a new store"
            );
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        // Ids do not show a rollback. The log's word stands, except against a later save.
        let last = &known.last;
        sound.sort_by_key(|entry| {
            let is_later = entry.id.seq >= last.seq && entry.id.epoch >= last.epoch;
            (is_later, last.head.as_ref().is_some_and(|head| head.id == entry.id))
        });
        let head = pick.among(&sound, storage)?;
        let others = unsound.into_iter().chain(sound).filter(|entry| entry.id != head.id);
        let retained: Vec<_> = others.chain([head.clone()]).collect();

        let seqs = survey.directories.iter().map(|id| id.seq);
        let end = seqs.chain(survey.pointer).chain(survey.records.last().copied()).max();
        known.last.seq = end.unwrap_or(0).min(Record::LAST_SEQ - 1);
        let seq = known.last.seq + 1;
        Log::prepare(storage)?;
        Log::at(storage, known).append(|history| match history.draft(Kind::Repair) {
            draft if draft.seq == seq => {
                Ok(Record { whole_since: seq, retained: Some(retained.clone()), ..draft })
            }
            _ => Err(Error::new(
                ErrorKind::Unavailable,
                format_args!(
                    "{storage} was written to during the repair; stop that, and try again"
                ),
            )),
        })?;
        let checkpoints = retained.iter().map(|entry| CheckpointInfo::new(entry)).collect();
        Ok(Repaired { head: CheckpointInfo::new(&head), checkpoints, damage })
    }
}

/// As much of the history as the readable records tell.
fn salvage(storage: &Storage, survey: &Survey) -> Result<History> {
    let mut readable = Vec::new();
    for &seq in survey.records.iter().rev() {
        match Record::read(storage, seq) {
            Err(error) if error.kind() == ErrorKind::Corrupt => {}
            record => readable.extend(record?),
        }
        if readable.last().is_some_and(|record| record.retained.is_some()) {
            break;
        }
    }
    let mut history = History::default();
    readable.into_iter().rev().for_each(|record| history.apply(record));
    Ok(history)
}
