//! Numbers and events that a loop records, on their way into checkpoints.

mod delta;
mod feed;
mod history;
mod observers;
mod unsaved;

use std::{
    fmt, mem,
    sync::{Arc, Weak},
};

pub use delta::Delta;
use feed::Inbox;
pub use feed::{Feed, Listener};
pub use history::{Event, MetricHistory};
use observers::Observers;
use parking_lot::{Mutex, ReentrantMutex};
pub use unsaved::{Restore, Unsaved};

use crate::{Error, Result};

const MAX_NAME_SIZE: usize = 256;
const MAX_TEXT_SIZE: usize = 64 << 10;

/// Records a run's curves, so that they are committed with its checkpoints. Clones share everything.
///
/// A `TrainingState` has one. Any other state is given one by
/// [`Components::with_metrics`](crate::Components::with_metrics) or
/// [`State::metrics`](crate::State::metrics). Each save stores what has been recorded since the one
/// before. Record a step's values before you save it: only then can a new best value make the save
/// due. Until a save takes them, values are held in memory, at 16 bytes each.
///
/// Metrics are no component, and no part of a [fingerprint](crate::fingerprint).
///
/// # Example
///
/// ```
/// use rekindle_state::{Components, Metrics};
///
/// let metrics = Metrics::new();
/// let mut step = 0;
/// while step < 3 {
///     step += 1;
///     metrics.record(step, "train/loss", 1. / step as f64)?;
///     let _to_save = Components::new().with_step(&mut step).with_metrics(&metrics);
/// }
/// assert!(metrics.record(step, " ", 0.).is_err());
/// # Ok::<(), rekindle_state::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Metrics(Arc<Shared>);

/// One thing that [`Metrics`] have been told, as an [observer](Metrics::observe) hears it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Change<'a> {
    /// A value was recorded.
    Value {
        /// Its step.
        step: u64,
        /// The metric.
        name: &'a str,
        /// The value.
        value: f64,
    },
    /// An event was noted.
    Event(&'a Event),
    /// A restore has taken the state back and training goes on from there, so what came after this
    /// step no longer counts.
    Rewind {
        /// The step that the restore went back to.
        step: u64,
    },
}

impl Change<'_> {
    fn step(&self) -> u64 {
        match self {
            Self::Value { step, .. } | Self::Rewind { step } => *step,
            Self::Event(event) => event.step,
        }
    }
}

#[derive(Default)]
struct Shared {
    runs: Mutex<Runs>,
    /// An observer may record in its turn, and so take this lock again.
    observers: ReentrantMutex<Observers>,
}

#[derive(Default)]
struct Runs {
    /// One for each run that saves the state.
    inboxes: Vec<Weak<Inbox>>,
    /// What was recorded while there was no run.
    backlog: Unsaved,
}

impl Runs {
    /// Returns whether there is any run.
    fn for_each_inbox(&mut self, visit: impl Fn(&Inbox)) -> bool {
        self.inboxes.retain(|inbox| inbox.upgrade().inspect(|inbox| visit(inbox)).is_some());
        !self.inboxes.is_empty()
    }
}

impl Metrics {
    /// One that has recorded nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records a value at a step of the state's. A second value for that step replaces the first.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `name` is blank or over 256 bytes. An [observer](Self::observe)'s error
    /// is passed on, once the value has been recorded.
    pub fn record(&self, step: u64, name: &str, value: impl Into<f64>) -> Result<()> {
        check_name(name)?;
        self.tell(Change::Value { step, name, value: value.into() })
    }

    /// Notes an [`Event`]. The very same event counts once.
    ///
    /// # Errors
    ///
    /// As [`record`](Self::record), and if `text` is over 64 KiB.
    pub fn note(&self, step: u64, name: &str, text: impl fmt::Display) -> Result<()> {
        check_name(name)?;
        let event = Event::new(step, name, text.to_string());
        if event.text.len() > MAX_TEXT_SIZE {
            let size = event.text.len();
            return Err(Error::invalid(
                format_args!("the event {name:?}"),
                format_args!("has {size} bytes of text; shorten it to {MAX_TEXT_SIZE}"),
            ));
        }
        self.tell(Change::Event(&event))
    }

    /// Has `observer` told of every change from now on, for instance to feed a dashboard. It runs on
    /// the thread that records. It may record a derived value, such as a perplexity, which all
    /// observers hear next.
    pub fn observe(&self, observer: impl FnMut(Change<'_>) -> Result<()> + Send + 'static) {
        self.0.observers.lock().add(Box::new(observer));
    }

    pub(crate) fn note_restore(&self, step_before: u64, restore: &Restore) {
        let mut runs = self.0.runs.lock();
        if !runs.for_each_inbox(|inbox| inbox.note_restore(restore.clone())) {
            runs.backlog.note_restore(restore.clone());
        }
        drop(runs);
        self.0.observers.lock().note_restore(step_before, restore.step);
    }

    fn tell(&self, change: Change<'_>) -> Result<()> {
        let mut runs = self.0.runs.lock();
        if !runs.for_each_inbox(|inbox| inbox.apply(change)) {
            runs.backlog.apply(change);
        }
        drop(runs);
        self.0.observers.lock().tell(change)
    }

    fn open_inbox(&self, with_backlog: impl FnOnce(Unsaved) -> Inbox) -> Arc<Inbox> {
        let mut runs = self.0.runs.lock();
        let inbox = Arc::new(with_backlog(mem::take(&mut runs.backlog)));
        runs.inboxes.push(Arc::downgrade(&inbox));
        inbox
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn has_other_handles(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.trim().is_empty() {
        return Err(Error::invalid("a metric's name", "is blank; give one such as `val_loss`"));
    }
    if name.len() > MAX_NAME_SIZE {
        let problem = format_args!("has {} bytes; shorten it to {MAX_NAME_SIZE}", name.len());
        return Err(Error::invalid("a metric's name", problem));
    }
    Ok(())
}
