//! Adds to a metric history, at a cost that does not grow with the run.
//!
//! A save writes one segment, with what is new. So that there are never many, they are merged as a
//! counter carries: the 32nd of one level takes in the other 31, and is of the next level.

use std::{io::Write, slice};

use rekindle_runtime::warn;
use rekindle_state::raw::Delta;

use crate::{
    Error, Result,
    base::threads,
    format::{HISTORY, Hash, Id, Segment, segment},
    protocol::segments,
    storage::Storage,
};

const SEGMENTS_PER_LEVEL: usize = 32;
/// A merge holds all of its input in memory.
const MAX_MERGED_SIZE: u64 = 64 << 20;

/// Writes `new` durably as the segment of the attempt `id`, and returns the list that then results.
/// The checkpoint `owner` lists the earlier segments.
pub fn append(
    storage: &Storage,
    owner: Id,
    mut listed: Vec<Segment>,
    id: Id,
    new: &Delta,
) -> Result<Vec<Segment>> {
    let (start, level) = due_for_merge(&listed);
    let mut merged = segments::read(storage, owner, &listed[start..])?;
    if merged.gaps.is_empty() {
        merged.history.append(new);
        listed.truncate(start);
        listed.push(write(storage, id, &merged.history, level)?);
    } else {
        mark_lost(storage, owner, &mut listed[start..])?;
        listed.push(write(storage, id, new, 0)?);
    }
    Ok(listed)
}

/// Reads each segment, and marks those that cannot be read. They stay listed, so that the history is
/// whole again if their files are put back, as when a copy is finished.
pub fn mark_lost(storage: &Storage, owner: Id, listed: &mut [Segment]) -> Result<()> {
    let check = |segment: &Segment, _: &mut _| {
        let gaps = segments::read(storage, owner, slice::from_ref(segment))?.gaps;
        Ok(gaps.into_iter().next())
    };
    let gaps = threads::map(storage.profile().readers, listed, check)?;
    for (segment, gap) in listed.iter_mut().zip(gaps) {
        if let Some((_, error)) = gap.as_ref().filter(|_| !segment.lost) {
            warn(format_args!("the history of metrics goes on with a gap: {error}"));
        }
        segment.lost = gap.is_some();
    }
    Ok(())
}

/// Where the segments start that the next one takes in, and the level that it then has.
fn due_for_merge(listed: &[Segment]) -> (usize, u32) {
    let mut level = 0;
    let mut start = listed.len();
    while let Some(earlier) = start.checked_sub(SEGMENTS_PER_LEVEL - 1) {
        let can_merge = |segment: &Segment| segment.level == level && !segment.lost;
        let size =
            listed[earlier..].iter().fold(0, |sum, segment| segment.size.saturating_add(sum));
        if !listed[earlier..start].iter().all(can_merge) || size > MAX_MERGED_SIZE {
            break;
        }
        start = earlier;
        level += 1;
    }
    (start, level)
}

fn write(storage: &Storage, id: Id, delta: &Delta, level: u32) -> Result<Segment> {
    let bytes = segment::encode(delta).map_err(|problem| {
        Error::invalid(format_args!("cannot encode the metrics: {problem}; record fewer names"))
    })?;
    let key = segment::key(id);
    let size = bytes.len() as u64;
    let mut produce = |out: &mut dyn Write| out.write_all(&bytes);
    let uploaded = storage.backend.upload(&key, size, &mut produce);
    uploaded.map_err(|error| storage.failed("write", &key, error))?;
    storage.sync_directory(HISTORY)?;
    // The upload may have had to make that directory.
    storage.sync_directory("")?;
    let xxh3 = Hash::of(&bytes);
    Ok(Segment { id, size, xxh3, level, rewound_to: delta.rewound_to, lost: false })
}
