//! Files that a component reads, and that have to be the same at a resume.
//!
//! They cannot be settings. Hashing them may take longer than a start should, and what a checkpoint
//! records of them, such as their times, differs between ranks and between equal runs.

use std::{collections::BTreeMap, fmt, sync::Arc};

use crate::{Difference, Result, State, json::Json};

/// What a checkpoint records of each file, under the file's name among the component's settings.
pub type InputRecords = BTreeMap<String, Json>;

pub trait Inputs: fmt::Debug + Send + Sync {
    /// Starts to hash the files, and waits for that only briefly.
    fn start(&self);

    /// The files that can be told to differ from `stored` within a few seconds.
    fn compare(&self, stored: &InputRecords) -> Vec<Difference>;

    /// Has the files that are still being hashed compared with `stored` once they are.
    fn expect(&self, stored: &InputRecords);

    /// What to save. It first waits for the comparisons that are still open.
    ///
    /// # Errors
    ///
    /// If a file is not what was expected, so that the state has been trained on other data.
    fn record(&self) -> Result<InputRecords>;
}

/// Declares the files that a component reads.
pub fn with_inputs(mut state: State, inputs: Arc<dyn Inputs>) -> State {
    state.own.inputs = Some(inputs);
    state
}
