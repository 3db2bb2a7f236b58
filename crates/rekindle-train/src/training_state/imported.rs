//! The first update after an import, whose schedule the program has had to write anew.

use std::mem;

use rekindle_runtime::warn;

use super::TrainingState;
use crate::{Optimizer, Rates};

/// PyTorch may keep a rate as an `f32`.
const TOLERANCE: f64 = 1e-6;

impl<O: Optimizer, B> TrainingState<O, B> {
    /// Warns if the schedule does not go on from the rate that the source had come to, and returns
    /// the text for the history.
    pub(super) fn check_imported_rate(&mut self) -> Option<String> {
        let imported = mem::take(&mut self.progress.imported_rates);
        // With no schedule, the resume has compared the rate like any setting.
        let scheduler = self.scheduler.as_deref().filter(|_| !imported.is_empty())?;
        let step = self.step();
        let rate_at = |step| self.optimizer.scheduled_lr(Rates::at(scheduler, step));
        let next = rate_at(step)?;
        let last = rate_at(step.saturating_sub(1))?;

        // A scheduler leaves the next update's rate in the file, and a loop that sets it the last one's.
        let is_ours =
            |rate: &f64| [next, last].iter().any(|ours| (ours - rate).abs() <= TOLERANCE * rate);
        if imported.iter().any(is_ours) {
            return None;
        }
        let text = format!(
            "the schedule goes on at a learning rate of {next:e}, and the imported run was at {imported:?}"
        );
        warn(format_args!("after step {step}, {text}"));
        Some(text)
    }
}
