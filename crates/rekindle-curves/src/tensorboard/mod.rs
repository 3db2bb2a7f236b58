//! Keeps a folder of event files in step with a history.
//!
//! TensorBoard has two readers, and each forgets points in its own way:
//!
//! - The Python reader forgets all points from a step on when a session starts at that step. It
//!   ignores the first such start that it meets.
//! - The Rust reader, which is the default, ignores sessions. A new point makes it forget those of
//!   the same tag from that step on.

mod file;
mod proto;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use rekindle_runtime::warn;
use rekindle_state::{Change, MetricHistory, Metrics};

use crate::{Error, Result};
use file::{EventFile, Folder, read_events};
use proto::{Event, Value};

/// The one tag for all of a run's events, in the form that PyTorch gives its texts.
const EVENTS_TAG: &str = "events/text_summary";

/// Writes one run's event files, so that TensorBoard shows its history and nothing else.
///
/// Each new writer replaces what earlier ones wrote in its folder. So after a resume or a rollback
/// there is one clean curve, also in a TensorBoard that has kept running. Files of other programs
/// are left alone. Give each run a folder of its own, and of several ranks let only rank 0 write.
///
/// Metrics become scalars, in `f32`, and events become text. A point's wall time is when it was
/// written, since a history has no times. The writer holds a copy of the history.
///
/// # Example
///
/// ```
/// use rekindle_curves::{MetricHistory, Metrics, TensorBoard};
///
/// # let folder = tempfile::tempdir()?;
/// // In a training loop these are `run.history()?` and `state.metrics()`.
/// let so_far = MetricHistory::new();
/// let metrics = Metrics::new();
///
/// TensorBoard::create(&folder, &so_far)?.follow(&metrics);
/// metrics.record(1, "loss", 2.5)?; // TensorBoard can read it at once
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TensorBoard {
    folder: PathBuf,
    file: EventFile,
    /// What a reader of the file shows.
    shown: MetricHistory,
}

impl TensorBoard {
    /// Writes `history` into `folder`, which is created if it is missing.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the folder or an event file cannot be read or written.
    pub fn create(folder: impl AsRef<Path>, history: &MetricHistory) -> Result<Self> {
        let folder = folder.as_ref();
        let folder = Folder::list(folder).map_err(|error| Error::io(folder, error))?;
        let mut file = folder.create_file()?;
        file.append(Event::file_header())?;
        // In case the Python reader ignores a start, let it be this one.
        file.append(Event::session_start(0))?;
        for (tag, step) in first_steps(&folder.files)? {
            let is_overwritten = first_step(history, &tag).is_some_and(|first| first <= step);
            if !is_overwritten {
                file.append(eraser(&tag, step))?;
            }
        }
        write_from(&mut file, history, 0)?;
        file.flush()?;
        // Only now, so that after a kill the next writer still finds which tags to erase.
        folder.empty_files()?;
        Ok(Self { folder: folder.into_path(), file, shown: history.clone() })
    }

    /// Makes the files show `history` instead. If it has only grown, only what is new is written.
    ///
    /// # Errors
    ///
    /// As [`create`](Self::create), and [`Error::Replaced`] if a newer writer uses the folder.
    pub fn update(&mut self, history: &MetricHistory) -> Result<()> {
        self.file.check_not_replaced()?;
        let last_step = last_step(&self.shown);
        if up_to(history, last_step) != self.shown {
            return self.start_over(history);
        }
        write_summaries(&mut self.file, history, last_step.saturating_add(1))?;
        self.shown = history.clone();
        self.file.flush()
    }

    /// From now on, writes all that `metrics` are told, and goes back when their state does.
    ///
    /// A dashboard is no reason to stop training: if a write fails, or a newer writer uses the
    /// folder, this logs a warning and writes no more.
    pub fn follow(self, metrics: &Metrics) {
        let mut writer = Some(self);
        metrics.observe(move |change| {
            if let Some(Err(error)) = writer.as_mut().map(|writer| writer.apply(change)) {
                warn(format_args!("TensorBoard is no longer updated: {error}"));
                writer = None;
            }
            Ok(())
        });
    }

    fn apply(&mut self, change: Change<'_>) -> Result<()> {
        self.file.check_not_replaced()?;
        match change {
            Change::Value { step, name, value } => self.add_value(step, name, value)?,
            Change::Event(event) => self.add_event(event)?,
            Change::Rewind { step } => self.start_over(&up_to(&self.shown, step))?,
            _ => {}
        }
        self.file.flush()
    }

    fn add_value(&mut self, step: u64, name: &str, value: f64) -> Result<()> {
        let is_latest = self.shown.series(name).last().is_none_or(|&(last, _)| last < step);
        self.shown.insert(step, name, value);
        if is_latest {
            self.file.append(Event::summary(step, vec![Value::scalar(name, value)]))
        } else {
            write_from(&mut self.file, &self.shown, step)
        }
    }

    fn add_event(&mut self, event: &rekindle_state::Event) -> Result<()> {
        let is_latest = self.shown.events().last().is_none_or(|last| last.step < event.step);
        self.shown.insert_event(event.clone());
        if is_latest {
            let text = Value::text(EVENTS_TAG, &[describe(event)]);
            self.file.append(Event::summary(event.step, vec![text]))
        } else {
            write_from(&mut self.file, &self.shown, event.step)
        }
    }

    fn start_over(&mut self, history: &MetricHistory) -> Result<()> {
        *self = Self::create(&self.folder, history)?;
        Ok(())
    }
}

/// Has both readers replace their points from `first_step` on with those of `history`.
fn write_from(file: &mut EventFile, history: &MetricHistory, first_step: u64) -> Result<()> {
    file.append(Event::session_start(first_step))?;
    write_summaries(file, history, first_step)
}

fn write_summaries(file: &mut EventFile, history: &MetricHistory, first_step: u64) -> Result<()> {
    for name in history.names() {
        let series = history.series(name);
        let start = series.partition_point(|&(step, _)| step < first_step);
        for &(step, value) in &series[start..] {
            file.append(Event::summary(step, vec![Value::scalar(name, value)]))?;
        }
    }
    // A tag holds one text for each step.
    let mut texts = BTreeMap::<u64, Vec<String>>::new();
    for event in history.events().filter(|event| event.step >= first_step) {
        texts.entry(event.step).or_default().push(describe(event));
    }
    for (step, lines) in texts {
        file.append(Event::summary(step, vec![Value::text(EVENTS_TAG, &lines)]))?;
    }
    Ok(())
}

fn describe(event: &rekindle_state::Event) -> String {
    format!("{}: {}", event.name, event.text)
}

/// Has the Rust reader forget a tag's points from `step` on.
///
/// A reader to which the tag is new learns its kind from the first value. The second replaces that
/// in the Rust reader, and the session that starts next removes it from the Python reader.
fn eraser(tag: &str, step: u64) -> Event {
    let of_its_kind = match tag {
        EVENTS_TAG => Value::text(tag, &[]),
        _ => Value::scalar(tag, f64::NAN),
    };
    Event::summary(step, vec![of_its_kind, Value::invisible(tag)])
}

/// Each tag that a running reader may have from `files`, and its first step.
fn first_steps(files: &[PathBuf]) -> Result<BTreeMap<String, u64>> {
    let mut first_steps = BTreeMap::new();
    for path in files {
        for event in read_events(path)? {
            let step = u64::try_from(event.step).unwrap_or(0);
            for value in event.summary.into_iter().flat_map(|summary| summary.values) {
                let first = first_steps.entry(value.tag).or_insert(step);
                *first = step.min(*first);
            }
        }
    }
    Ok(first_steps)
}

fn first_step(history: &MetricHistory, tag: &str) -> Option<u64> {
    match tag {
        EVENTS_TAG => history.events().next().map(|event| event.step),
        _ => history.series(tag).first().map(|&(step, _)| step),
    }
}

/// The last step that has a value or an event, or else 0.
fn last_step(history: &MetricHistory) -> u64 {
    let last_points = history.names().filter_map(|name| history.series(name).last());
    let steps = last_points.map(|&(step, _)| step);
    steps.chain(history.events().map(|event| event.step)).max().unwrap_or(0)
}

fn up_to(history: &MetricHistory, last_step: u64) -> MetricHistory {
    let mut earlier = MetricHistory::new();
    for name in history.names() {
        for &(step, value) in history.series(name).iter().filter(|(step, _)| *step <= last_step) {
            earlier.insert(step, name, value);
        }
    }
    for event in history.events().filter(|event| event.step <= last_step) {
        earlier.insert_event(event.clone());
    }
    earlier
}
