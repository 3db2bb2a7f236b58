//! Which checkpoints stay. In doubt, one does: only what the user has named, or what the rules that
//! it was saved under let go, is ever dropped.

mod candidates;
mod doubt;
mod keep;
mod scores;

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

pub use candidates::Candidates;
pub use keep::Keep;
use rekindle_runtime::warn;
pub use scores::Scores;

use crate::{
    Result,
    format::{Entry, Id, Rule},
    protocol::log::Lineage,
    storage::Storage,
};

/// A run's rules, and what they go by.
#[derive(Default)]
pub struct Retention {
    rules: Vec<Rule>,
    pub scores: Scores,
    /// A warning that came at every save would drown the others.
    warned: HashSet<String>,
}

/// The best values that a rule by metric holds checkpoints of.
#[derive(Clone, Debug)]
pub struct Standing {
    pub rule: Rule,
    /// Their costs, the best first.
    costs: Vec<f64>,
    places: usize,
}

impl Retention {
    pub fn new(rules: Vec<Rule>) -> Self {
        let tracked = metrics_of(&rules);
        Self { rules, scores: Scores::new(tracked), warned: HashSet::new() }
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Reads the values of the run up to `parent`. A run with no rules drops nothing, and needs none.
    pub fn read_scores(
        &mut self,
        storage: &Storage,
        parent: &Entry,
        retained: &[Arc<Entry>],
    ) -> Result<()> {
        if !self.rules.is_empty() {
            let stored_rules = retained.iter().flat_map(|entry| &entry.rules);
            let tracked = metrics_of(self.rules.iter().chain(stored_rules));
            self.scores = Scores::read(storage, parent, retained, tracked)?;
        }
        Ok(())
    }

    /// What to drop as the last of `retained` is committed.
    pub fn select_drops(&mut self, retained: &[Arc<Entry>], lineage: &Lineage) -> Vec<Id> {
        let candidates = Candidates::new(retained, lineage, &self.scores);
        let kept_by_run = candidates.kept_by(&self.rules);
        let not_redone = candidates.not_redone();
        let mut unkept = Vec::from_iter(candidates.droppable());
        unkept.retain(|entry| {
            !entry.labelled_by_hand
                && !candidates.is_of_another_run(entry)
                && !kept_by_run.contains(&entry.id)
                && !not_redone.contains(&entry.id)
        });

        let mut warnings = Vec::new();
        let kept_by_own = candidates.kept_by_own_rules(|_| true);
        let doubted_by_own = candidates.doubted_by_own_rules();
        unkept.retain(|entry| {
            let is_kept = entry.rules.is_empty() || kept_by_own.contains_key(&entry.id);
            if is_kept && entry.rules != self.rules {
                warnings.push(OTHER_RULES.to_owned());
            }
            !is_kept
        });
        for doubt in self.rules.iter().filter_map(|rule| candidates.doubt(rule)) {
            if unkept.extract_if(.., |entry| doubt.concerns(entry)).count() > 0 {
                warnings.push(format!("more checkpoints are kept for now: {}", doubt.reason));
            }
        }
        if unkept.extract_if(.., |entry| doubted_by_own.contains_key(&entry.id)).count() > 0 {
            warnings.push(OTHER_RULES.to_owned());
        }

        for warning in warnings {
            if self.warned.insert(warning.clone()) {
                warn(warning);
            }
        }
        unkept.iter().map(|entry| entry.id).collect()
    }

    /// For each of the run's rules by metric, the values that it holds. The head is last in `retained`.
    pub fn standings(&self, retained: &[Arc<Entry>]) -> Vec<Standing> {
        let lineage = retained.last().map(|head| Lineage::without_reading(head));
        let mut standings = Vec::new();
        for rule in &self.rules {
            let (Rule::Lowest(places, _) | Rule::Highest(places, _)) = *rule else { continue };
            let mut costs = Vec::new();
            if let Some(lineage) = &lineage {
                let candidates = Candidates::new(retained, lineage, &self.scores);
                let ranking = candidates.ranking(rule, &candidates.protected_by(rule));
                costs.extend(ranking.iter().take(places).map(|(cost, _)| *cost));
            }
            standings.push(Standing { rule: rule.clone(), costs, places });
        }
        standings
    }
}

const OTHER_RULES: &str = "some checkpoints were saved under other rules, or under none, and stay \
                           although this run's rules would drop them; `rekindle prune` drops those \
                           that you do not want";

impl Standing {
    /// Whether the rule would keep a checkpoint with this value.
    pub fn admits(&self, value: f64) -> bool {
        let is_full = self.costs.len() >= self.places;
        let beats_worst = self.costs.last().is_some_and(|worst| self.rule.cost(value) < *worst);
        value.is_finite() && (!is_full || beats_worst)
    }

    pub fn add(&mut self, value: f64) {
        if self.admits(value) {
            self.costs.push(self.rule.cost(value));
            self.costs.sort_by(f64::total_cmp);
            self.costs.truncate(self.places);
        }
    }

    pub fn clear(&mut self) {
        self.costs.clear();
    }
}

pub fn metrics_of<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> BTreeSet<String> {
    let metrics: BTreeSet<&str> = rules.into_iter().filter_map(Rule::metric).collect();
    metrics.into_iter().map(String::from).collect()
}
