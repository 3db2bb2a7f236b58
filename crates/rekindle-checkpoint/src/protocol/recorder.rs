//! Follows where a run stands: the checkpoint that it goes on from, and what it has recorded since.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use rekindle_state::raw::{Delta, Restore, Unsaved};

use crate::{
    Result,
    format::{Ancestry, Entry, Id, Manifest, Segment},
    protocol::{
        expiry::committed_manifest,
        log::{History, Lineage, ancestry_among},
        segment_writer, segments,
    },
    storage::Storage,
};

/// How many of the values at its step a manifest repeats. The history has them all.
const MAX_RECORDED: usize = 4096;

#[derive(Default)]
pub struct Recorder {
    /// `None` at the start of a run.
    parent: Option<Parent>,
    /// The step that the state has gone back to, if no checkpoint of this store stands for that.
    went_back_to: Option<u64>,
    /// What the parent's history may lack. A failed save may yet prove committed, but adding this
    /// twice is safe.
    unsaved: Delta,
    /// What has come since the last [`catch_up`](Self::catch_up).
    incoming: Unsaved,
}

/// The checkpoint that the next one follows.
struct Parent {
    entry: Arc<Entry>,
    segments: Vec<Segment>,
    recorded: BTreeMap<String, f64>,
    /// Whether this writer has written or read each segment.
    is_verified: bool,
}

impl Recorder {
    /// Goes on from a checkpoint that is in the store. Without its manifest, its metrics are lost.
    pub fn inherit(&mut self, entry: &Arc<Entry>, manifest: Option<&Manifest>) {
        self.parent = Some(Parent::new(entry, manifest, false));
        self.went_back_to = None;
        self.unsaved = segments::late_values(entry);
    }

    /// Goes on from a commit of this writer's.
    pub fn follow(&mut self, entry: &Arc<Entry>, manifest: &Manifest) {
        self.parent = Some(Parent::new(entry, Some(manifest), true));
        self.went_back_to = None;
    }

    /// It does not touch the store.
    pub fn add(&mut self, recorded: Unsaved) {
        self.incoming.append(recorded);
    }

    pub fn add_delta(&mut self, delta: Delta) {
        self.add(Unsaved { earlier: delta, ..Unsaved::default() });
    }

    /// Takes in what has been added. After a restore, that may mean another parent.
    ///
    /// `on_new_parent` is told of that first. If it fails, nothing has changed.
    pub fn catch_up(
        &mut self,
        storage: &Storage,
        history: &History,
        on_new_parent: impl FnOnce(&Entry) -> Result<()>,
    ) -> Result<()> {
        let restored = match &self.incoming.restore {
            Some(restore) => self.new_parent(storage, history, restore)?,
            None => None,
        };
        if let Some((entry, _)) = &restored {
            on_new_parent(entry)?;
        }
        let Unsaved { earlier, restore, later } = mem::take(&mut self.incoming);
        if let Some((entry, manifest)) = restored {
            self.inherit(&entry, Some(&manifest));
        } else {
            if let Some(step) = earlier.rewound_to {
                self.go_back_to(step);
            }
            self.unsaved.append(&earlier);
            if let Some(restore) = restore {
                self.go_back_to(restore.step);
            }
        }
        self.unsaved.append(&later);
        Ok(())
    }

    pub fn unsaved(&self) -> &Delta {
        &self.unsaved
    }

    /// Takes note that the log now holds late values of the parent's.
    pub fn follow_late_values(&mut self, entry: &Arc<Entry>) {
        if let Some(parent) = self.parent.as_mut().filter(|parent| parent.entry.id == entry.id) {
            parent.recorded = entry.with_late_values(&parent.recorded);
        }
    }

    /// Call it once all that was taken in is known to be committed.
    pub fn mark_saved(&mut self) {
        self.unsaved = Delta::default();
    }

    /// Whether a save would change the history. It would not if a finished run is started again,
    /// and repeats its last evaluation.
    pub fn has_news(&self) -> bool {
        let Some(parent) = &self.parent else { return !self.unsaved.is_empty() };
        let added = &self.unsaved.added;
        let is_known = |name| match (added.series(name), parent.recorded.get(name)) {
            (&[(step, value)], Some(&known)) => step == parent.entry.id.step && value == known,
            _ => false,
        };
        self.unsaved.rewound_to.is_some()
            || added.events().next().is_some()
            || !added.names().all(is_known)
    }

    /// The finite values at `step`. If there are too many, the `wanted` ones go first.
    pub fn values_at(&self, step: u64, wanted: &BTreeSet<String>) -> BTreeMap<String, f64> {
        let mut values = match &self.parent {
            Some(parent) if parent.entry.id.step == step && self.unsaved.rewound_to.is_none() => {
                parent.recorded.clone()
            }
            _ => BTreeMap::new(),
        };
        for name in self.unsaved.added.names() {
            let series = self.unsaved.added.series(name);
            if let Ok(index) = series.binary_search_by_key(&step, |&(step, _)| step) {
                values.insert(name.to_owned(), series[index].1);
            }
        }
        let mut finite = Vec::from_iter(values.into_iter().filter(|(_, value)| value.is_finite()));
        finite.sort_by_key(|(name, _)| !wanted.contains(name));
        finite.into_iter().take(MAX_RECORDED).collect()
    }

    /// What the attempt `id` descends from. With no parent, it is the root of a new run.
    pub fn ancestry(
        &self,
        storage: &Storage,
        history: &History,
        unlisted: &[Id],
        id: Id,
    ) -> Result<Ancestry> {
        let Some(Parent { entry: parent, .. }) = &self.parent else {
            return Ok(Ancestry { root: Some(id), except: Vec::new() });
        };
        let lineage = Lineage::trace(storage, parent, &history.retained)?;
        let last_step = self.went_back_to.unwrap_or(u64::MAX);
        let is_ancestor = |entry: &Entry| lineage.contains(entry) && entry.id.step <= last_step;
        Ok(ancestry_among(&history.retained, unlisted, parent.root(), is_ancestor))
    }

    /// The segments of the history so far, without what is unsaved.
    pub fn saved_segments(&self) -> Vec<Segment> {
        self.parent.as_ref().map(|parent| parent.segments.clone()).unwrap_or_default()
    }

    /// Writes the segment of the attempt `id` durably, if it needs one, and returns all of its own.
    pub fn write(&mut self, storage: &Storage, id: Id) -> Result<Vec<Segment>> {
        if let Some(parent) = self.parent.as_mut().filter(|parent| !parent.is_verified) {
            segment_writer::mark_lost(storage, parent.entry.id, &mut parent.segments)?;
            parent.is_verified = true;
        }
        if self.unsaved.is_empty() {
            return Ok(self.saved_segments());
        }
        let owner = self.parent.as_ref().map_or(id, |parent| parent.entry.id);
        segment_writer::append(storage, owner, self.saved_segments(), id, &self.unsaved)
    }

    /// The restored checkpoint, if it is one of this store's and the run does not stand on it already.
    fn new_parent(
        &self,
        storage: &Storage,
        history: &History,
        restore: &Restore,
    ) -> Result<Option<(Arc<Entry>, Manifest)>> {
        let id = restore.checkpoint.as_ref().and_then(|id| id.parse().ok());
        let Some(entry) = id.and_then(|id| history.find(id)) else { return Ok(None) };
        let is_parent = self.parent.as_ref().is_some_and(|parent| parent.entry.id == entry.id);
        let went_back_to = self.went_back_to.into_iter().chain(self.incoming.earlier.rewound_to);
        if is_parent && went_back_to.min().is_none_or(|step| step >= restore.step) {
            return Ok(None);
        }
        match committed_manifest(storage, entry) {
            Ok(manifest) => Ok(Some((entry.clone(), manifest))),
            Err(error) if error.is_outage() => Err(error),
            // It has been damaged or dropped since. The history up to its step is nearly always the same.
            Err(_) => Ok(None),
        }
    }

    fn go_back_to(&mut self, step: u64) {
        let is_before_parent =
            self.parent.as_ref().is_some_and(|parent| step < parent.entry.id.step);
        if is_before_parent {
            self.went_back_to = Some(self.went_back_to.map_or(step, |earlier| earlier.min(step)));
        }
        if is_before_parent || self.unsaved.reaches_past(step) {
            self.unsaved.rewind(step);
        }
    }
}

impl Parent {
    fn new(entry: &Arc<Entry>, manifest: Option<&Manifest>, is_verified: bool) -> Self {
        Self {
            entry: entry.clone(),
            segments: manifest.map(|manifest| manifest.history.clone()).unwrap_or_default(),
            recorded: entry
                .with_late_values(manifest.map_or(&entry.recorded, |manifest| &manifest.recorded)),
            is_verified,
        }
    }
}
