use rekindle_state::{Restored, State, Stateful};
use serde::Serialize;

use super::{Scheduler, cosine, linear};

/// PyTorch's `OneCycleLR`, with its defaults. The optimizer's own learning rate is the peak.
///
/// Momentum moves the other way. After `total_steps`, both stay at their last values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[must_use]
pub struct OneCycle {
    total_steps: u64,
    pct_start: f64,
    div_factor: f64,
    final_div_factor: f64,
    linear: bool,
    three_phase: bool,
    momentum: Option<(f64, f64)>,
}

impl OneCycle {
    /// A cycle of this many steps.
    pub fn new(total_steps: u64) -> Self {
        let (pct_start, div_factor, final_div_factor, momentum) =
            (0.3, 25., 1e4, Some((0.85, 0.95)));
        Self {
            total_steps,
            pct_start,
            div_factor,
            final_div_factor,
            linear: false,
            three_phase: false,
            momentum,
        }
    }

    /// The share of the steps that the rate rises for. By default 0.3.
    pub fn pct_start(self, pct_start: f64) -> Self {
        Self { pct_start, ..self }
    }

    /// The peak over the first rate, and the first rate over the last. By default 25 and 10,000.
    pub fn div_factors(self, div_factor: f64, final_div_factor: f64) -> Self {
        Self { div_factor, final_div_factor, ..self }
    }

    /// Whether to move in straight lines, and not along cosines.
    pub fn linear(self, linear: bool) -> Self {
        Self { linear, ..self }
    }

    /// Whether to fall back to the first rate as fast as it rose, and only then to the last.
    pub fn three_phase(self, three_phase: bool) -> Self {
        Self { three_phase, ..self }
    }

    /// The lowest and highest momentum, by default 0.85 and 0.95, or `None` to leave it alone.
    pub fn momentum_range(self, momentum: Option<(f64, f64)>) -> Self {
        Self { momentum, ..self }
    }

    fn follow(&self, step: u64, first: f64, peak: f64, last: f64) -> f64 {
        let (total, rise) = (self.total_steps as f64, self.pct_start * self.total_steps as f64);
        let return_to_first = self.three_phase.then_some((2. * rise - 2., first));
        let corners = [Some((rise - 1., peak)), return_to_first, Some((total - 1., last))];
        let (step, mut start, mut from) = (step as f64, 0., first);
        for (end, to) in corners.into_iter().flatten() {
            if step < end {
                let anneal = if self.linear { linear } else { cosine };
                return anneal(from, to, (step - start) / (end - start));
            }
            (start, from) = (end, to);
        }
        last
    }
}

impl Scheduler for OneCycle {
    fn lr(&self, step: u64, base: f64) -> f64 {
        let first = base / self.div_factor;
        self.follow(step, first, base, first / self.final_div_factor)
    }

    fn momentum(&self, step: u64, base: f64) -> f64 {
        self.momentum.map_or(base, |(lowest, highest)| self.follow(step, highest, lowest, highest))
    }
}

impl Stateful for OneCycle {
    fn state(&self) -> rekindle_state::Result<State> {
        Ok(State::new().kind("one_cycle").settings(self))
    }

    fn restore(&mut self, _: &Restored<'_>) -> rekindle_state::Result<()> {
        Ok(())
    }
}
