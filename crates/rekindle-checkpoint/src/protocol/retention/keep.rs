use serde::Serialize;

use crate::{Error, Result, base::name::check_name, format::Rule};

/// A reason to keep a checkpoint.
///
/// Each checkpoint records the rules that it was saved under. A save drops it only if neither those
/// nor the present run's rules keep it, and where there are no rules, every checkpoint stays. So
/// rules that are changed or forgotten at a restart drop nothing that the old ones would have kept.
///
/// Whatever the rules, a save never drops the head, a [pinned](crate::Store::pin) checkpoint, or one
/// that was [labelled by hand](crate::Store::label). Rules count the head and its ancestors, and
/// "last" means in the order of commits. Of what a rollback has
/// [abandoned](crate::CheckpointInfo::abandoned), the newest and the best stay until the run has
/// reached their steps again.
///
/// A checkpoint's value of a metric is the one [recorded](rekindle_state::Metrics) at its step, or
/// the one that its save was [given](crate::SaveOptions::metric). Recording a value that is among the
/// best so far makes a save [due](crate::Run::save_if_due). While a rule has nothing to go by, as
/// when its metric is misspelt, nothing is dropped and a warning says so.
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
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
    /// Checks the rules, and returns them as a store records them.
    pub(crate) fn to_rules(keep: &[Self]) -> Result<Vec<Rule>> {
        keep.iter().map(Self::to_rule).collect()
    }

    pub(crate) fn from_rule(rule: &Rule) -> Self {
        match rule.clone() {
            Rule::Last(count) => Self::Last(count),
            Rule::EverySteps(steps) => Self::EverySteps(steps),
            Rule::Lowest(count, metric) => Self::Lowest(count, metric),
            Rule::Highest(count, metric) => Self::Highest(count, metric),
        }
    }

    fn to_rule(&self) -> Result<Rule> {
        let rule = match self.clone() {
            Self::Last(0) | Self::EverySteps(0) | Self::Lowest(0, _) | Self::Highest(0, _) => {
                return Err(Error::invalid(format_args!(
                    "{self:?} is not a rule for keeping checkpoints; give 1 or more"
                )));
            }
            Self::Last(count) => Rule::Last(count),
            Self::EverySteps(steps) => Rule::EverySteps(steps),
            Self::Lowest(count, metric) => Rule::Lowest(count, metric),
            Self::Highest(count, metric) => Rule::Highest(count, metric),
        };
        if let Some(metric) = rule.metric() {
            check_name("the name of a rule's metric", metric)?;
        }
        Ok(rule)
    }
}
