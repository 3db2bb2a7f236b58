//! The store that a copy goes to: what it held before, its marker, and what is deleted from it.

use std::collections::BTreeSet;

use rekindle_runtime::warn;

use super::records::{self, refusal};
use crate::{
    Error, Result, Store,
    format::Record,
    protocol::{
        log::{History, Log, survey, unfinished},
        sweep::Sweeper,
    },
    storage::Storage,
};

pub struct Destination {
    pub storage: Storage,
    /// The numbers of the records that it had at the start.
    pub records: BTreeSet<u64>,
    /// As its readers see it. `None` if its log is damaged, or another tool has left it unfinished.
    before: Option<History>,
    pub is_marked: bool,
}

impl Destination {
    /// Fails, and has changed nothing, unless `store` is new or holds the beginning of `source`.
    pub fn open(store: &Store, source: &Log) -> Result<Self> {
        let storage = store.storage.as_copy();
        // If it cannot be listed, it is new, or what comes next says why.
        if !survey::has_log(&storage).unwrap_or_default()
            && let Some((name, _)) = store.stores_within().unwrap_or_default().first()
        {
            return Err(Error::invalid(format_args!(
                "{storage} is a folder of runs, such as {name:?}; name the copy's own place in it, as \
                 in {}",
                storage.locate("NAME")
            )));
        }
        Log::prepare(&storage)?;
        let records = records::present(&storage, source)?;
        let before = match Log::read(&storage) {
            Ok(log) => Some(log.history().clone()),
            Err(error) if error.is_damage() => records.is_empty().then(History::default),
            Err(error) => return Err(error),
        };
        let is_marked = unfinished::complete_to(&storage)?.is_some();
        Ok(Self { storage, records, before, is_marked })
    }

    /// The record after which all was added by copies that have not finished, if that is known.
    pub fn last_before(&self) -> Option<&Record> {
        self.before.as_ref().map(|history| &history.last)
    }

    /// Marks it as unfinished, if the source has records that it lacks.
    pub fn mark_if_behind(&mut self, source: &Log) -> Result<()> {
        let end = self.records.last().copied();
        if self.is_marked || end == Some(source.history().last.seq) {
            return Ok(());
        }
        if survey::records(&self.storage, end)?.last() > end.as_ref() {
            return Err(refusal(
                source.storage(),
                &self.storage,
                "something else is writing to it",
            ));
        }
        unfinished::begin(&self.storage, self.last_before().map_or(0, |last| last.seq))?;
        self.is_marked = true;
        Ok(())
    }

    /// Whether it is as it was before, once the files that were added have been deleted.
    pub fn has_no_new_record(&self) -> bool {
        let end = self.records.last().copied().unwrap_or(0);
        self.last_before().is_some_and(|last| last.seq == end)
    }

    /// Comes once it has all the files and records of `history`.
    pub fn conclude(self, history: &History, lacks_a_segment: bool) -> Result<()> {
        let storage = &self.storage;
        if self.is_marked {
            unfinished::end(storage)?;
        } else if survey::read_pointer(storage)?
            .is_some_and(|pointer| pointer.seq >= history.last.seq)
        {
            return Ok(());
        }
        let earlier = self.before.iter().flat_map(|before| &before.retained);
        let dropped = earlier.map(|entry| entry.id).filter(|id| history.find(*id).is_none());
        let mut log = Log::copied(storage, history.clone(), dropped.collect());
        let mut sweeper = Sweeper::new(storage);
        // Older segments may hold the only sound copy of its values.
        if lacks_a_segment {
            sweeper.keep_segments();
        }
        if let Err(error) = sweeper.sweep(&mut log) {
            warn(format_args!("old files were left in place: {error}"));
        }
        // The pointer comes last, so that it tells whether an interrupted copy has left anything undone.
        survey::write_pointer(storage, &history.last)
    }
}
