//! Which checkpoints a rule keeps.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::Scores;
use crate::{
    format::{Entry, Id, Rule},
    protocol::{log::Lineage, unlisted::is_ahead_of},
};

/// A store's checkpoints, as the rules see them.
pub struct Candidates<'a> {
    /// The head is last.
    pub retained: &'a [Arc<Entry>],
    lineage: &'a Lineage,
    pub scores: &'a Scores,
    /// The head and those of its ancestors that are not known to be damaged, oldest first.
    pub line: Vec<&'a Entry>,
}

impl<'a> Candidates<'a> {
    pub fn new(retained: &'a [Arc<Entry>], lineage: &'a Lineage, scores: &'a Scores) -> Self {
        let mut line = oldest_first(retained);
        line.retain(|entry| !entry.damaged && lineage.contains(entry));
        Self { retained, lineage, scores, line }
    }

    /// All but the head and the pinned ones.
    pub fn droppable(&self) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let older = self.retained.split_last().map_or(&[][..], |(_head, older)| older);
        older.iter().map(Arc::as_ref).filter(|entry| !entry.pinned)
    }

    /// Whether it is from a run that an import has replaced, or that a repair has found beside this one.
    pub fn is_of_another_run(&self, entry: &Entry) -> bool {
        self.head().is_some_and(|head| head.root() != entry.root())
    }

    /// What these rules keep, if they are applied to the head's whole line.
    pub fn kept_by(&self, rules: &[Rule]) -> HashSet<Id> {
        rules.iter().flat_map(|rule| self.kept_among(rule, &self.line)).collect()
    }

    /// Each checkpoint that one of its own rules keeps, and that rule.
    ///
    /// A checkpoint gives way only to one that the same rule protects. If it gave way to a better one
    /// from a run that had forgotten the rule, that would be dropped next, and both would be lost.
    pub fn kept_by_own_rules(&self, select: impl Fn(&Rule) -> bool) -> HashMap<Id, &'a Rule> {
        let rules = BTreeSet::from_iter(self.retained.iter().flat_map(|entry| &entry.rules));
        let fields = self.fields();
        let mut kept = HashMap::new();
        for rule in rules.into_iter().filter(|rule| select(rule)) {
            let winners: HashSet<Id> = match rule {
                // Any later checkpoint takes the place of an earlier one.
                Rule::Last(count) => {
                    let on_line = self.kept_among(rule, &self.line);
                    on_line.into_iter().chain(self.in_spare_places(*count)).collect()
                }
                _ => {
                    fields.iter().flat_map(|field| self.kept_among_protected(rule, field)).collect()
                }
            };
            for entry in self.retained {
                if winners.contains(&entry.id) && entry.rules.contains(rule) {
                    kept.insert(entry.id, rule);
                }
            }
        }
        kept
    }

    /// The newest sound checkpoint of each abandoned stretch that the run has not done again.
    pub fn not_redone(&self) -> HashSet<Id> {
        let mut newest: Vec<(Id, Lineage)> = Vec::new();
        for entry in oldest_first(self.retained).into_iter().rev() {
            let is_covered = || newest.iter().any(|(_, lineage)| lineage.contains(entry));
            if !entry.damaged && self.is_unmatched_work(entry) && !is_covered() {
                newest.push((entry.id, Lineage::without_reading(entry)));
            }
        }
        newest.into_iter().map(|(id, _)| id).collect()
    }

    /// Those of `entries` that have a value of the rule's metric, each with its cost, the best first.
    pub fn ranking(&self, rule: &Rule, entries: &[&'a Entry]) -> Vec<(f64, &'a Entry)> {
        let cost_of = |entry: &Entry| {
            let values = self.values(entry, rule.metric()?);
            values.into_iter().flatten().map(|value| rule.cost(value)).reduce(f64::min)
        };
        rank(entries, cost_of)
    }

    /// The entries on the head's line that have a rule which covers this one.
    pub fn protected_by(&self, rule: &Rule) -> Vec<&'a Entry> {
        protected(rule, &self.line)
    }

    /// What a checkpoint was given, and what was recorded at its step.
    pub fn values(&self, entry: &Entry, metric: &str) -> [Option<f64>; 2] {
        let is_ancestor = self.lineage.contains(entry);
        [self.scores.given(entry, metric), self.scores.recorded(entry, metric, is_ancestor)]
    }

    fn head(&self) -> Option<&'a Entry> {
        self.retained.last().map(Arc::as_ref)
    }

    /// Whether it is off the head's line, and the head's run has nothing to take its place.
    fn is_unmatched_work(&self, entry: &Entry) -> bool {
        !self.lineage.contains(entry)
            && (self.is_of_another_run(entry) || is_ahead_of(entry.id, self.head()))
    }

    /// While the head's line has fewer than `count` checkpoints, the newest unmatched work makes it up.
    fn in_spare_places(&self, count: usize) -> impl Iterator<Item = Id> {
        let newest_first = oldest_first(self.retained).into_iter().rev();
        let unmatched =
            newest_first.filter(|entry| !entry.damaged && self.is_unmatched_work(entry));
        unmatched.take(count.saturating_sub(self.line.len())).map(|entry| entry.id)
    }

    /// The sets within which checkpoints compete: the head's line, and each run's unmatched work.
    fn fields(&self) -> Vec<Vec<&'a Entry>> {
        let mut fields: BTreeMap<_, Vec<&Entry>> = BTreeMap::new();
        for entry in oldest_first(self.retained) {
            let is_ancestor = self.lineage.contains(entry);
            if is_ancestor || self.is_unmatched_work(entry) {
                fields.entry((entry.root(), is_ancestor)).or_default().push(entry);
            }
        }
        fields.into_values().collect()
    }

    /// A damaged checkpoint keeps its place, since its file may be put back, and takes nobody's.
    fn kept_among_protected(&self, rule: &Rule, field: &[&'a Entry]) -> Vec<Id> {
        let mut entries = protected(rule, field);
        let mut kept = self.kept_among(rule, &entries);
        if entries.iter().any(|entry| entry.damaged) {
            entries.retain(|entry| !entry.damaged);
            kept.extend(self.kept_among(rule, &entries));
        }
        kept
    }

    /// `entries` are oldest first.
    fn kept_among(&self, rule: &Rule, entries: &[&'a Entry]) -> Vec<Id> {
        match rule {
            Rule::Last(count) => self.last(*count, entries),
            Rule::EverySteps(steps) => first_in_each_period(*steps, entries),
            Rule::Lowest(count, metric) | Rule::Highest(count, metric) => {
                self.best(rule, *count, metric, entries)
            }
        }
    }

    fn last(&self, count: usize, entries: &[&Entry]) -> Vec<Id> {
        let mut kept = Vec::from_iter(entries.iter().rev().take(count).map(|entry| entry.id));
        // Damaged ones do not count, and stay as evidence until they are as old as the rest.
        let oldest = kept.last().copied().filter(|_| kept.len() == count);
        let recent = self.retained.iter().filter(|entry| Some(entry.id) > oldest);
        kept.extend(recent.filter(|entry| entry.damaged).map(|entry| entry.id));
        kept
    }

    fn best(&self, rule: &Rule, count: usize, metric: &str, entries: &[&'a Entry]) -> Vec<Id> {
        let mut best = self.ranking(rule, entries);
        best.truncate(count);
        // One name may stand for two things, as when a validation loss is given as `loss`. Then it is
        // not known which is meant, and the best by the given values stay too.
        let disagrees =
            |entry: &&Entry| matches!(self.values(entry, metric), [Some(a), Some(b)] if a != b);
        if entries.iter().any(disagrees) {
            let given_cost = |entry: &Entry| Some(rule.cost(self.scores.given(entry, metric)?));
            best.extend(rank(entries, given_cost).into_iter().take(count));
        }
        best.into_iter().map(|(_, entry)| entry.id).collect()
    }
}

fn oldest_first(retained: &[Arc<Entry>]) -> Vec<&Entry> {
    let mut entries = Vec::from_iter(retained.iter().map(Arc::as_ref));
    entries.sort_by_key(|entry| entry.id);
    entries
}

fn protected<'a>(rule: &Rule, entries: &[&'a Entry]) -> Vec<&'a Entry> {
    let mut entries = entries.to_vec();
    entries.retain(|entry| entry.rules.iter().any(|own| own.covers(rule)));
    entries
}

/// Of equal costs the earlier wins. A step that was saved twice takes one place, with its later save.
fn rank<'a>(
    entries: &[&'a Entry],
    cost_of: impl Fn(&Entry) -> Option<f64>,
) -> Vec<(f64, &'a Entry)> {
    let mut ranked: Vec<(f64, &Entry)> = Vec::new();
    for &entry in entries {
        let Some(cost) = cost_of(entry) else { continue };
        let step = entry.id.step;
        ranked.pop_if(|(last_cost, last)| step > 0 && last.id.step == step && *last_cost == cost);
        ranked.push((cost, entry));
    }
    ranked.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    ranked
}

fn first_in_each_period(steps: u64, entries: &[&Entry]) -> Vec<Id> {
    let mut first_in: BTreeMap<u64, Id> = BTreeMap::new();
    for id in entries.iter().map(|entry| entry.id).filter(|id| id.step >= steps) {
        // A stored rule has not been checked, and may have a period of 0.
        let first = first_in.entry(id.step / steps.max(1)).or_insert(id);
        // If a run goes back by itself, a step comes twice, and the later one is the run's.
        if id.step <= first.step {
            *first = id;
        }
    }
    first_in.into_values().collect()
}
