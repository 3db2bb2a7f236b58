//! A plain list of every checkpoint that was saved, and of what has to stay.

use crate::support::*;

pub const METRIC: &str = "val_loss";
pub const MISSPELT: &str = "val_los";

#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub id: String,
    pub step: u64,
    /// Its index in the list. A fresh start and an import have none.
    pub parent: Option<usize>,
    pub rules: Vec<Keep>,
    pub value: Option<f64>,
    pub is_listed: bool,
    pub is_pinned: bool,
    pub is_labelled_by_hand: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Oracle {
    pub all: Vec<Saved>,
    pub head: Option<usize>,
}

impl Oracle {
    pub fn add_head(&mut self, saved: Saved) {
        self.all.push(Saved { is_listed: true, ..saved });
        self.head = Some(self.all.len() - 1);
    }

    pub fn listed(&self) -> Vec<usize> {
        (0..self.all.len()).filter(|index| self.all[*index].is_listed).collect()
    }

    /// Why a save under `run_rules` may not drop the checkpoint, if it may not.
    pub fn reason_against_save(&self, index: usize, run_rules: &[Keep]) -> Option<&'static str> {
        let saved = &self.all[index];
        let reasons = [
            (self.is_held_by_the_user(index), "the user holds it"),
            (saved.rules.is_empty() || run_rules.is_empty(), "there is no rule"),
            (self.root_of(index) != self.root_of(self.head?), "its run was replaced"),
            (self.is_newest_undone(index), "its work has not been done again"),
            (saved.rules.iter().any(|rule| self.keeps(rule, index)), "its own rules keep it"),
            (
                self.is_on_line(index) && run_rules.iter().any(|rule| self.keeps(rule, index)),
                "the run's rules keep it",
            ),
        ];
        first_that_holds(reasons)
    }

    /// Likewise, for a prune.
    pub fn reason_against_prune(
        &self,
        index: usize,
        rule: &Keep,
        is_forced: bool,
    ) -> Option<&'static str> {
        let by_metric = |rule: &&Keep| matches!(rule, Keep::Lowest(..));
        let is_best =
            self.all[index].rules.iter().filter(by_metric).any(|rule| self.keeps(rule, index));
        let reasons = [
            (self.is_held_by_the_user(index), "the user holds it"),
            (self.keeps(rule, index), "the prune's rule keeps it"),
            (!is_forced && is_best, "it is the best"),
            (!is_forced && self.is_newest_undone(index), "its work has not been done again"),
        ];
        first_that_holds(reasons)
    }

    /// Keeping everything would satisfy the rest of the oracle, so this says what has to go.
    pub fn must_go_at_save(&self, index: usize, run_rules: &[Keep]) -> bool {
        matches!(run_rules, [Keep::Last(_)])
            && self.all[index].rules == run_rules
            && self.reason_against_save(index, run_rules).is_none()
    }

    fn is_held_by_the_user(&self, index: usize) -> bool {
        let saved = &self.all[index];
        self.head == Some(index) || saved.is_pinned || saved.is_labelled_by_hand
    }

    fn keeps(&self, rule: &Keep, index: usize) -> bool {
        let line = self.listed_line();
        let saved = &self.all[index];
        match rule {
            Keep::Last(count) => line.iter().take(*count).any(|other| *other == index),
            Keep::EverySteps(steps) => {
                let period = |other: usize| self.all[other].step / steps;
                let first = line.iter().rfind(|other| period(**other) == period(index));
                period(index) > 0 && first == Some(&index)
            }
            Keep::Lowest(_, metric) if metric == MISSPELT => self.is_on_line(index),
            Keep::Lowest(count, _) => {
                // Off the line, it competes with all that has not been done again.
                let rivals = if self.is_on_line(index) { line } else { self.undone() };
                let is_better = |other: &&usize| {
                    self.all[**other].value.is_some_and(|value| Some(value) < saved.value)
                };
                saved.value.is_some()
                    && rivals.contains(&index)
                    && rivals.iter().filter(is_better).count() < *count
            }
            _ => unreachable!("the user has no such rule"),
        }
    }

    fn is_newest_undone(&self, index: usize) -> bool {
        let undone = self.undone();
        let descends = |other: &usize| *other != index && self.line_of(*other).contains(&index);
        undone.contains(&index) && !undone.iter().any(descends)
    }

    /// The listed checkpoints off the head's line that the head's run has nothing in place of.
    fn undone(&self) -> Vec<usize> {
        let Some(head) = self.head else { return Vec::new() };
        let mut undone = self.listed();
        undone.retain(|&index| {
            let is_ahead = self.all[index].step > self.all[head].step;
            !self.is_on_line(index) && (is_ahead || self.root_of(index) != self.root_of(head))
        });
        undone
    }

    fn is_on_line(&self, index: usize) -> bool {
        self.head.is_some_and(|head| self.line_of(head).contains(&index))
    }

    /// Newest first.
    fn listed_line(&self) -> Vec<usize> {
        let mut line = self.head.map(|head| self.line_of(head)).unwrap_or_default();
        line.retain(|index| self.all[*index].is_listed);
        line
    }

    /// The checkpoint, and then its ancestors.
    fn line_of(&self, index: usize) -> Vec<usize> {
        std::iter::successors(Some(index), |index| self.all[*index].parent).collect()
    }

    fn root_of(&self, index: usize) -> Option<usize> {
        self.line_of(index).pop()
    }
}

fn first_that_holds<const N: usize>(reasons: [(bool, &'static str); N]) -> Option<&'static str> {
    reasons.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason)
}
