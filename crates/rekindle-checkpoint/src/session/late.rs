//! Values that are recorded at a step after its save has begun, as by a loop that saves and then
//! validates. A resumed loop does not come back to them, so they belong with that checkpoint.
//!
//! A background save therefore holds its commit until the loop moves on, and takes them in. After a
//! blocking save, or if the loop takes too long, they go into a log record of their own.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rekindle_runtime::StopSignal;

/// How long a commit is held if nothing suggests that a value will come.
const BRIEF_HOLD: Duration = Duration::from_secs(1);
/// How long it is held otherwise. A kill meanwhile costs the steps since the checkpoint before.
const LONG_HOLD: Duration = Duration::from_secs(300);
/// How often a hold looks for a stop request.
const TICK: Duration = Duration::from_millis(50);

/// The training thread and the saving thread share it.
#[derive(Debug, Default)]
pub struct LateValues {
    state: Mutex<State>,
    released: Condvar,
    stop: Option<StopSignal>,
}

#[derive(Debug, Default)]
struct State {
    /// The step of the last save.
    step: u64,
    /// Whether the loop is still at that step.
    is_open: bool,
    is_holding: bool,
    values: BTreeMap<String, f64>,
    /// Whether this run has ever recorded a value late, in this process or an earlier one.
    have_occurred: bool,
}

impl LateValues {
    pub fn new(have_occurred: bool, stop: Option<StopSignal>) -> Self {
        let state = State { have_occurred, ..State::default() };
        Self { state: Mutex::new(state), released: Condvar::new(), stop }
    }

    pub fn have_occurred(&self) -> bool {
        self.state.lock().have_occurred
    }

    /// Comes as a save starts. Values from before are part of that save.
    pub fn open(&self, step: u64, holds_commit: bool) {
        let mut state = self.state.lock();
        let have_occurred = state.have_occurred;
        let values = BTreeMap::new();
        *state = State { step, is_open: true, is_holding: holds_commit, values, have_occurred };
    }

    /// Returns whether the caller has to see to a record for the value.
    pub fn hear_value(&self, step: u64, name: &str, value: f64) -> bool {
        let mut state = self.state.lock();
        if !state.is_open || step < state.step {
            return false;
        }
        if step > state.step {
            drop(state);
            self.close();
            return false;
        }
        let is_first = state.values.is_empty();
        state.values.insert(name.to_owned(), value);
        state.have_occurred = true;
        is_first && !state.is_holding
    }

    /// The loop has come round, and is now at `step`.
    pub fn hear_loop(&self, step: u64) {
        let mut state = self.state.lock();
        state.is_open &= step == state.step;
        if mem::take(&mut state.is_holding) {
            self.released.notify_all();
        }
    }

    /// No further value belongs with the last save.
    pub fn close(&self) {
        self.state.lock().is_open = false;
        self.release();
    }

    /// Lets the save in flight commit.
    pub fn release(&self) {
        self.state.lock().is_holding = false;
        self.released.notify_all();
    }

    /// Waits until the save in flight may commit, but no longer than `limit`.
    pub fn hold(&self, is_value_expected: bool, limit: Duration) {
        let started = Instant::now();
        let mut state = self.state.lock();
        while state.is_holding {
            let hold =
                if is_value_expected || state.have_occurred { LONG_HOLD } else { BRIEF_HOLD };
            let is_stopping = self.stop.as_ref().is_some_and(StopSignal::requested);
            if is_stopping || started.elapsed() >= hold.min(limit) {
                state.is_holding = false;
            } else {
                self.released.wait_for(&mut state, TICK);
            }
        }
    }

    /// The values at `step` that have come since the last call.
    pub fn take(&self, step: u64) -> BTreeMap<String, f64> {
        let mut state = self.state.lock();
        if state.step == step { mem::take(&mut state.values) } else { BTreeMap::new() }
    }
}
