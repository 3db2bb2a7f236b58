//! The values that checkpoints are ranked by. They come from the head's own history, so it makes no
//! difference when a value was recorded, or how many other metrics there are.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use rekindle_state::{MetricHistory, raw::Delta};

use crate::{
    ErrorKind, Result,
    format::{Entry, Id},
    protocol::{expiry::committed_manifest, segments},
    storage::Storage,
};

#[derive(Default)]
pub struct Scores {
    /// The metrics whose series are held.
    tracked: BTreeSet<String>,
    history: Delta,
    /// The first step of each metric in the history, tracked or not.
    first_steps: BTreeMap<String, u64>,
    /// What the manifests have recorded, if part of the history cannot be read.
    from_manifests: HashMap<Id, BTreeMap<String, f64>>,
    /// Checkpoints of format 2 whose values are not the history's. They are from a run that an import
    /// has replaced, which that format does not record.
    strangers: HashSet<Id>,
}

impl Scores {
    /// For a run that has no history yet.
    pub fn new(tracked: BTreeSet<String>) -> Self {
        Self { tracked, ..Self::default() }
    }

    /// Reads the history of `head`, unless no metric is tracked. Damage is no error: the values then
    /// come from the checkpoints themselves.
    pub fn read(
        storage: &Storage,
        head: &Entry,
        retained: &[Arc<Entry>],
        tracked: BTreeSet<String>,
    ) -> Result<Self> {
        let mut scores = Self::new(tracked);
        if scores.tracked.is_empty() {
            return Ok(scores);
        }
        let readable = match committed_manifest(storage, head) {
            Ok(manifest) => Some(segments::read_of(storage, head, &manifest.history)?),
            Err(error) if error.kind() == ErrorKind::Corrupt => None,
            Err(error) => return Err(error),
        };
        if let Some(readable) = &readable {
            scores.apply(&readable.history);
        }
        match readable.filter(|readable| readable.gaps.is_empty()) {
            Some(whole) => scores.strangers = strangers(retained, &whole.history.added),
            None => scores.read_manifests(storage, retained)?,
        }
        Ok(scores)
    }

    /// Takes in what has changed in the history. Doing so twice does no harm.
    pub fn apply(&mut self, delta: &Delta) {
        if let Some(step) = delta.rewound_to {
            self.history.rewind(step);
            self.first_steps.retain(|_, first| *first <= step);
        }
        for name in delta.added.names() {
            let series = delta.added.series(name);
            if let Some(&(step, _)) = series.first() {
                let first = self.first_steps.entry(name.to_owned()).or_insert(step);
                *first = step.min(*first);
            }
            if self.tracked.contains(name) {
                self.history.add_series(name, series);
            }
        }
    }

    /// A tracked metric's steps and values.
    pub fn series(&self, metric: &str) -> &[(u64, f64)] {
        self.history.added.series(metric)
    }

    /// Each metric in the history, with its first step.
    pub fn first_steps(&self) -> impl Iterator<Item = (&str, u64)> {
        self.first_steps.iter().map(|(name, step)| (name.as_str(), *step))
    }

    pub fn given(&self, entry: &Entry, metric: &str) -> Option<f64> {
        entry.metrics.get(metric).copied().filter(|_| !self.strangers.contains(&entry.id))
    }

    /// The finite value that was recorded at a checkpoint's step. The history speaks only for the
    /// head's ancestors.
    pub fn recorded(&self, entry: &Entry, metric: &str, is_ancestor: bool) -> Option<f64> {
        if self.strangers.contains(&entry.id) {
            return None;
        }
        let in_history = value_at(self.series(metric), entry.id.step).filter(|_| is_ancestor);
        let value = in_history
            .or_else(|| entry.late.get(metric).copied().map(f64::from_bits))
            .or_else(|| entry.recorded.get(metric).copied())
            .or_else(|| self.from_manifests.get(&entry.id)?.get(metric).copied());
        value.filter(|value| value.is_finite())
    }

    fn read_manifests(&mut self, storage: &Storage, retained: &[Arc<Entry>]) -> Result<()> {
        for entry in retained.iter().filter(|entry| entry.has_more_recorded) {
            match committed_manifest(storage, entry) {
                Ok(manifest) => drop(self.from_manifests.insert(entry.id, manifest.recorded)),
                Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Expired) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn strangers(retained: &[Arc<Entry>], history: &MetricHistory) -> HashSet<Id> {
    let disagrees = |entry: &Entry| {
        let mut own = entry.recorded.iter();
        own.any(|(name, value)| value_at(history.series(name), entry.id.step) != Some(*value))
    };
    let old = retained.iter().filter(|entry| entry.ancestry.is_none());
    old.filter(|entry| disagrees(entry)).map(|entry| entry.id).collect()
}

fn value_at(series: &[(u64, f64)], step: u64) -> Option<f64> {
    let index = series.binary_search_by_key(&step, |(step, _)| *step).ok()?;
    Some(series[index].1)
}
