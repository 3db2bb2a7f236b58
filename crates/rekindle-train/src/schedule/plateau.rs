use rekindle_state::{Restored, State, Stateful};
use serde::{Deserialize, Serialize};

use super::Scheduler;

/// A cut that would change the rate by less than this is not made, as in PyTorch.
const SMALLEST_CUT: f64 = 1e-8;

/// PyTorch's `ReduceLROnPlateau`, with its defaults: cuts the rate when a metric stops improving.
///
/// Give it the metric through [`TrainingState::observe`](crate::TrainingState::observe).
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Plateau {
    settings: Settings,
    progress: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Settings {
    maximize: bool,
    factor: f64,
    patience: u64,
    threshold: f64,
    absolute: bool,
    cooldown: u64,
    min_lr: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Progress {
    best: Option<f64>,
    without_gain: u64,
    cooldown_left: u64,
    cuts: u64,
}

impl Plateau {
    /// For a metric that should fall, such as a loss.
    pub fn minimizing() -> Self {
        let (factor, patience, threshold) = (0.1, 10, 1e-4);
        let settings = Settings {
            maximize: false,
            factor,
            patience,
            threshold,
            absolute: false,
            cooldown: 0,
            min_lr: 0.,
        };
        Self { settings, progress: Progress::default() }
    }

    /// For a metric that should rise, such as an accuracy.
    pub fn maximizing() -> Self {
        Self::minimizing().with(|settings| settings.maximize = true)
    }

    /// What each cut multiplies the rate by. By default 0.1.
    pub fn factor(self, factor: f64) -> Self {
        self.with(|settings| settings.factor = factor)
    }

    /// How many observations without a gain pass before the one that cuts. By default 10.
    pub fn patience(self, patience: u64) -> Self {
        self.with(|settings| settings.patience = patience)
    }

    /// The share of the best value by which a gain has to beat it. By default 1e-4.
    pub fn relative_threshold(self, threshold: f64) -> Self {
        self.with(|settings| (settings.threshold, settings.absolute) = (threshold, false))
    }

    /// The amount by which a gain has to beat the best value.
    pub fn absolute_threshold(self, threshold: f64) -> Self {
        self.with(|settings| (settings.threshold, settings.absolute) = (threshold, true))
    }

    /// How many observations after a cut do not count against the patience. By default 0.
    pub fn cooldown(self, cooldown: u64) -> Self {
        self.with(|settings| settings.cooldown = cooldown)
    }

    /// The rate that no cut goes below. By default 0.
    pub fn min_lr(self, min_lr: f64) -> Self {
        self.with(|settings| settings.min_lr = min_lr)
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    fn is_gain(&self, metric: f64) -> bool {
        let Settings { maximize, threshold, absolute, .. } = self.settings;
        match (self.progress.best, maximize, absolute) {
            (None, ..) => metric.is_finite(),
            (Some(best), false, false) => metric < best * (1. - threshold),
            (Some(best), false, true) => metric < best - threshold,
            (Some(best), true, false) => metric > best * (1. + threshold),
            (Some(best), true, true) => metric > best + threshold,
        }
    }
}

impl Scheduler for Plateau {
    fn lr(&self, _: u64, base: f64) -> f64 {
        let cut = |lr: &f64| {
            let lower = (lr * self.settings.factor).max(self.settings.min_lr);
            (lr - lower > SMALLEST_CUT).then_some(lower)
        };
        let rates = std::iter::successors(Some(base), cut).zip(0..=self.progress.cuts);
        rates.last().map_or(base, |(lr, _)| lr)
    }

    fn observe(&mut self, metric: f64) {
        let is_gain = self.is_gain(metric);
        let progress = &mut self.progress;
        if is_gain {
            progress.best = Some(metric);
        }
        let is_excused = is_gain || progress.cooldown_left > 0;
        progress.without_gain = if is_excused { 0 } else { progress.without_gain + 1 };
        progress.cooldown_left = progress.cooldown_left.saturating_sub(1);
        if progress.without_gain > self.settings.patience {
            let (cuts, cooldown_left) = (progress.cuts + 1, self.settings.cooldown);
            *progress = Progress { cuts, cooldown_left, without_gain: 0, ..*progress };
        }
    }
}

impl Stateful for Plateau {
    fn state(&self) -> rekindle_state::Result<State> {
        Ok(State::new().kind("plateau").settings(&self.settings).value(&self.progress))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        self.progress = restored.value()?;
        Ok(())
    }
}
