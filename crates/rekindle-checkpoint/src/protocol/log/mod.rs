//! The commit log: numbered records, each created at most once and never deleted.
//!
//! It knows nothing of tensors. docs/format.md gives the protocol.

mod anchor;
pub mod chain;
mod history;
mod lineage;
mod misplaced;
mod stray;
pub mod survey;
pub mod unfinished;

use std::{io, thread, time::Duration};

pub use anchor::{Anchor, fenced};
pub use history::History;
pub use lineage::{Lineage, ancestry_among};
use rekindle_runtime::warn;
use survey::Survey;

use crate::{
    Error, ErrorKind, Result,
    format::{
        CHECKPOINTS, Id, LOG, Record,
        sealed::{self, Sealed},
    },
    protocol::documents::read_record,
    storage::{Storage, is_transient},
};

/// How often a record is sent while its slot stays empty.
const SENDS: u32 = 6;

/// One party's view of the log, and its only way to add to it.
pub struct Log {
    storage: Storage,
    history: History,
    /// The last record that was seen in the store, if any was.
    anchor: Option<Anchor>,
    /// A record that was sent, and whose fate is not known.
    unsettled: Option<Record>,
    /// Whether the last record is ours, and therefore known to be durable.
    ends_with_ours: bool,
    /// Whether a copy into the store has yet to finish. The log then stands still.
    is_unfinished_copy: bool,
    dropped: Vec<Id>,
}

impl Log {
    /// Reads a store that has to be whole.
    pub fn read(storage: &Storage) -> Result<Self> {
        Self::from_survey(storage, &Survey::of_complete_part(storage)?)
    }

    /// [`read`](Self::read), with a warning if the store may be a copy that stopped too soon.
    pub fn read_and_warn(storage: &Storage) -> Result<Self> {
        let survey = Survey::of_complete_part(storage)?;
        let log = Self::from_survey(storage, &survey)?;
        survey.warn_of_uncommitted(storage, &log.history.last);
        if log.is_unfinished_copy {
            warn(format_args!(
                "a copy into {storage} has not finished, so it is read as it was before"
            ));
        }
        Ok(log)
    }

    /// The log of a copy, whose records up to the end of `history` the caller has just made durable.
    /// They have `dropped` these checkpoints.
    pub fn copied(storage: &Storage, history: History, dropped: Vec<Id>) -> Self {
        let anchor = Some(Anchor::of(&history.last));
        Self { anchor, ends_with_ours: true, dropped, ..Self::at(storage, history) }
    }

    fn from_survey(storage: &Storage, survey: &Survey) -> Result<Self> {
        let last = survey.last_record(storage)?;
        let anchor = last.as_ref().map(Anchor::of);
        let history = survey::replay(storage, last)?;
        let is_unfinished_copy = survey.complete_to.is_some();
        Ok(Self { anchor, is_unfinished_copy, ..Self::at(storage, history) })
    }

    /// Goes on from a history that need not be in the store, as a repair does.
    pub fn at(storage: &Storage, history: History) -> Self {
        Self {
            storage: storage.clone(),
            history,
            anchor: None,
            unsettled: None,
            ends_with_ours: false,
            is_unfinished_copy: false,
            dropped: Vec::new(),
        }
    }

    /// Makes the store's directories, if it is on a file system.
    pub fn prepare(storage: &Storage) -> Result<()> {
        misplaced::check(storage)?;
        let made = storage.backend.make_directories(&[LOG, CHECKPOINTS]);
        made.map_err(|error| storage.failed("create", "", error))
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn anchor(&self) -> Option<&Anchor> {
        self.anchor.as_ref()
    }

    /// The history, if it is safe to delete by: a record that we only read may not survive a
    /// power cut.
    pub fn durable_history(&self) -> Option<&History> {
        self.ends_with_ours.then_some(&self.history)
    }

    /// The checkpoints that were dropped since the last call.
    pub fn take_dropped(&mut self) -> Vec<Id> {
        std::mem::take(&mut self.dropped)
    }

    /// Fails unless the store is still the one that this view was read from.
    pub fn require_same_store(&self) -> Result<()> {
        match &self.anchor {
            Some(anchor) => anchor.require_in(&self.storage),
            None => Ok(()),
        }
    }

    /// Reads what others have appended.
    pub fn catch_up(&mut self) -> Result<()> {
        if self.is_unfinished_copy {
            return Ok(());
        }
        loop {
            let next = read_record(&self.storage, self.history.last.seq + 1)?;
            // Asked after the read, so that the record is known to be from the same store.
            self.require_same_store()?;
            match next {
                Some(record) => self.take_in(record)?,
                None => return Ok(()),
            }
        }
    }

    /// Appends the record that `decide` drafts. Whenever another party takes the slot first,
    /// `decide` is asked again, with the history that results.
    pub fn append(&mut self, mut decide: impl FnMut(&History) -> Result<Record>) -> Result<()> {
        self.append_if(|history| decide(history).map(Some))?;
        Ok(())
    }

    /// Like [`append`](Self::append), but `decide` may decline. Returns whether it did not.
    pub fn append_if(
        &mut self,
        mut decide: impl FnMut(&History) -> Result<Option<Record>>,
    ) -> Result<bool> {
        if self.is_unfinished_copy {
            return Err(unfinished::refusal(&self.storage));
        }
        self.settle()?;
        loop {
            let Some(draft) = decide(&self.history)? else { return Ok(false) };
            self.require_same_store()?;
            if self.try_append(self.history.complete(draft))? {
                return Ok(true);
            }
            self.catch_up()?;
        }
    }

    /// Resolves an earlier [`ErrorKind::OutcomeUnknown`], and tells whether that record is in.
    pub fn settle(&mut self) -> Result<bool> {
        let Some(record) = self.unsettled.clone() else { return Ok(false) };
        self.require_same_store()?;
        self.try_append(record)
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_none()
    }

    /// Creates the file of `record`, unless another party has taken its number.
    ///
    /// Returns whether `record` took its slot. Either way, the history moves on by one.
    fn try_append(&mut self, mut record: Record) -> Result<bool> {
        let key = Record::key(record.seq);
        let Sealed { hash, bytes } = sealed::seal(&record)?;
        record.hash = hash;
        let mut may_be_in = self.unsettled.is_some();
        let mut sent = 0;
        loop {
            let Err(error) = self.storage.backend.create(&key, &bytes) else {
                return self.accept(record, &bytes);
            };
            let may_act_later = is_transient(error.kind()) && self.storage.profile().acts_late;
            let refusal = self.storage.failed("write", &key, error);
            // No error settles a conditional write: the reply may be to a retry of our own.
            match read_record(&self.storage, record.seq) {
                Ok(Some(found)) if found.nonce != record.nonce => {
                    self.unsettled = None;
                    self.require_same_store()?;
                    self.take_in(found)?;
                    return Ok(false);
                }
                Ok(Some(_)) => {
                    return match self.storage.sync_directory(LOG) {
                        Ok(()) => self.accept(record, &bytes),
                        Err(error) => Err(self.leave_unsettled(record, error)),
                    };
                }
                Ok(None) if !may_act_later && !may_be_in => return Err(refusal),
                Ok(None) if !may_act_later || sent == SENDS => {
                    return Err(self.leave_unsettled(record, refusal));
                }
                Ok(None) => may_be_in = true,
                Err(error) => return Err(self.leave_unsettled(record, error)),
            }
            sent += 1;
            thread::sleep(Duration::from_millis(1 << sent));
        }
    }

    fn leave_unsettled(&mut self, record: Record, cause: Error) -> Error {
        let key = Record::key(record.seq);
        self.unsettled = Some(record);
        if cause.kind() != ErrorKind::Unavailable {
            return cause;
        }
        let context = format_args!("it is not known whether {key} was committed");
        cause.reword(ErrorKind::OutcomeUnknown, context)
    }

    /// Takes note of a record of ours that is in its slot.
    fn accept(&mut self, record: Record, bytes: &[u8]) -> Result<bool> {
        match self.require_same_store() {
            Ok(()) => self.unsettled = None,
            // The store was replaced just before the write, and the record is no part of its log.
            Err(error) if error.kind() == ErrorKind::Fenced => {
                self.unsettled = None;
                stray::withdraw_record(&self.storage, &record);
                return Err(error);
            }
            Err(error) => return Err(self.leave_unsettled(record, error)),
        }
        let previous = self.anchor.clone();
        self.advance(record, true);
        let pointed = survey::write_pointer(&self.storage, &self.history.last);
        // The record is committed, so only a store that has been replaced makes this fail.
        if pointed.is_ok()
            && let Err(error) = self.require_same_store()
            && error.kind() == ErrorKind::Fenced
        {
            stray::correct_pointer(&self.storage);
            return Err(error);
        }
        if self.history.last.kind.takes_over() {
            // A survey relies on there being a pointer before there is a checkpoint.
            pointed?;
            self.storage.sync_directory("")?;
            self.require_conditional_writes(bytes, previous.as_ref())?;
        } else if let Err(error) = pointed {
            warn(format_args!("the record is committed, but: {error}"));
        }
        Ok(true)
    }

    /// Creates the last record a second time, which a sound server refuses. `previous` is the
    /// record before it.
    fn require_conditional_writes(&self, bytes: &[u8], previous: Option<&Anchor>) -> Result<()> {
        let key = Record::key(self.history.last.seq);
        let mut sent = 0;
        loop {
            sent += 1;
            let Err(error) = self.storage.backend.create(&key, bytes) else {
                // A sound server accepts it too, if the store has just been replaced.
                if let Some(previous) = previous
                    && let Err(error) = previous.require_in(&self.storage)
                    && error.kind() == ErrorKind::Fenced
                {
                    stray::withdraw_record(&self.storage, &self.history.last);
                    return Err(error);
                }
                let message = format_args!(
                    "{} ignores conditional writes (If-None-Match), so two writers could overwrite \
                     each other's commits; upgrade the server, or use another",
                    self.storage
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            };
            match error.kind() {
                // On a file system, a newer writer's sweep may take the staging file away.
                io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound => return Ok(()),
                io::ErrorKind::Other if sent < SENDS => {}
                _ => return Err(self.storage.failed("write", &key, error)),
            }
        }
    }

    /// Takes note of another party's record.
    fn take_in(&mut self, record: Record) -> Result<()> {
        // Without an anchor, the view is empty or was pieced together for a repair.
        if self.anchor.is_some() {
            let linked = chain::check_link(&self.storage, &self.history.last, &record);
            linked.map_err(|error| error.reword(ErrorKind::Fenced, "this process cannot go on"))?;
        }
        self.advance(record, false);
        Ok(())
    }

    fn advance(&mut self, record: Record, is_ours: bool) {
        self.anchor = Some(Anchor::of(&record));
        self.dropped.extend(&record.drop);
        self.history.apply(record);
        self.ends_with_ours = is_ours;
    }
}
