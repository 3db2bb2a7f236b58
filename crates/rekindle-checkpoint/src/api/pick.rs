use std::{convert::Infallible, fmt, str::FromStr, sync::Arc};

use rekindle_runtime::warn;

use crate::{
    Error, ErrorKind, Result,
    format::{Entry, Id, Rule},
    protocol::{
        log::{History, Lineage},
        retention::{Candidates, Scores, metrics_of},
    },
    storage::Storage,
};

/// Names one of a store's checkpoints. Of several with one step or label, it is the last to have
/// been the head. A call that drops a checkpoint, or takes its protection away, refuses such a pick.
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
    /// The one that [`Keep::Lowest`](crate::Keep::Lowest) ranks first by this metric, so never one
    /// that is abandoned or known to be damaged. If the history has a lower value at a step with no
    /// checkpoint, a warning says so. A checkpoint with the very label `lowest:METRIC` wins.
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
            Self::Lowest(metric) => (Rule::Lowest(1, metric.clone()), metric),
            Self::Highest(metric) => (Rule::Highest(1, metric.clone()), metric),
            _ => return Err(self.not_found(retained, storage)),
        };
        let best = self.best_by(&rule, metric, retained, storage)?;
        let entry = retained.iter().find(|entry| entry.id == best);
        entry.cloned().ok_or_else(|| self.not_found(retained, storage))
    }

    /// Like [`among`](Self::among), for a change that must not hit the wrong checkpoint. It fails if
    /// the pick names several of those that `select` accepts.
    pub(crate) fn sole_among(
        &self,
        history: &History,
        storage: &Storage,
        select: impl Fn(&Entry) -> bool,
    ) -> Result<Arc<Entry>> {
        let mut matching = self.all_matching(&history.retained);
        matching.retain(|entry| select(entry));
        match &matching[..] {
            [] => self.among(&history.retained, storage),
            [sole] => Ok(sole.clone()),
            several => Err(self.ambiguous(several, &Lineage::of(storage, history)?, storage)),
        }
    }

    /// Like [`among`](Self::among), but it fails if the pick names checkpoints both on and off the
    /// head's line, or several off it.
    pub(crate) fn on_one_line(&self, history: &History, storage: &Storage) -> Result<Arc<Entry>> {
        let matching = self.all_matching(&history.retained);
        if matching.len() > 1 {
            let lineage = Lineage::of(storage, history)?;
            if !matching.iter().all(|entry| lineage.contains(entry)) {
                return Err(self.ambiguous(&matching, &lineage, storage));
            }
        }
        self.among(&history.retained, storage)
    }

    fn all_matching(&self, retained: &[Arc<Entry>]) -> Vec<Arc<Entry>> {
        let searched = if *self == Self::Head { &[] } else { retained };
        searched.iter().filter(|entry| self.matches(entry)).cloned().collect()
    }

    fn best_by(
        &self,
        rule: &Rule,
        metric: &str,
        retained: &[Arc<Entry>],
        storage: &Storage,
    ) -> Result<Id> {
        let Some(head) = retained.last() else { return Err(self.not_found(retained, storage)) };
        let lineage = Lineage::trace(storage, head, retained)?;
        let scores = Scores::read(storage, head, retained, metrics_of([rule]))?;
        let candidates = Candidates::new(retained, &lineage, &scores);

        let finite = scores.series(metric).iter().filter(|(_, value)| value.is_finite());
        let best_recorded = finite.min_by(|(_, a), (_, b)| rule.cost(*a).total_cmp(&rule.cost(*b)));
        let unsaved = |(step, value): &(u64, f64)| {
            format!("in {storage}, `{self}` is {value} at step {step}, which has no checkpoint")
        };
        let Some(&(cost, best)) = candidates.ranking(rule, &candidates.line).first() else {
            let problem = match (best_recorded, candidates.doubt(rule)) {
                (Some(point), _) => {
                    format!("{}; nor has any other step with a value", unsaved(point))
                }
                (None, Some(doubt)) => format!("in {storage}, {}", doubt.reason),
                (None, None) => format!("in {storage}, {metric:?} has no finite value"),
            };
            return Err(Error::new(ErrorKind::NotFound, problem));
        };
        if let Some(point) = best_recorded.filter(|(_, value)| rule.cost(*value) < cost) {
            // The cost of a cost is the value again.
            let value = rule.cost(cost);
            warn(format_args!("{}; this is step {}, with {value}", unsaved(point), best.id.step));
        }
        Ok(best.id)
    }

    fn ambiguous(&self, matching: &[Arc<Entry>], lineage: &Lineage, storage: &Storage) -> Error {
        const SHOWN: usize = 10;
        let describe = |entry: &Arc<Entry>| {
            let mark = if lineage.contains(entry) { "" } else { " (abandoned)" };
            format!("{}{mark}", entry.id)
        };
        let ids = Vec::from_iter(matching.iter().rev().take(SHOWN).map(describe)).join(", ");
        Error::invalid(format_args!(
            "nothing was changed: `{self}` is ambiguous, since it names {} checkpoints in {storage}; \
             give one by its id: {ids}",
            matching.len()
        ))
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
