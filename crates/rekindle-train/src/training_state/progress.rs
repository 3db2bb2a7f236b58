//! The component `loop`: how far training has come.

use rekindle_state::{Error, Restored, Result, Role, State, Stateful};
use serde::{Deserialize, Serialize};

use crate::{Clipping, Gradients, Params};

pub struct Progress {
    params: Params,
    pub settings: LoopSettings,
    pub position: Position,
    /// The weighted sum over the batches since the last update.
    pub pending: Gradients,
    /// The learning rates that an imported run had come to, until the next update has been checked.
    pub imported_rates: Vec<f64>,
}

/// What only an import has beside the position.
#[derive(Deserialize)]
struct Imported {
    #[serde(default)]
    imported_rates: Vec<f64>,
}

#[derive(Debug, Serialize)]
pub struct LoopSettings {
    pub accumulation: u64,
    pub clipping: Option<Clipping>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    /// Updates so far.
    pub step: u64,
    /// Batches so far. Under accumulation, there are several to an update.
    pub batches: u64,
    /// Batches since the last update.
    pub pending_batches: u64,
    pub loss: Option<f64>,
    pub gradient_norm: Option<f64>,
    // The fields below are left out at their defaults, so that a run which does not use them has the
    // fingerprint that it had before they existed.
    /// The sum of the pending batches' weights, unless each was 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_weight: Option<f64>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped_in_a_row: u64,
    /// The weighted sum of the pending batches' losses. It is not part of the fingerprint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_loss: Option<f64>,
    /// Only under accumulation. It is not part of the fingerprint either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update_loss: Option<f64>,
    /// How many of the two gradient checks are behind the run. Nor is this part of the fingerprint.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub checks_done: u64,
}

impl Position {
    pub fn total_weight(&self) -> f64 {
        self.pending_weight.unwrap_or(self.pending_batches as f64)
    }

    pub fn add_batch(&mut self, loss: f64, weight: f64) {
        if weight != 1. || self.pending_weight.is_some() {
            self.pending_weight = Some(self.total_weight() + weight);
        }
        // It stays unknown if the checkpoint that held the earlier batches did not record it.
        let earlier_loss = if self.pending_batches == 0 { Some(0.) } else { self.pending_loss };
        self.pending_loss = earlier_loss.map(|earlier| earlier + weight * loss);
        self.loss = Some(loss);
        self.batches += 1;
        self.pending_batches += 1;
        self.skipped_in_a_row = 0;
    }

    pub fn finish_update(&mut self) {
        let sum = self.pending_loss.take().filter(|_| self.pending_batches > 1);
        self.update_loss = sum.map(|sum| sum / self.total_weight());
        self.step += 1;
        self.pending_batches = 0;
        self.pending_weight = None;
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Progress {
    pub fn new(params: Params) -> Self {
        Self {
            params,
            settings: LoopSettings { accumulation: 1, clipping: None },
            position: Position::default(),
            pending: Gradients::default(),
            imported_rates: Vec::new(),
        }
    }
}

impl Stateful for Progress {
    fn state(&self) -> Result<State> {
        // Each rank has its own loss, and its own gradients until they are averaged.
        let mut state = State::new()
            .private()
            .settings(&self.settings)
            .value(&self.position)
            .variable_names(self.params.device());
        let fingerprinted =
            Position { pending_loss: None, update_loss: None, checks_done: 0, ..self.position };
        state = state.fingerprint_as(&fingerprinted);
        for (name, _, sum) in self.pending.iter() {
            state = state.variable_tensor(name, sum, Role::Trainable);
        }
        Ok(state)
    }

    fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        self.position = restored.value()?;
        self.imported_rates = restored.value::<Imported>()?.imported_rates;
        self.pending = Gradients::default();
        let trainable = self.params.trainable();
        for (name, sum) in restored.tensors() {
            // After a partial restore, a parameter may be gone.
            let Some(parameter) = trainable.get(name) else { continue };
            if let Err(error) = self.pending.insert(name, parameter, sum) {
                return Err(Error::invalid("a pending gradient does not fit:", error));
            }
        }
        Ok(())
    }
}
