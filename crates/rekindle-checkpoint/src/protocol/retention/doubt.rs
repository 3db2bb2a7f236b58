//! Rules that cannot tell what to keep. Such a rule lets nothing go.

use std::collections::{BTreeSet, HashMap};

use super::Candidates;
use crate::format::{Entry, Id, Rule};

/// Why a rule cannot rank some checkpoints.
pub struct Doubt {
    pub reason: String,
    /// The last checkpoint and the last step that it can rank. `None` if there are none.
    last_ranked: Option<(Option<Id>, u64)>,
}

impl Doubt {
    pub fn concerns(&self, entry: &Entry) -> bool {
        self.last_ranked.is_none_or(|(id, step)| Some(entry.id) > id && entry.id.step >= step)
    }

    pub fn concerns_all(&self) -> bool {
        self.last_ranked.is_none()
    }
}

impl<'a> Candidates<'a> {
    pub fn doubt(&self, rule: &Rule) -> Option<Doubt> {
        if let Some(metric) = rule.metric() {
            return self.doubt_metric(metric);
        }
        let has_no_steps = self.line.len() > 1 && self.line.iter().all(|entry| entry.id.step == 0);
        (matches!(rule, Rule::EverySteps(_)) && has_no_steps).then(|| Doubt {
            reason: format!(
                "the rule to {rule} matches nothing, since every checkpoint is at step 0; add a \
                 counter with `Components::with_step`"
            ),
            last_ranked: None,
        })
    }

    /// Each checkpoint on the head's line that one of its own rules cannot rank, and why.
    pub fn doubted_by_own_rules(&self) -> HashMap<Id, String> {
        let rules = BTreeSet::from_iter(self.line.iter().flat_map(|entry| &entry.rules));
        let mut doubted = HashMap::new();
        for rule in rules {
            let Some(doubt) = self.doubt(rule) else { continue };
            for entry in &self.line {
                if entry.rules.contains(rule) && doubt.concerns(entry) {
                    doubted.insert(entry.id, doubt.reason.clone());
                }
            }
        }
        doubted
    }

    /// A metric is in doubt if it has never had a value, or if new names have appeared since its last.
    /// One of those may be the same metric in another spelling.
    fn doubt_metric(&self, metric: &str) -> Option<Doubt> {
        let has_value = |entry: &&&Entry| self.values(entry, metric).iter().any(Option::is_some);
        let last_with_value = self.line.iter().rfind(has_value).map(|entry| entry.id);
        let last_recorded = self.scores.series(metric).last().map(|(step, _)| *step);
        let Some(last_step) = last_recorded.max(last_with_value.map(|id| id.step)) else {
            return Some(Doubt { reason: self.describe_unknown(metric), last_ranked: None });
        };

        let (earlier, later): (Vec<&Entry>, Vec<&Entry>) = self
            .line
            .iter()
            .partition(|entry| Some(entry.id) <= last_with_value || entry.id.step < last_step);
        let mut new_names = given_names(&later);
        let mut old_names = given_names(&earlier);
        for (name, first_step) in self.scores.first_steps() {
            if first_step > last_step {
                new_names.insert(name);
            } else {
                old_names.insert(name);
            }
        }
        let new_names = Vec::from_iter(new_names.difference(&old_names));
        (!new_names.is_empty()).then(|| Doubt {
            reason: format!(
                "a rule keeps the best by {metric:?}, which has had no value since step {last_step}, \
                 while {} appeared; if that is the same metric, use one spelling",
                list(&new_names)
            ),
            last_ranked: Some((last_with_value, last_step)),
        })
    }

    fn describe_unknown(&self, metric: &str) -> String {
        let mut names = given_names(&self.line);
        names.extend(self.scores.first_steps().map(|(name, _)| name));
        names.extend(self.line.iter().flat_map(|entry| entry.recorded.keys()).map(String::as_str));
        let found = match Vec::from_iter(&names) {
            names if names.is_empty() => "they were saved with no metric".to_owned(),
            names => format!("they have {}", list(&names)),
        };
        format!(
            "no checkpoint has the metric {metric:?} yet ({found}); check its spelling, and that it is \
             recorded, or given by `SaveOptions::metric`"
        )
    }
}

fn given_names<'a>(entries: &[&'a Entry]) -> BTreeSet<&'a str> {
    entries.iter().flat_map(|entry| entry.metrics.keys()).map(String::as_str).collect()
}

fn list(names: &[&&str]) -> String {
    const SHOWN: usize = 20;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{shown:?} and {} more", rest.len()),
        _ => format!("{names:?}"),
    }
}
