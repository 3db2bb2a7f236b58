//! The step that checks its own gradients.

use std::time::Duration;

use candle_core::Tensor;
use rekindle_runtime::warn;
use rekindle_state::Placement;

use super::{TrainingState, ranks::Batch};
use crate::{
    Error, Optimizer, Result,
    gradient_check::{Budget, Loss, TIME_LIMIT, check, is_stop_requested},
};

/// Small initial weights hide some wrong gradients, such as those of attention's queries and keys.
/// After this many updates they show.
const SECOND_CHECK_STEP: u64 = 20;

/// Sets the device's seed for a loss apart from that for the making of its batch.
const LOSS_SEED: u64 = 1 << 63;

/// How a state checks its gradients. This changes no bit of a run, so it is not saved.
pub struct GradientChecks {
    is_on: bool,
    time_limit: Duration,
    has_warned: bool,
}

impl Default for GradientChecks {
    fn default() -> Self {
        Self { is_on: true, time_limit: TIME_LIMIT, has_warned: false }
    }
}

/// A check that has found no fault.
struct FinishedCheck {
    /// The number of checks that are behind the run with it.
    checks_done: u64,
    /// What it could not decide.
    warning: Option<String>,
}

impl<O: Optimizer, B> TrainingState<O, B> {
    /// Trains on one batch: computes `loss`, runs the backward pass and, unless it is still
    /// [accumulating](Self::with_accumulation), updates the parameters.
    ///
    /// Before the first update, and again after 20, it first [checks the gradients](crate::check_gradients).
    /// It then calls `loss` a few dozen times, so `loss` has to compute the same each time: take the
    /// batch outside it. The last call is the one that is trained on. A check changes no bit of the
    /// run, and a resumed run makes only those that are still due. One that cannot decide is a warning.
    ///
    /// # Errors
    ///
    /// [`Error::WrongGradients`] if a check finds a fault, and [`Error::Candle`] if `loss` fails.
    /// Otherwise as [`backward_step`](Self::backward_step).
    pub fn train_step(
        &mut self,
        mut loss: impl FnMut() -> candle_core::Result<Tensor>,
    ) -> Result<()> {
        self.checked_step(&mut loss, None)
    }

    /// [`train_step`](Self::train_step), for batches or ranks' shares of unequal size.
    ///
    /// `loss` gives the batch's mean, and `weight` is what it is the mean of, such as its number of
    /// tokens. The update then has the gradient of the mean over all of them. A batch of weight 0 does
    /// not count, whatever its loss.
    ///
    /// # Errors
    ///
    /// As `train_step`, and unless `weight` is finite and at least 0.
    pub fn train_step_weighted(
        &mut self,
        weight: f64,
        mut loss: impl FnMut() -> candle_core::Result<Tensor>,
    ) -> Result<()> {
        self.checked_step(&mut loss, Some(weight))
    }

    /// Turns off the gradient checks of [`train_step`](Self::train_step), and the warning that a run
    /// has had none.
    #[must_use]
    pub fn without_gradient_checks(mut self) -> Self {
        self.gradient_checks.is_on = false;
        self
    }

    /// Sets the time after which a gradient check gives up. By default it is two minutes.
    #[must_use]
    pub fn with_gradient_check_time(mut self, limit: Duration) -> Self {
        self.gradient_checks.time_limit = limit;
        self
    }

    fn checked_step(&mut self, loss: Loss<'_>, weight: Option<f64>) -> Result<()> {
        let check = match self.check_if_due(loss, weight) {
            Ok(check) => check,
            // The other ranks have to hear of it.
            Err(error) => return self.take_batch(Err(error)),
        };
        let before = self.progress.position;
        let batch = self.forward_and_backward(loss, weight);
        let taken = self.take_batch(batch);

        // The check of a batch that was refused or skipped is made again on the next.
        let after = &mut self.progress.position;
        let has_counted =
            (after.step, after.pending_batches) != (before.step, before.pending_batches);
        if let Some(check) = check.filter(|_| has_counted) {
            after.checks_done = check.checks_done;
            if let Some(warning) = check.warning {
                warn(format_args!("at step {}, {warning}", before.step));
            }
        }
        taken
    }

    /// The graph is freed on return, and so before the update needs its memory.
    fn forward_and_backward(&self, loss: Loss<'_>, weight: Option<f64>) -> Result<Batch> {
        // A check may have drawn from the device's own generator, whose position cannot be put back.
        self.rng.reseed_device(self.params.device(), self.progress.position.batches | LOSS_SEED)?;
        self.backward(&loss()?, weight)
    }

    fn check_if_due(&self, loss: Loss<'_>, weight: Option<f64>) -> Result<Option<FinishedCheck>> {
        self.integrity.check()?;
        let checks_done = if self.step() < SECOND_CHECK_STEP { 1 } else { 2 };
        if !self.gradient_checks.is_on || self.progress.position.checks_done >= checks_done {
            return Ok(None);
        }
        let finished = |warning| Ok(Some(FinishedCheck { checks_done, warning }));
        if weight == Some(0.) || self.is_idle_rank(weight) {
            // Another rank checks its part of the batch, or else the batch does not count.
            return finished(None);
        }
        if self.has_parameters_of_its_own() {
            return finished(Some(
                "the gradients were not checked, since the model is split over ranks; call \
                 `check_gradients` on the whole model in one process"
                    .into(),
            ));
        }

        let mut budget = Budget::for_step(self.gradient_checks.time_limit);
        let checked = check(&self.params, &self.rng, loss, &mut budget);
        self.params.integrity.check()?;
        match checked {
            Ok(()) => finished(None),
            Err(error) if is_proof_of_a_fault(&error) => Err(error),
            // The resumed run makes the check.
            Err(_) if is_stop_requested() => Ok(None),
            Err(error @ Error::InconclusiveCheck { .. }) => finished(Some(error.to_string())),
            // If the step itself has this error too, it reports it.
            Err(error) => finished(Some(format!("the gradients could not be checked: {error}"))),
        }
    }

    /// Such a model's forward pass talks to other ranks, which would not evaluate it as often.
    fn has_parameters_of_its_own(&self) -> bool {
        let is_own = |name: &String| self.params.placement(name) != Placement::Replicated;
        self.params.trainable().keys().any(is_own)
    }

    /// For the steps that are given a loss or gradients, and so cannot check them.
    pub(super) fn warn_if_unchecked(&mut self) {
        let position = &mut self.progress.position;
        if self.params.are_gradients_checked() {
            position.checks_done = position.checks_done.max(1);
        }
        let checks = &mut self.gradient_checks;
        if position.checks_done == 0 && checks.is_on && !checks.has_warned {
            checks.has_warned = true;
            warn(format_args!(
                "this run's gradients have never been checked, and candle gets some wrong in silence; \
                 use `train_step` or `check_gradients`, or turn this off with `without_gradient_checks`"
            ));
        }
    }
}

/// A gradient that is not finite is left to the step, which may be set to skip such a batch.
fn is_proof_of_a_fault(error: &Error) -> bool {
    let Error::WrongGradients { parameters, .. } = error else { return false };
    parameters.iter().any(|wrong| !wrong.relative_error.is_nan())
}
