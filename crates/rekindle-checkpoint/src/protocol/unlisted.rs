//! Directories that hold a whole checkpoint, and that the log does not list. Most are what a kill
//! has left, but some hold the only copy of somebody's work.

use crate::{
    ErrorKind, Result,
    format::{Entry, Id, Manifest, Record},
    protocol::{
        documents::{read_manifest, read_record},
        log::chain,
    },
    storage::Storage,
};

pub struct Unlisted {
    pub manifest: Manifest,
    pub owner: Owner,
}

/// Under which log a checkpoint was saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// It was dropped, its save was killed before the commit, or its record has not been copied here.
    ThisLog,
    /// It was copied in from another store.
    AnotherLog,
    /// Formats 1 and 2 do not say, and a record may have been lost.
    Unknown,
}

impl Unlisted {
    /// `None` if the directory has no whole manifest, and so holds no checkpoint. `last` is the end of
    /// the log.
    pub fn read(storage: &Storage, id: Id, last: &Record) -> Result<Option<Self>> {
        let Some((_, manifest)) = unless_corrupt(read_manifest(storage, id))? else {
            return Ok(None);
        };
        let mut owner = owner_of(storage, &manifest)?;
        // The record that vouches for it may itself have been copied in.
        if owner == Owner::ThisLog {
            let since = id.seq.max(last.whole_since)..last.seq;
            if unless_corrupt(chain::check_links(storage, since, last).map(Some))?.is_none() {
                owner = Owner::AnotherLog;
            }
        }
        Ok(Some(Self { manifest, owner }))
    }
}

/// Whether the run has yet to do again what the checkpoint `id` holds. Without steps nothing tells.
pub fn is_ahead_of(id: Id, head: Option<&Entry>) -> bool {
    head.is_none_or(|head| id.step > head.id.step || head.id.step == 0)
}

fn owner_of(storage: &Storage, manifest: &Manifest) -> Result<Owner> {
    let id = manifest.id;
    let Some(nonce) = &manifest.log_nonce else {
        // A commit nearly always comes right after the record that its save began at.
        let next = unless_corrupt(read_record(storage, id.seq.saturating_add(1)))?;
        let was_committed = next.and_then(|record| record.head).is_some_and(|head| head.id == id);
        return Ok(if was_committed { Owner::ThisLog } else { Owner::Unknown });
    };
    Ok(match unless_corrupt(read_record(storage, id.seq))? {
        Some(record) if record.nonce == *nonce => Owner::ThisLog,
        Some(_) => Owner::AnotherLog,
        None => Owner::Unknown,
    })
}

fn unless_corrupt<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(None),
        read => read,
    }
}
