use std::collections::BTreeMap;

use crate::{Error, Result, writer::check_name};

/// Metrics stand in the log, so their number is bounded.
const MAX_METRICS: usize = 64;

/// What is particular to one save.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    pub(crate) label: Option<String>,
    pub(crate) metrics: BTreeMap<String, f64>,
    pub(crate) pin: bool,
    pub(crate) full_rewrite: bool,
}

impl SaveOptions {
    /// A plain save.
    pub fn new() -> Self {
        Self::default()
    }

    /// Labels the checkpoint, in up to 256 bytes. Using a label again overwrites nothing.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Records a figure, such as the validation loss, for listings and for [`Keep`](crate::Keep)
    /// rules. One that is not finite is left out, and so is never among the best.
    pub fn metric(mut self, name: impl Into<String>, value: impl Into<f64>) -> Self {
        match (name.into(), value.into()) {
            (name, value) if value.is_finite() => drop(self.metrics.insert(name, value)),
            (name, value) => tracing::warn!("metric `{name}` is {value}, and is not recorded"),
        }
        self
    }

    /// Pins the checkpoint in the same commit, so that no rule drops it.
    pub fn pin(mut self) -> Self {
        self.pin = true;
        self
    }

    /// Writes every tensor anew. By default, one that the head already holds is pointed to.
    pub fn full_rewrite(mut self) -> Self {
        self.full_rewrite = true;
        self
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.metrics.len() > MAX_METRICS {
            let found = self.metrics.len();
            return Err(Error::invalid(format_args!(
                "a checkpoint takes {MAX_METRICS} metrics, and has {found}; save the rest as a `Value`"
            )));
        }
        self.label.iter().try_for_each(|label| check_name("a label", label))?;
        self.metrics.keys().try_for_each(|name| check_name("a metric's name", name))
    }
}
