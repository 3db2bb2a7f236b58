//! When a save is due.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use rekindle_runtime::StopSignal;

use super::best::BestValues;

#[derive(Clone, Debug, Default)]
pub struct Triggers {
    pub steps: Option<u64>,
    pub interval: Option<Duration>,
    pub stop: Option<StopSignal>,
}

#[derive(Debug)]
pub struct Due {
    triggers: Triggers,
    best: Arc<BestValues>,
    /// `None` after a failure, which leaves a save owed.
    last_save: Option<LastSave>,
}

#[derive(Debug)]
struct LastSave {
    /// Atomic, because `Run::is_due` takes `&self` and may find that the step has gone back.
    step: AtomicU64,
    began: Instant,
    was_after_stop: bool,
}

impl Due {
    /// Counts from `step`, and from now.
    pub fn new(triggers: Triggers, best: Arc<BestValues>, step: u64) -> Self {
        let last_save =
            LastSave { step: step.into(), began: Instant::now(), was_after_stop: false };
        Self { triggers, best, last_save: Some(last_save) }
    }

    pub fn at(&self, step: u64) -> bool {
        let Some(last) = &self.last_save else { return true };
        // The program has restored an older checkpoint, and has made a step since.
        if step < last.step.load(Ordering::Relaxed) {
            last.step.store(step.saturating_sub(1), Ordering::Relaxed);
        }
        let last_step = last.step.load(Ordering::Relaxed);
        let by_steps = self.triggers.steps.is_some_and(|steps| step / steps > last_step / steps);
        let by_time = self.triggers.interval.is_some_and(|time| last.began.elapsed() >= time);
        let by_stop = self.is_stop_requested() && !last.was_after_stop;
        let by_value = self.best.is_due(step);
        by_steps || by_time || by_stop || by_value
    }

    pub fn stop_signal(&self) -> Option<StopSignal> {
        self.triggers.stop.clone()
    }

    pub fn is_stop_requested(&self) -> bool {
        self.triggers.stop.as_ref().is_some_and(StopSignal::requested)
    }

    /// `given` are the metrics that the save was given.
    pub fn record_start(&mut self, step: u64, given: &BTreeMap<String, f64>) {
        self.best.record_save(step, given);
        let was_after_stop = self.is_stop_requested();
        self.last_save =
            Some(LastSave { step: step.into(), began: Instant::now(), was_after_stop });
    }

    pub fn record_failure(&mut self) {
        self.last_save = None;
    }
}
