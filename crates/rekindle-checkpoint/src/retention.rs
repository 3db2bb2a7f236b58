use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use crate::{Error, Result, format::Id, log::Entry};

/// A reason to keep a checkpoint.
///
/// With no rule, every checkpoint is kept. Otherwise one is dropped as soon as no rule keeps it,
/// unless it is the head or pinned. "Last" means in the order of commits, never by step or time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// The last so many.
    Last(usize),
    /// The first at or after each multiple of so many steps.
    EverySteps(u64),
    /// So many with the lowest value of the [metric](crate::SaveOptions::metric) of this name.
    Lowest(usize, String),
    /// So many with the highest value of the [metric](crate::SaveOptions::metric) of this name.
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

    fn select(&self, retained: &[Arc<Entry>]) -> Vec<Id> {
        let sound = || retained.iter().filter(|entry| !entry.damaged);
        let best = |count: usize, metric: &str, sign: f64| {
            let scored =
                sound().filter_map(|entry| Some((sign * entry.metrics.get(metric)?, entry.id)));
            let mut scored: Vec<_> = scored.collect();
            scored.sort_by(|a, b| a.0.total_cmp(&b.0));
            scored.into_iter().take(count).map(|(_, id)| id).collect()
        };
        match self {
            Self::Last(count) => {
                // Damaged ones do not count, and stay as evidence until they are as old as that.
                let mut seen = 0;
                let recent = retained.iter().rev().take_while(|entry| {
                    let is_recent = seen < *count;
                    seen += usize::from(!entry.damaged);
                    is_recent
                });
                recent.map(|entry| entry.id).collect()
            }
            Self::EverySteps(steps) => {
                let mut first_in: BTreeMap<u64, Id> = BTreeMap::new();
                for id in sound().map(|entry| entry.id).filter(|id| id.step >= *steps) {
                    let first = first_in.entry(id.step / steps).or_insert(id);
                    // After a rollback a step comes twice, and the later one is the run's.
                    if id.step <= first.step {
                        *first = id;
                    }
                }
                first_in.into_values().collect()
            }
            Self::Lowest(count, metric) => best(*count, metric, 1.),
            Self::Highest(count, metric) => best(*count, metric, -1.),
        }
    }
}

/// The checkpoints that nothing keeps. The last of `retained` is the head.
pub(crate) fn to_drop(rules: &[Keep], retained: &[Arc<Entry>]) -> Vec<Id> {
    let Some((_head, older)) = retained.split_last().filter(|_| !rules.is_empty()) else {
        return Vec::new();
    };
    let kept: HashSet<Id> = rules.iter().flat_map(|rule| rule.select(retained)).collect();
    older
        .iter()
        .filter(|entry| !entry.pinned && !kept.contains(&entry.id))
        .map(|entry| entry.id)
        .collect()
}
