//! Brings one store up to date with another: first the files, and then the log that names them.

mod checkpoints;
mod file;
mod records;
mod source;

use checkpoints::Copier;
use rekindle_runtime::warn;
use serde::Serialize;

use crate::{
    CheckpointInfo, Damage, ErrorKind, Pick, Result, Store,
    protocol::{
        log::{Lineage, Log, survey, unfinished},
        sweep::Sweeper,
    },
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
    /// The files that the copy lacks, since they are damaged in the source.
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
    /// - [`Corrupt`](ErrorKind::Corrupt) if its log or its head is damaged. The copy has lost nothing.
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
        let from = &self.storage;
        let to = &destination.storage;
        let mut log = Log::read(from)?;
        Pick::Head.among(&log.history().retained, from)?;
        Log::prepare(to)?;
        let present = records::present(to, &log)?;

        let mut copier = Copier::new(from, to, options.is_quick)?;
        let mut is_marked = unfinished::complete_to(to)?.is_some();
        let mut rounds_left = ROUNDS;
        let damage = loop {
            if !is_marked && present.last() != Some(&log.history().last.seq) {
                records::begin_update(from, to, &present)?;
                is_marked = true;
            }
            // Only once the copy is marked may it get files that its log does not name.
            if is_marked {
                log.catch_up()?;
            }
            rounds_left -= 1;
            match copier.copy(log.history()) {
                Err(error) if error.kind() == ErrorKind::Expired && rounds_left > 0 => {
                    log.catch_up()?;
                }
                copied => break copied?,
            }
        };

        let history = log.history();
        records::copy(&log, to, &present, options.is_quick)?;
        if is_marked {
            unfinished::end(to)?;
        }
        // The pointer comes last, so that it tells whether an interrupted copy has left anything undone.
        if is_marked
            || survey::read_pointer(to)?.is_none_or(|pointer| pointer.seq < history.last.seq)
        {
            if let Err(error) = Sweeper::new(to).sweep(&mut Log::copied(to, history.clone())) {
                warn(format_args!("old files were left in place: {error}"));
            }
            survey::write_pointer(to, &history.last)?;
        }
        for damaged in &damage {
            warn(format_args!("{to} lacks a file: {}", damaged.message));
        }
        let lineage = Lineage::of(to, history)?;
        let checkpoints = CheckpointInfo::of_all(to, &history.retained, &lineage)?;
        let (files_written, bytes_written) = copier.written();
        Ok(Copied { checkpoints, files_written, bytes_written, damage })
    }
}
