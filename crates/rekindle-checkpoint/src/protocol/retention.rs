//! Which checkpoints stay.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use rekindle_runtime::warn;

use crate::{
    Error, Result,
    format::{Entry, Id},
    protocol::log::Lineage,
};

/// A reason to keep a checkpoint.
///
/// With no rule, every checkpoint is kept. Otherwise one is dropped as soon as no rule keeps it,
/// unless it is the head or pinned. "Last" means in the order of commits, never by step or time.
///
/// Rules count only the head and its ancestors, so none keeps a checkpoint that a rollback has
/// [abandoned](crate::CheckpointInfo::abandoned). While a rule has nothing to go by, as when no
/// checkpoint has its metric, nothing is dropped and a warning is logged.
///
/// A metric is one that saves were [given](crate::SaveOptions::metric) or, if none was given that
/// name, one that was [recorded](rekindle_state::Metrics) at the saved steps.
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Keep, SaveOptions, Store, Value};
///
/// let store = Store::memory();
/// let best = Keep::Lowest(1, "loss".into());
/// let mut run = Checkpointer::new(&store, "demo").keep(best).resume(&mut Value(0))?;
/// for loss in [3, 1, 4, 5] {
///     run.save_with(&Value(loss), &SaveOptions::new().metric("loss", loss))?;
/// }
/// let kept = Vec::from_iter(store.list()?.iter().map(|info| info.metrics["loss"]));
/// assert_eq!(kept, [1., 5.]); // the best, and the head
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// The last so many.
    Last(usize),
    /// The first at or after each multiple of so many steps.
    EverySteps(u64),
    /// So many with the lowest value of the metric of this name.
    Lowest(usize, String),
    /// So many with the highest value of the metric of this name.
    Highest(usize, String),
}

impl Keep {
    pub(crate) fn validate(&self) -> Result<()> {
        match self {
            Self::Last(0) | Self::EverySteps(0) | Self::Lowest(0, _) | Self::Highest(0, _) => {
                Err(Error::invalid(format_args!(
                    "{self:?} is not a rule for keeping checkpoints; give 1 or more"
                )))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn metric(&self) -> Option<&str> {
        match self {
            Self::Lowest(_, metric) | Self::Highest(_, metric) => Some(metric),
            Self::Last(_) | Self::EverySteps(_) => None,
        }
    }
}

/// A store's checkpoints, as the rules see them.
pub struct Candidates<'a> {
    /// The head is last.
    retained: &'a [Arc<Entry>],
    /// The head and those of its ancestors that are not known to be damaged, oldest first.
    line: Vec<&'a Entry>,
}

impl<'a> Candidates<'a> {
    pub fn new(retained: &'a [Arc<Entry>], lineage: &Lineage) -> Self {
        let mut line = Vec::from_iter(retained.iter().map(Arc::as_ref));
        line.retain(|entry| !entry.damaged && lineage.contains(entry));
        line.sort_by_key(|entry| entry.id);
        Self { retained, line }
    }

    /// Says why one of the rules has nothing to go by, if that is so.
    pub fn unusable_rule(&self, rules: &[Keep]) -> Option<String> {
        for rule in rules {
            if let Some(problem) = rule.metric().and_then(|metric| self.unknown_metric(metric)) {
                return Some(problem);
            }
            let has_no_steps = self.line.len() > 1 && self.line.iter().all(|e| e.id.step == 0);
            if matches!(rule, Keep::EverySteps(_)) && has_no_steps {
                return Some(format!(
                    "{rule:?} matches nothing, since every checkpoint is at step 0; add a counter \
                     with `Components::with_step`"
                ));
            }
        }
        None
    }

    /// Says which metrics there are, if no checkpoint has this one.
    pub fn unknown_metric(&self, metric: &str) -> Option<String> {
        let names = BTreeSet::from_iter(self.line.iter().flat_map(|entry| entry.metric_names()));
        if names.iter().any(|name| *name == metric) {
            return None;
        }
        let found = match Vec::from_iter(names) {
            names if names.is_empty() => "they were saved with no metric".to_owned(),
            names => format!("they have {names:?}"),
        };
        Some(format!(
            "no checkpoint has the metric {metric:?} ({found}); check its spelling, and that it is \
             recorded at a saved step before the save, or given by `SaveOptions::metric`"
        ))
    }

    /// The checkpoints that nothing keeps. With no rule, there are none.
    pub fn to_drop(&self, rules: &[Keep]) -> Vec<Id> {
        let Some((_head, older)) = self.retained.split_last() else { return Vec::new() };
        if rules.is_empty() {
            return Vec::new();
        }
        let kept: HashSet<Id> = rules.iter().flat_map(|rule| self.kept_by(rule)).collect();
        let unkept = older.iter().filter(|entry| !entry.pinned && !kept.contains(&entry.id));
        unkept.map(|entry| entry.id).collect()
    }

    /// For a rule by metric, the best is first.
    pub fn kept_by(&self, rule: &Keep) -> Vec<Id> {
        match rule {
            Keep::Last(count) => self.last(*count),
            Keep::EverySteps(steps) => self.first_in_each_period(*steps),
            Keep::Lowest(count, metric) => self.lowest(*count, metric, 1.),
            Keep::Highest(count, metric) => self.lowest(*count, metric, -1.),
        }
    }

    fn last(&self, count: usize) -> Vec<Id> {
        let mut kept = Vec::from_iter(self.line.iter().rev().take(count).map(|entry| entry.id));
        // Damaged ones do not count, and stay as evidence until they are as old as the rest.
        let oldest = kept.last().copied().filter(|_| kept.len() == count);
        let recent = self.retained.iter().filter(|entry| Some(entry.id) > oldest);
        kept.extend(recent.filter(|entry| entry.damaged).map(|entry| entry.id));
        kept
    }

    fn first_in_each_period(&self, steps: u64) -> Vec<Id> {
        let mut first_in: BTreeMap<u64, Id> = BTreeMap::new();
        for id in self.line.iter().map(|entry| entry.id).filter(|id| id.step >= steps) {
            let first = first_in.entry(id.step / steps).or_insert(id);
            // If a run goes back by itself, a step comes twice, and the later one is the run's.
            if id.step <= first.step {
                *first = id;
            }
        }
        first_in.into_values().collect()
    }

    fn lowest(&self, count: usize, metric: &str, sign: f64) -> Vec<Id> {
        // A validation loss that saves are given as `loss` must not be held against the training loss.
        let is_given = self.line.iter().any(|entry| entry.metrics.contains_key(metric));
        let score = |entry: &&Entry| {
            let values = if is_given { &entry.metrics } else { &entry.recorded };
            Some((sign * values.get(metric)?, entry.id))
        };
        let mut scored = Vec::from_iter(self.line.iter().filter_map(score));
        scored.sort_by(|a, b| a.0.total_cmp(&b.0));
        scored.into_iter().take(count).map(|(_, id)| id).collect()
    }
}

/// A run's rules, and its guards against slips that would drop what it meant to keep.
#[derive(Default)]
pub struct Retention {
    rules: Vec<Keep>,
    /// Each component that the run has had, and the newest checkpoint that holds it.
    holders: BTreeMap<String, Option<Id>>,
    /// A warning that came at every save would drown the others.
    warned: HashSet<String>,
}

impl Retention {
    pub fn new(rules: Vec<Keep>) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    /// The metrics that the rules go by.
    pub fn metrics(&self) -> Vec<&str> {
        self.rules.iter().filter_map(Keep::metric).collect()
    }

    /// Notes that the run has this component, and which checkpoint holds it, if any does yet.
    pub fn expect(&mut self, component: &str, holder: Option<Id>) {
        self.holders.insert(component.to_owned(), holder);
    }

    /// Warns if a save with these components leaves out any that the run has had, and returns the
    /// checkpoints that then have to stay.
    pub fn protect_missing(&mut self, saved: &BTreeSet<&str>) -> HashSet<Id> {
        let mut missing = self.holders.clone();
        missing.retain(|component, _| !saved.contains(component.as_str()));
        let protected: HashSet<Id> = missing.values().flatten().copied().collect();
        if !missing.is_empty() {
            let missing = Vec::from_iter(missing.keys());
            let consequence = match protected.iter().max() {
                Some(id) => format!("this run keeps {id}, the last checkpoint that has them"),
                None => "no checkpoint has them".into(),
            };
            self.warn(format!(
                "the save has the components {saved:?}, and lacks {missing:?}, which this run has \
                 had; {consequence}; give every save the same state as `resume`"
            ));
        }
        protected
    }

    /// What to drop as the last of `retained` is committed.
    pub fn select_drops(&mut self, retained: &[Arc<Entry>], lineage: &Lineage) -> Vec<Id> {
        let candidates = Candidates::new(retained, lineage);
        if let Some(problem) = candidates.unusable_rule(&self.rules) {
            self.warn(format!("no checkpoint is dropped for now: {problem}"));
            return Vec::new();
        }
        if let Some(problem) = retained.last().and_then(|head| self.misspelt_metric(head)) {
            self.warn(problem);
        }
        candidates.to_drop(&self.rules)
    }

    /// Older checkpoints may have the right name, and would then stay the best for ever.
    fn misspelt_metric(&self, head: &Entry) -> Option<String> {
        let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        for wanted in self.metrics() {
            if head.metric_names().any(|name| name == wanted) {
                continue;
            }
            if let Some(found) = head.metric_names().find(|name| letters(name) == letters(wanted)) {
                return Some(format!(
                    "a rule keeps the best by {wanted:?}, but saves record {found:?}, so they never \
                     count as the best; use one spelling"
                ));
            }
        }
        None
    }

    fn warn(&mut self, message: String) {
        if !self.warned.contains(&message) {
            warn(&message);
            self.warned.insert(message);
        }
    }
}
