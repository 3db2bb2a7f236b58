//! The commit log: numbered records, each created at most once and never deleted.
//!
//! It knows nothing of tensors. docs/format.md gives the protocol.

mod history;
mod record;
pub mod survey;

use std::{io, thread, time::Duration};

pub use history::History;
pub use record::{Entry, Kind, Record};

use crate::{
    Error, ErrorKind, Result,
    format::{CHECKPOINTS, Id, LOG},
    storage::Storage,
};

/// How often a record is sent while its slot stays empty.
const SENDS: u32 = 6;

/// One party's view of the log, and its only way to add to it.
pub struct Log {
    storage: Storage,
    history: History,
    /// A record that was sent, and whose fate is not known.
    unsettled: Option<Record>,
    /// Whether the last record is ours, and therefore known to be durable.
    ends_with_ours: bool,
    dropped: Vec<Id>,
}

impl Log {
    /// Reads a store that has to be whole.
    pub fn read(storage: &Storage) -> Result<Self> {
        let last = survey::Survey::take(storage)?.last_record(storage)?;
        Ok(Self::at(storage, survey::replay(storage, last)?))
    }

    pub fn at(storage: &Storage, history: History) -> Self {
        let storage = storage.clone();
        Self { storage, history, unsettled: None, ends_with_ours: false, dropped: Vec::new() }
    }

    /// Makes the store's directories, if it is on a file system.
    pub fn prepare(storage: &Storage) -> Result<()> {
        let made = storage.backend.make_directories(&[LOG, CHECKPOINTS]);
        made.map_err(|error| storage.failed("create", "", &error))
    }

    pub fn history(&self) -> &History {
        &self.history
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

    /// Reads what others have appended.
    pub fn catch_up(&mut self) -> Result<()> {
        while let Some(record) = Record::read(&self.storage, self.history.last.seq + 1)? {
            self.advance(record, false);
        }
        Ok(())
    }

    /// Appends the record that `decide` drafts. Whenever another party takes the slot first,
    /// `decide` is asked again, with the history that results.
    pub fn append(&mut self, mut decide: impl FnMut(&History) -> Result<Record>) -> Result<()> {
        self.settle()?;
        loop {
            let record = self.history.complete(decide(&self.history)?);
            if self.offer(record)? {
                return Ok(());
            }
            self.catch_up()?;
        }
    }

    /// Resolves an earlier [`ErrorKind::OutcomeUnknown`], and tells whether that record is in.
    pub fn settle(&mut self) -> Result<bool> {
        let Some(record) = self.unsettled.clone() else { return Ok(false) };
        self.offer(record)
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_none()
    }

    /// Returns whether `record` took its slot. Either way, the history moves on by one.
    fn offer(&mut self, record: Record) -> Result<bool> {
        let (key, bytes) = (Record::key(record.seq), record.seal()?);
        let mut may_be_in = self.unsettled.is_some();
        let mut sent = 0;
        let failure = loop {
            let Err(error) = self.storage.backend.create(&key, &bytes) else {
                return self.accept(record, &bytes);
            };
            let refusal = self.storage.failed("write", &key, &error);
            let may_pass =
                matches!(error.kind(), io::ErrorKind::Other | io::ErrorKind::AlreadyExists)
                    && self.storage.profile().acts_late;
            // No error settles a conditional write: the reply may be to a retry of our own.
            match Record::read(&self.storage, record.seq) {
                Ok(Some(found)) if found.nonce != record.nonce => {
                    self.unsettled = None;
                    self.advance(found, false);
                    return Ok(false);
                }
                Ok(Some(_)) => match self.storage.sync_directory(LOG) {
                    Ok(()) => return self.accept(record, &bytes),
                    Err(error) => break error,
                },
                Ok(None) if !may_pass && !may_be_in => return Err(refusal),
                Ok(None) if !may_pass || sent == SENDS => break refusal,
                Ok(None) => may_be_in = true,
                Err(error) if error.kind() == ErrorKind::Unavailable => break error,
                Err(error) => {
                    self.unsettled = Some(record);
                    return Err(error);
                }
            }
            sent += 1;
            thread::sleep(Duration::from_millis(1 << sent));
        };
        self.unsettled = Some(record);
        let message = format_args!("it is not known whether {key} was committed: {failure}");
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    }

    fn accept(&mut self, record: Record, bytes: &[u8]) -> Result<bool> {
        self.unsettled = None;
        self.advance(record, true);
        let last = &self.history.last;
        let pointed = survey::write_pointer(&self.storage, last);
        if last.kind.takes_over() {
            // A survey relies on there being a pointer before there is a checkpoint.
            pointed.and_then(|()| self.storage.sync_directory(""))?;
            self.require_conditional_writes(bytes)?;
        } else if let Err(error) = pointed {
            tracing::warn!("the record is committed, but: {error}");
        }
        Ok(true)
    }

    /// Creates the last record a second time, which a sound server refuses.
    fn require_conditional_writes(&self, bytes: &[u8]) -> Result<()> {
        let key = Record::key(self.history.last.seq);
        let create = || self.storage.backend.create(&key, bytes);
        let is_answer = |result: &io::Result<()>| {
            !result.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::Other)
        };
        match (1..SENDS).map(|_| create()).find(is_answer).unwrap_or_else(create) {
            Ok(()) => Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "{} ignores conditional writes (If-None-Match), so two writers could overwrite \
                     each other's commits; upgrade the server, or use another",
                    self.storage
                ),
            )),
            // On a file system, a newer writer's sweep may take the staging file away.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound
                ) =>
            {
                Ok(())
            }
            Err(error) => Err(self.storage.failed("write", &key, &error)),
        }
    }

    fn advance(&mut self, record: Record, ours: bool) {
        self.dropped.extend(&record.drop);
        self.history.apply(record);
        self.ends_with_ours = ours;
    }
}
