//! What a checkpoint holds of a loader. It is the same on every rank.

use std::collections::BTreeMap;

use rekindle_state::{Error, Restored, Result, State, Stateful};
use serde::{Deserialize, Serialize};

use super::Loader;
use crate::order::{Cursor, Position, Skips};

#[derive(Serialize)]
struct Settings<'a> {
    batch_size: u64,
    seed: Option<u64>,
    sources: BTreeMap<&'a str, SourceSettings<'a>>,
}

#[derive(Serialize)]
struct SourceSettings<'a> {
    len: u64,
    weight: f64,
    config: &'a BTreeMap<String, String>,
    files: &'a BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Value {
    batches: u64,
    samples: u64,
    /// For people. It follows from `sources`.
    epoch: u64,
    sources: BTreeMap<String, Cursor>,
    #[serde(default, skip_serializing_if = "Skips::is_empty")]
    skipped: Skips,
}

impl<B> Loader<B> {
    fn settings(&self) -> Settings<'_> {
        let mut sources = BTreeMap::new();
        for source in &self.order.sources.list {
            let settings = SourceSettings {
                len: source.len,
                weight: source.weight,
                config: &source.identity.config,
                files: &source.identity.files,
            };
            sources.insert(source.name.as_str(), settings);
        }
        Settings { batch_size: self.order.batch_size, seed: self.order.seed, sources }
    }

    fn value_at(&self, position: &Position) -> Value {
        let names = self.order.sources.list.iter().map(|source| source.name.clone());
        Value {
            batches: position.batches,
            samples: position.samples,
            epoch: self.order.epoch(position),
            sources: names.zip(position.cursors.iter().copied()).collect(),
            skipped: self.skips.clone(),
        }
    }
}

impl<B> Loader<B> {
    /// Where the loader is now, for [`state_at`](Self::state_at).
    pub fn position(&self) -> Position {
        self.position.clone()
    }

    /// Describes the loader as it was at an earlier position. A loop that has taken a batch and not
    /// trained on it yet saves this, so that a resume gets that batch again.
    ///
    /// # Errors
    ///
    /// If one of its settings cannot be used.
    pub fn state_at(&self, position: &Position) -> Result<State> {
        self.check().map_err(|error| Error::invalid("the loader cannot be used:", error))?;
        let state = State::new().kind("loader").settings(&self.settings());
        let state = state.value(&self.value_at(position));
        Ok(state.inputs(self.order.sources.contents.clone()))
    }
}

impl<B> Stateful for Loader<B> {
    fn state(&self) -> Result<State> {
        self.state_at(&self.position)
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        let value: Value = restored.value()?;
        self.discard_read_ahead();

        let mut cursors = Vec::new();
        for source in &self.order.sources.list {
            // After an allowed change, a source may be new, or shorter than it was.
            let cursor = value.sources.get(&source.name).copied().unwrap_or_default();
            cursors.push(cursor.within(source.len));
        }
        self.position = Position { batches: value.batches, samples: value.samples, cursors };

        self.skips = value.skipped;
        for batches in &self.requested_skips {
            // Failing here would leave the whole state unusable, so `next_batch` does.
            if self.skips.check_not_taken(batches, value.batches).is_ok() {
                self.skips.insert(batches.clone());
            }
        }
        Ok(())
    }

    fn current_step(&self) -> Result<u64> {
        Ok(0)
    }
}
