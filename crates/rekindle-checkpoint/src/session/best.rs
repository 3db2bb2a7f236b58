//! Makes a save due when a value is recorded that a rule would keep a checkpoint for.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rekindle_runtime::warn;

use crate::protocol::retention::Standing;

/// The training thread and the saving thread share it. Only rank 0's has any rules.
#[derive(Debug, Default)]
pub struct BestValues(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    standings: Vec<Standing>,
    /// For each metric, the step and the value that has yet to be saved.
    unsaved: BTreeMap<String, (u64, f64)>,
    /// The step of the last save that was started, or resumed from.
    saved_step: Option<u64>,
    has_warned: bool,
}

impl BestValues {
    pub fn new(standings: Vec<Standing>, saved_step: Option<u64>) -> Self {
        Self(Mutex::new(State { standings, saved_step, ..State::default() }))
    }

    /// After a commit, the store says what the rules hold.
    pub fn set_standings(&self, standings: Vec<Standing>) {
        self.0.lock().standings = standings;
    }

    pub fn hear_value(&self, step: u64, metric: &str, value: f64) {
        let mut state = self.0.lock();
        if state.saved_step == Some(step) {
            state.add(metric, value);
        } else if state.standings_of(metric).any(|standing| standing.admits(value)) {
            state.unsaved.insert(metric.to_owned(), (step, value));
        }
    }

    /// After a restore, the best checkpoints may no longer be the run's own.
    pub fn hear_restore(&self) {
        let mut state = self.0.lock();
        state.standings.iter_mut().for_each(Standing::clear);
        state.unsaved.clear();
        state.saved_step = None;
    }

    pub fn is_due(&self, step: u64) -> bool {
        let mut state = self.0.lock();
        if state.unsaved.is_empty() {
            return false;
        }
        let missed = state.unsaved.extract_if(.., |_, (recorded_at, _)| *recorded_at < step);
        // Step 0 is not worth a checkpoint: the program can make it again.
        let missed = missed.filter(|(_, (recorded_at, _))| *recorded_at > 0).last();
        let is_due = state.unsaved.values().any(|(recorded_at, _)| *recorded_at == step);
        if let Some((metric, (recorded_at, _))) = missed.filter(|_| !state.has_warned) {
            state.has_warned = true;
            warn(format_args!(
                "step {recorded_at} has one of the best values of {metric:?}, and no checkpoint: the \
                 value came after that step's `save_if_due`, or during an outage; record it before \
                 that call"
            ));
        }
        is_due
    }

    /// `given` are the metrics that the save was given.
    pub fn record_save(&self, step: u64, given: &BTreeMap<String, f64>) {
        let mut state = self.0.lock();
        state.saved_step = Some(step);
        let saved = state.unsaved.extract_if(.., |_, (recorded_at, _)| *recorded_at == step);
        let mut values = given.clone();
        values.extend(saved.map(|(metric, (_, value))| (metric, value)));
        for (metric, value) in values {
            state.add(&metric, value);
        }
    }
}

impl State {
    fn standings_of(&mut self, metric: &str) -> impl Iterator<Item = &mut Standing> {
        self.standings.iter_mut().filter(move |standing| standing.rule.metric() == Some(metric))
    }

    fn add(&mut self, metric: &str, value: f64) {
        self.standings_of(metric).for_each(|standing| standing.add(value));
    }
}
