use std::{convert::Infallible, fmt, str::FromStr, sync::Arc};

use crate::{
    Error, ErrorKind, Keep, Result,
    format::{Entry, Id},
    protocol::{log::Lineage, retention::Candidates},
    storage::Storage,
};

/// Names one of a store's checkpoints. Of several with one step or label, it is the last to have
/// been the head.
///
/// As text it is `head`, a step, an id, `lowest:METRIC`, `highest:METRIC`, or else a label.
/// `label:42` is a label that looks like one of the others.
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Pick, SaveOptions, Store, Value};
///
/// let store = Store::memory();
/// let mut state = Value(1);
/// let mut run = Checkpointer::new(&store, "demo").resume(&mut state)?;
/// let best = run.save_with(&state, &SaveOptions::new().label("best"))?;
/// run.save(&state)?;
/// assert_eq!(store.checkpoint(&Pick::Label("best".into()))?.info().id, best.id);
///
/// assert_eq!("100".parse(), Ok(Pick::Step(100)));
/// assert_eq!("label:100".parse(), Ok(Pick::Label("100".into())));
/// assert_eq!("lowest:val/loss".parse(), Ok(Pick::Lowest("val/loss".into())));
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pick {
    /// The one that a run would resume from.
    #[default]
    Head,
    /// The one saved at this step.
    Step(u64),
    /// The one with this [label](crate::SaveOptions::label).
    Label(String),
    /// The one with this [id](crate::CheckpointInfo::id).
    Id(String),
    /// The one that [`Keep::Lowest`] ranks first by this metric, so never one that is abandoned or
    /// known to be damaged. A checkpoint with the very label `lowest:METRIC` wins.
    Lowest(String),
    /// Like [`Lowest`](Self::Lowest), for the highest value.
    Highest(String),
}

impl Pick {
    /// Finds the checkpoint in `retained`, whose last entry is the head.
    pub(crate) fn among(&self, retained: &[Arc<Entry>], storage: &Storage) -> Result<Arc<Entry>> {
        if let Some(entry) = retained.iter().rfind(|entry| self.matches(entry)) {
            return Ok(entry.clone());
        }
        let (rule, metric) = match self {
            Self::Lowest(metric) => (Keep::Lowest(1, metric.clone()), metric),
            Self::Highest(metric) => (Keep::Highest(1, metric.clone()), metric),
            _ => return Err(self.not_found(retained, storage)),
        };
        let Some(head) = retained.last() else { return Err(self.not_found(retained, storage)) };
        let lineage = Lineage::trace(storage, head, retained)?;
        let candidates = Candidates::new(retained, &lineage);
        if let Some(problem) = candidates.unknown_metric(metric) {
            return Err(Error::new(ErrorKind::NotFound, format_args!("in {storage}, {problem}")));
        }
        let best = candidates.kept_by(&rule);
        let entry = retained.iter().find(|entry| best.contains(&entry.id));
        entry.cloned().ok_or_else(|| self.not_found(retained, storage))
    }

    fn matches(&self, entry: &Entry) -> bool {
        match self {
            // The search runs from the end, so the first match is the head.
            Self::Head => true,
            Self::Step(step) => entry.id.step == *step,
            Self::Label(label) => entry.label.as_ref() == Some(label),
            Self::Id(id) => id.parse() == Ok(entry.id),
            Self::Lowest(_) | Self::Highest(_) => entry.label == Some(self.to_string()),
        }
    }

    fn not_found(&self, retained: &[Arc<Entry>], storage: &Storage) -> Error {
        const SHOWN: usize = 10;
        let last = &retained[retained.len().saturating_sub(SHOWN)..];
        let steps = Vec::from_iter(last.iter().map(|entry| entry.id.step));
        let message = if steps.is_empty() {
            format!("{storage} holds no checkpoint; check the location")
        } else {
            format!("{storage} has no checkpoint `{self}`; its last are at steps {steps:?}")
        };
        Error::new(ErrorKind::NotFound, message)
    }
}

impl FromStr for Pick {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let pick = if let Some(label) = text.strip_prefix("label:") {
            Self::Label(label.into())
        } else if let Some(metric) = text.strip_prefix("lowest:") {
            Self::Lowest(metric.into())
        } else if let Some(metric) = text.strip_prefix("highest:") {
            Self::Highest(metric.into())
        } else if let Ok(step) = text.parse() {
            Self::Step(step)
        } else if text == "head" {
            Self::Head
        } else if text.parse::<Id>().is_ok() {
            Self::Id(text.into())
        } else {
            Self::Label(text.into())
        };
        Ok(pick)
    }
}

impl fmt::Display for Pick {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head => f.write_str("head"),
            Self::Step(step) => write!(f, "{step}"),
            Self::Label(label) => write!(f, "label:{label}"),
            Self::Id(id) => f.write_str(id),
            Self::Lowest(metric) => write!(f, "lowest:{metric}"),
            Self::Highest(metric) => write!(f, "highest:{metric}"),
        }
    }
}
