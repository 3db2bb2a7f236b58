//! Brings one store up to date with another: first the files, and then the log that names them.

mod checkpoints;
mod destination;
mod file;
mod records;
mod source;

use std::collections::HashSet;

use checkpoints::Copier;
use destination::Destination;
use rekindle_runtime::warn;
use serde::Serialize;

use crate::{
    CheckpointInfo, Damage, ErrorKind, Pick, Result, Store,
    protocol::log::{Lineage, Log, unfinished},
};

/// How often a copy goes on with newer checkpoints, when a trainer has dropped one under it.
const ROUNDS: usize = 50;

/// How [`Store::copy_to`] copies.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CopyOptions {
    is_quick: bool,
}

impl CopyOptions {
    /// Reads every byte of the copy back, and replaces the files that are damaged there.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks only the sizes of the shards that an earlier copy has brought.
    pub fn quick(self) -> Self {
        Self { is_quick: true }
    }
}

/// What [`Store::copy_to`] has done.
#[derive(Clone, Debug, Serialize)]
#[must_use = "damage in the source is reported here, unless it is in the head's tensors"]
#[non_exhaustive]
pub struct Copied {
    /// The checkpoints that the copy holds now, the head last.
    pub checkpoints: Vec<CheckpointInfo>,
    /// How many of the checkpoints' files were written.
    pub files_written: usize,
    /// The bytes in those.
    pub bytes_written: u64,
    /// The files that are damaged in the source, and that the copy has no sound version of.
    pub damage: Vec<Damage>,
}

impl Store {
    /// Makes `destination` a copy of this store, or brings an earlier copy up to date. The two may be of
    /// any kind. It writes only what is missing, checks every byte, and then deletes from the copy what
    /// this store has dropped.
    ///
    /// It only reads this store, so a trainer can go on. If it is interrupted, the copy is read as it
    /// was before, and takes no writer until another call has finished it.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if `destination` holds another run, or has gone on by
    ///   itself. Nothing has changed.
    /// - [`NotFound`](ErrorKind::NotFound) if this store holds no checkpoint.
    /// - [`Corrupt`](ErrorKind::Corrupt) if its head or the end of its log is damaged. The copy is as it was.
    /// - [`Expired`](ErrorKind::Expired) if a trainer keeps dropping checkpoints before they are read.
    /// - The errors of [`head`](Self::head), for either store.
    ///
    /// # Example
    ///
    /// ```
    /// use rekindle_checkpoint::{Checkpointer, CopyOptions, Store, Value};
    ///
    /// let (store, backup) = (Store::memory(), Store::memory());
    /// let mut state = Value(1);
    /// let saved = Checkpointer::new(&store, "demo").resume(&mut state)?.save(&state)?;
    ///
    /// let copied = store.copy_to(&backup, &CopyOptions::new())?;
    /// assert!(copied.damage.is_empty());
    /// assert_eq!(backup.list()?[0].id, saved.id);
    /// assert_eq!(store.copy_to(&backup, &CopyOptions::new())?.files_written, 0);
    /// # Ok::<(), rekindle_checkpoint::Error>(())
    /// ```
    pub fn copy_to(&self, destination: &Self, options: &CopyOptions) -> Result<Copied> {
        let mut log = Log::read(&self.storage)?;
        Pick::Head.among(&log.history().retained, &self.storage)?;
        let mut destination = Destination::open(destination, &log)?;
        let to = &destination.storage.clone();
        let last_before = destination.last_before().cloned();
        let mut copier = Copier::new(&self.storage, to, last_before, options.is_quick)?;

        let mut damage = match copy_checkpoints(&mut log, &mut destination, &mut copier) {
            // Another try would fail too, so the copy is handed back as it was.
            Err(error) if error.kind() == ErrorKind::Corrupt && destination.is_marked => {
                if destination.has_no_new_record() {
                    copier.delete_added(&HashSet::new())?;
                    unfinished::end(to)?;
                }
                return Err(error);
            }
            copied => copied?,
        };
        damage.extend(records::copy(&log, to, &destination.records, options.is_quick)?);
        let history = log.history();
        destination.conclude(history, copier.lacks_a_segment)?;

        for damaged in &damage {
            warn(format_args!("{to} lacks a sound copy of a file: {}", damaged.message));
        }
        let lineage = Lineage::of(to, history)?;
        let checkpoints = CheckpointInfo::of_all(to, &history.retained, &lineage)?;
        let (files_written, bytes_written) = copier.written();
        Ok(Copied { checkpoints, files_written, bytes_written, damage })
    }
}

/// Copies the files of all that `log` retains. It moves on while a trainer drops some of them.
fn copy_checkpoints(
    log: &mut Log,
    destination: &mut Destination,
    copier: &mut Copier,
) -> Result<Vec<Damage>> {
    let mut rounds_left = ROUNDS;
    loop {
        destination.mark_if_behind(log)?;
        // Only once the copy is marked may it get files that its log does not name.
        if destination.is_marked {
            log.catch_up()?;
        }
        rounds_left -= 1;
        match copier.copy(log.history(), destination.is_marked) {
            Err(error) if error.kind() == ErrorKind::Expired && rounds_left > 0 => {
                log.catch_up()?
            }
            copied => return copied,
        }
    }
}
