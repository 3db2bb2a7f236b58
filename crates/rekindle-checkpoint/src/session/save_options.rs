use std::collections::BTreeMap;

use rekindle_runtime::warn;

use crate::{Error, Result, base::name::check_name};

/// They stand in the log, so their number is bounded.
const MAX_METRICS: usize = 64;

/// What is particular to one save.
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, SaveOptions, Store, Value};
///
/// let mut state = Value(0);
/// let mut run = Checkpointer::new(&Store::memory(), "demo").resume(&mut state)?;
/// let options = SaveOptions::new().label("warmed up").metric("val_loss", 2.5).pin();
/// let saved = run.save_with(&state, &options)?;
/// assert!(saved.pinned);
/// assert_eq!(saved.metrics["val_loss"], 2.5);
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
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

    /// Attaches a figure, such as the validation loss, for listings and for [`Keep`](crate::Keep)
    /// rules. One that is not finite is left out, and so is never among the best.
    ///
    /// It goes with this checkpoint, and is ranked together with the [recorded](rekindle_state::Metrics)
    /// values of the same name. For a curve, record it instead.
    pub fn metric(mut self, name: impl Into<String>, value: impl Into<f64>) -> Self {
        let name = name.into();
        let value = value.into();
        if value.is_finite() {
            self.metrics.insert(name, value);
        } else {
            warn(format_args!("metric `{name}` is {value}, and is not recorded"));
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
        if let Some(label) = &self.label {
            check_name("a label", label)?;
        }
        for name in self.metrics.keys() {
            check_name("a metric's name", name)?;
        }
        Ok(())
    }
}
