//! When a save is due.

use std::time::{Duration, Instant};

use rekindle_runtime::StopSignal;

#[derive(Clone, Debug, Default)]
pub struct Triggers {
    pub steps: Option<u64>,
    pub interval: Option<Duration>,
    pub stop: Option<StopSignal>,
}

#[derive(Debug)]
pub struct Due {
    triggers: Triggers,
    /// `None` after a failure, which leaves a save owed.
    last: Option<Began>,
}

#[derive(Debug)]
struct Began {
    step: u64,
    time: Instant,
    after_stop: bool,
}

impl Triggers {
    pub fn start(self, step: u64) -> Due {
        Due { triggers: self, last: Some(Began { step, time: Instant::now(), after_stop: false }) }
    }

    fn is_stopping(&self) -> bool {
        self.stop.as_ref().is_some_and(StopSignal::requested)
    }
}

impl Due {
    pub fn at(&self, step: u64) -> bool {
        let Triggers { steps, interval, .. } = self.triggers;
        self.last.as_ref().is_none_or(|last| {
            steps.is_some_and(|steps| step / steps > last.step / steps)
                || interval.is_some_and(|interval| last.time.elapsed() >= interval)
                || (self.triggers.is_stopping() && !last.after_stop)
        })
    }

    pub fn is_stopping(&self) -> bool {
        self.triggers.is_stopping()
    }

    pub fn began(&mut self, step: u64) {
        self.last =
            Some(Began { step, time: Instant::now(), after_stop: self.triggers.is_stopping() });
    }

    pub fn failed(&mut self) {
        self.last = None;
    }
}
