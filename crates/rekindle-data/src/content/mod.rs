//! Makes sure that a loader's files hold the same bytes throughout a run, and at each resume.
//!
//! Each file is hashed once, on a thread of its own if that takes long. A checkpoint records the
//! hash with the file's times, so a later start reads the file again only if those have changed.

mod file;
mod stamp;

use std::{
    sync::{
        Arc, Once, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

pub use file::Content;
use file::{Mismatch, Record};
use rekindle_state::{Difference, InputRecords, Inputs};

use crate::Result;

/// How long a start waits for hashes, in all.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many files each batch looks at. Token files are also checked at every read.
const CHECKS_PER_BATCH: usize = 4;

/// All the files of one loader.
#[derive(Debug)]
pub struct Contents {
    /// Each after its name among the loader's settings.
    files: Vec<(String, Arc<Content>)>,
    /// The hashing thread ends once the loader has let go of this.
    this: Weak<Self>,
    patience: Duration,
    deadline: OnceLock<Instant>,
    started: Once,
    /// The first file that the thread could not hash, or found to be another.
    suspect: Arc<OnceLock<Arc<Content>>>,
    next_to_check: AtomicUsize,
}

impl Contents {
    pub fn new(files: Vec<(String, Arc<Content>)>) -> Arc<Self> {
        Self::with_patience(files, PATIENCE)
    }

    fn with_patience(files: Vec<(String, Arc<Content>)>, patience: Duration) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            files,
            this: this.clone(),
            patience,
            deadline: OnceLock::new(),
            started: Once::new(),
            suspect: Arc::default(),
            next_to_check: AtomicUsize::new(0),
        })
    }

    /// Fails if a file is known to have changed. It comes after each batch has been read.
    pub fn check(&self) -> Result<()> {
        if let Some(suspect) = self.suspect.get() {
            // This meets the thread's error again, unless its cause has passed.
            suspect.hash_while(|| true)?;
        }
        let first = self.next_to_check.fetch_add(CHECKS_PER_BATCH, Ordering::Relaxed);
        for turn in 0..CHECKS_PER_BATCH.min(self.files.len()) {
            let (_, content) = &self.files[(first + turn) % self.files.len()];
            content.check_path()?;
        }
        Ok(())
    }

    fn deadline(&self) -> Instant {
        *self.deadline.get_or_init(|| Instant::now() + self.patience)
    }

    fn hash_in_background(&self) {
        let contents = Vec::from_iter(self.files.iter().map(|(_, content)| content.clone()));
        let loader = self.this.clone();
        let suspect = self.suspect.clone();
        let hash_all = move || {
            for content in contents {
                if content.hash_while(|| loader.strong_count() > 0).is_err() {
                    suspect.get_or_init(|| content);
                }
            }
        };
        // Without the thread, a save still finishes each hash that has to be compared.
        let _ = thread::Builder::new().name("rekindle-hash".into()).spawn(hash_all);
    }
}

impl Inputs for Contents {
    fn start(&self) {
        self.started.call_once(|| {
            let deadline = self.deadline();
            for (_, content) in &self.files {
                if content.hash_while(|| Instant::now() < deadline).is_err() {
                    self.suspect.get_or_init(|| content.clone());
                }
            }
            if Instant::now() >= deadline {
                self.hash_in_background();
            }
        });
    }

    fn compare(&self, stored: &InputRecords) -> Vec<Difference> {
        let mut differences = Vec::new();
        for (name, content) in &self.files {
            let Some(record) = record_of(stored, name) else { continue };
            if let Some(Mismatch { stored, live }) = content.compare(&record, self.deadline()) {
                differences.push(Difference::new(name, stored, live));
            }
        }
        differences
    }

    fn expect(&self, stored: &InputRecords) {
        for (name, content) in &self.files {
            content.expect(record_of(stored, name));
        }
    }

    fn record(&self) -> rekindle_state::Result<InputRecords> {
        self.start();
        let mut records = InputRecords::new();
        for (name, content) in &self.files {
            let record = content.record().map_err(|error| {
                rekindle_state::Error::invalid("the state cannot be saved:", error)
            })?;
            records.insert(name.clone(), serde_json::json!(record));
        }
        Ok(records)
    }
}

fn record_of(stored: &InputRecords, name: &str) -> Option<Record> {
    serde_json::from_value(stored.get(name)?.clone()).ok()
}

#[cfg(test)]
mod tests;
