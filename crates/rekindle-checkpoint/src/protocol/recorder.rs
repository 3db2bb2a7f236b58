//! Adds what a run has recorded to its metric history, at a cost that does not grow with the run.
//!
//! A save writes one segment, with what is new. So that there are never many, they are merged as a
//! counter carries: the 32nd of one level takes in the other 31, and is of the next level.

use std::{collections::BTreeMap, io::Write, slice};

use rekindle_runtime::warn;
use rekindle_state::{Event, raw::Delta};

use crate::{
    Error, ErrorKind, Result,
    base::threads,
    format::{HISTORY, Hash, Id, Manifest, Segment, segment},
    protocol::segments,
    storage::Storage,
};

/// Metrics stand in the log, so their number is bounded.
pub const MAX_METRICS: usize = 64;
const SEGMENTS_PER_LEVEL: usize = 32;
/// A merge holds all of its input in memory.
const MAX_MERGED_SIZE: u64 = 64 << 20;

#[derive(Default)]
pub struct Recorder {
    /// `None` before a store's first commit.
    head: Option<Head>,
    /// What the head may lack. A failed save may yet prove committed, but adding this twice is safe.
    unsaved: Delta,
}

/// The history of the checkpoint that the next one follows.
struct Head {
    id: Id,
    segments: Vec<Segment>,
    recorded: BTreeMap<String, f64>,
    /// Whether this writer has written or read each segment.
    is_verified: bool,
}

impl Recorder {
    /// Goes on from a checkpoint that another writer has left.
    pub fn inherit(&mut self, manifest: &Manifest) {
        self.head = Some(Head::of(manifest, false));
    }

    /// Goes on from a commit of this writer's.
    pub fn follow(&mut self, manifest: &Manifest) {
        self.head = Some(Head::of(manifest, true));
    }

    pub fn add(&mut self, delta: &Delta) {
        self.unsaved.append(delta);
    }

    /// Call it once all that was added is known to be committed.
    pub fn mark_saved(&mut self) {
        self.unsaved = Delta::default();
    }

    /// Whether a save would change the history. It would not if a finished run is started again,
    /// and repeats its last evaluation.
    pub fn has_news(&self) -> bool {
        let Some(head) = &self.head else { return !self.unsaved.is_empty() };
        let added = &self.unsaved.added;
        let is_known = |name| match (added.series(name), head.recorded.get(name)) {
            (&[(step, value)], Some(&known)) => step == head.id.step && value == known,
            _ => false,
        };
        self.unsaved.rewound_to.is_some()
            || added.events().next().is_some()
            || !added.names().all(is_known)
    }

    /// The finite values at `step`. If there are too many, the `wanted` ones go first.
    pub fn values_at(&self, step: u64, wanted: &[&str]) -> BTreeMap<String, f64> {
        let mut values = match &self.head {
            Some(head) if head.id.step == step && self.unsaved.rewound_to.is_none() => {
                head.recorded.clone()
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
        finite.sort_by_key(|(name, _)| !wanted.contains(&name.as_str()));
        finite.into_iter().take(MAX_METRICS).collect()
    }

    /// Writes the segment of the attempt `id` durably, if it needs one, and returns all of its own.
    pub fn write(&self, storage: &Storage, id: Id) -> Result<Vec<Segment>> {
        let mut new = self.unsaved.clone();
        let mut kept = Vec::new();
        let mut level = 0;
        if let Some(head) = &self.head {
            kept.clone_from(&head.segments);
            if !head.is_verified {
                drop_damaged(storage, head.id, &mut kept, &mut new)?;
            }
            if !new.is_empty() {
                level = merge_tail(storage, head.id, &mut kept, &mut new)?;
            }
        }
        if !new.is_empty() {
            kept.push(write_segment(storage, id, &new, level)?);
        }
        Ok(kept)
    }
}

impl Head {
    fn of(manifest: &Manifest, is_verified: bool) -> Self {
        let segments = manifest.history.clone();
        Self { id: manifest.id, segments, recorded: manifest.recorded.clone(), is_verified }
    }
}

/// Moves the segments that are due for a merge from `kept` into `new`, and returns its level.
fn merge_tail(
    storage: &Storage,
    owner: Id,
    kept: &mut Vec<Segment>,
    new: &mut Delta,
) -> Result<u32> {
    let mut level = 0;
    let mut start = kept.len();
    while let Some(earlier) = start.checked_sub(SEGMENTS_PER_LEVEL - 1) {
        let is_level_full = kept[earlier..start].iter().all(|segment| segment.level == level);
        let size = kept[earlier..].iter().fold(0, |sum, segment| segment.size.saturating_add(sum));
        if !is_level_full || size > MAX_MERGED_SIZE {
            break;
        }
        start = earlier;
        level += 1;
    }

    let mut due = kept.split_off(start);
    let mut merged = match segments::read_all(storage, owner, &due) {
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            drop_damaged(storage, owner, &mut due, new)?;
            segments::read_all(storage, owner, &due)?
        }
        read => read?,
    };
    merged.append(new);
    *new = merged;
    Ok(level)
}

/// Leaves out what is damaged, and notes that in `new`. Lost curves must not stop a run from saving,
/// nor make every later checkpoint fail its verification.
fn drop_damaged(
    storage: &Storage,
    owner: Id,
    listed: &mut Vec<Segment>,
    new: &mut Delta,
) -> Result<()> {
    let check = |segment: &Segment, _: &mut _| match segments::read_all(
        storage,
        owner,
        slice::from_ref(segment),
    ) {
        Ok(_) => Ok(None),
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(Some((segment.id, error))),
        Err(error) => Err(error),
    };
    let damage = threads::map(storage.profile().readers, listed, check)?;
    for (id, error) in damage.into_iter().flatten() {
        warn(format_args!("the history of metrics goes on with a gap: {error}"));
        let text = format!("values up to here are lost: {} was damaged", segment::key(id));
        new.added.insert_event(Event::new(id.step, "history", text));
        listed.retain(|segment| segment.id != id);
    }
    Ok(())
}

fn write_segment(storage: &Storage, id: Id, delta: &Delta, level: u32) -> Result<Segment> {
    let bytes = segment::encode(delta).map_err(|problem| {
        Error::invalid(format_args!(
            "cannot write the history of metrics: {problem}; record fewer names and events"
        ))
    })?;
    let key = segment::key(id);
    let size = bytes.len() as u64;
    let mut produce = |out: &mut dyn Write| out.write_all(&bytes);
    let uploaded = storage.backend.upload(&key, size, &mut produce);
    uploaded.map_err(|error| storage.failed("write", &key, error))?;
    storage.sync_directory(HISTORY)?;
    // The upload may have had to make that directory.
    storage.sync_directory("")?;
    Ok(Segment { id, size, xxh3: Hash::of(&bytes), level })
}
