//! The files of a metric history. Each is plain safetensors, and holds what changed over some saves.

use std::{collections::HashMap, ops::Not};

use rekindle_state::{Event, raw::Delta};
use safetensors::{
    SafeTensors,
    tensor::{Dtype, TensorView},
};
use serde::{Deserialize, Serialize};

use super::{HISTORY, Hash, Id};

const SUFFIX: &str = ".safetensors";
const STEPS: &str = "steps/";
const VALUES: &str = "values/";
/// The tensor that holds the events, as JSON. The header would have no room for many.
const EVENTS: &str = "events";
/// The key of [`Notes`] in the file's metadata.
const NOTES: &str = "history";

/// One such file, as a manifest lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Segment {
    /// The save that wrote it.
    pub id: Id,
    pub size: u64,
    pub xxh3: Hash,
    /// How many merges deep it is.
    pub level: u32,
    /// As in the file, for a reader that cannot read that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewound_to: Option<u64>,
    /// Whether its writer could not read it. It stays listed, in case the file is put back.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub lost: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Notes {
    rewound_to: Option<u64>,
    /// Only in format 2.
    #[serde(default, skip_serializing)]
    events: Vec<Event>,
}

/// Evenly spaced steps: the first, the distance between two, and how many there are.
type StepRun = [u64; 3];

pub fn key(id: Id) -> String {
    format!("{HISTORY}/{id}{SUFFIX}")
}

/// The save that a file in the history's directory is from. Nothing else there is ever deleted.
pub fn id_of(name: &str) -> Option<Id> {
    name.strip_suffix(SUFFIX)?.parse().ok()
}

pub fn encode(delta: &Delta) -> Result<Vec<u8>, String> {
    let mut tensors = Vec::new();
    for name in delta.added.names() {
        let points = delta.added.series(name);
        let runs = step_runs(points);
        let steps = Vec::from_iter(runs.iter().flatten().flat_map(|word| word.to_le_bytes()));
        let values = Vec::from_iter(points.iter().flat_map(|(_, value)| value.to_le_bytes()));
        tensors.push((format!("{STEPS}{name}"), Dtype::U64, vec![runs.len(), 3], steps));
        tensors.push((format!("{VALUES}{name}"), Dtype::F64, vec![points.len()], values));
    }
    let events = Vec::from_iter(delta.added.events());
    if !events.is_empty() {
        let json = serde_json::to_vec(&events).map_err(text)?;
        tensors.push((EVENTS.to_owned(), Dtype::U8, vec![json.len()], json));
    }
    let mut views = Vec::new();
    for (name, dtype, shape, bytes) in &tensors {
        let view = TensorView::new(*dtype, shape.clone(), bytes).map_err(text)?;
        views.push((name, view));
    }
    let notes = Notes { rewound_to: delta.rewound_to, events: Vec::new() };
    let notes = serde_json::to_string(&notes).map_err(text)?;
    safetensors::serialize(views, Some(HashMap::from([(NOTES.into(), notes)]))).map_err(text)
}

/// Applies a file to the history before it.
pub fn decode_onto(history: &mut Delta, bytes: &[u8]) -> Result<(), String> {
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(text)?;
    let notes = header.metadata().as_ref().and_then(|metadata| metadata.get(NOTES));
    let notes: Notes = serde_json::from_str(notes.ok_or("it has no metadata")?).map_err(text)?;
    if let Some(step) = notes.rewound_to {
        history.rewind(step);
    }

    let file = SafeTensors::deserialize(bytes).map_err(text)?;
    let events = match file.tensor(EVENTS) {
        Ok(json) => serde_json::from_slice(json.data()).map_err(text)?,
        Err(_) => notes.events,
    };
    for event in events {
        history.added.insert_event(event);
    }
    for (tensor_name, values) in file.iter() {
        let Some(name) = tensor_name.strip_prefix(VALUES) else { continue };
        let steps = file.tensor(&format!("{STEPS}{name}")).map_err(text)?;
        let Some(points) = points(&steps, &values) else {
            return Err(format!("{name:?} does not have one rising step for each value"));
        };
        history.add_series(name, &points);
    }
    Ok(())
}

fn step_runs(points: &[(u64, f64)]) -> Vec<StepRun> {
    let mut runs: Vec<StepRun> = Vec::new();
    let mut previous = 0;
    for &(step, _) in points {
        let distance = step - previous;
        match runs.last_mut() {
            Some([_, stride, count]) if *count == 1 || *stride == distance => {
                *stride = distance;
                *count += 1;
            }
            _ => runs.push([step, 1, 1]),
        }
        previous = step;
    }
    runs
}

fn points(steps: &TensorView, values: &TensorView) -> Option<Vec<(u64, f64)>> {
    if steps.dtype() != Dtype::U64 || values.dtype() != Dtype::F64 {
        return None;
    }
    let (words, _) = steps.data().as_chunks::<8>();
    let (runs, []) = words.as_chunks::<3>() else { return None };
    let (values, _) = values.data().as_chunks::<8>();

    let mut points: Vec<(u64, f64)> = Vec::with_capacity(values.len());
    for run in runs {
        let [first, stride, count] = run.map(u64::from_le_bytes);
        let own_values = values[points.len()..].get(..usize::try_from(count).ok()?)?;
        // The last step has to fit, so that none before it can overflow.
        first.checked_add(stride.checked_mul(count.checked_sub(1)?)?)?;
        if stride == 0 || points.last().is_some_and(|&(previous, _)| previous >= first) {
            return None;
        }
        let point = |(index, value): (usize, &[u8; 8])| {
            (first + stride * index as u64, f64::from_le_bytes(*value))
        };
        points.extend(own_values.iter().enumerate().map(point));
    }
    (points.len() == values.len()).then_some(points)
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_delta(random: &mut fastrand::Rng) -> Delta {
        let mut delta = Delta::default();
        if random.bool() {
            delta.rewind(random.u64(..));
        }
        for name in ["loss", "val/loss", "__metadata__", "\"\n"] {
            let stride = random.u64(1..4);
            for index in 0..random.u64(..20) {
                let step = if random.u8(..8) == 0 { u64::MAX - index } else { index * stride };
                delta.added.insert(step, name, f64::from_bits(random.u64(..)));
            }
        }
        delta.added.insert_event(Event::new(random.u64(..), "optimizer.lr", "0.1 → 0.2"));
        delta
    }

    #[test]
    fn every_bit_comes_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let delta = random_delta(&mut random);
            let mut decoded = Delta::default();
            decode_onto(&mut decoded, &encode(&delta).unwrap()).unwrap();
            assert_eq!(decoded, delta);
        }
    }

    #[test]
    fn steps_that_do_not_match_the_values_are_refused() {
        let values = TensorView::new(Dtype::F64, vec![2], &[0; 16]).unwrap();
        let count = |runs: &[u64]| {
            let bytes = Vec::from_iter(runs.iter().flat_map(|word| word.to_le_bytes()));
            let steps = TensorView::new(Dtype::U64, vec![runs.len()], &bytes).unwrap();
            points(&steps, &values).map(|points| points.len())
        };
        assert_eq!(count(&[5, 1, 2]), Some(2));
        let wrong: [&[u64]; 7] = [
            &[5, 1, 1],
            &[5, 1, u64::MAX],
            &[5, 0, 2],
            &[5, 1, 0],
            &[u64::MAX, 1, 2],
            &[5, 1, 1, 5, 1, 1],
            &[5, 1, 2, 9],
        ];
        for runs in wrong {
            assert_eq!(count(runs), None, "{runs:?}");
        }
    }
}
