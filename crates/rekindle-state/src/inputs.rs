use std::{collections::BTreeMap, fmt};

use crate::{Difference, Result};

/// What a checkpoint records of a component's [`Inputs`], by name.
pub type InputRecords = BTreeMap<String, serde_json::Value>;

/// Files that a component reads and that a checkpoint does not hold, such as data or a pretrained
/// model. Declare them with [`State::inputs`](crate::State::inputs), and a resume on other files is
/// refused.
///
/// Unlike settings, they decide for themselves what counts as a difference. So a record may hold a
/// path or a time that differs between ranks, and a checkpoint with no record still fits.
pub trait Inputs: fmt::Debug + Send + Sync {
    /// Starts to hash large files in the background. A resume calls this, and it must return soon.
    fn start(&self) {}

    /// The files that can be told to differ from `stored` within a few seconds.
    fn compare(&self, stored: &InputRecords) -> Vec<Difference>;

    /// Has the files that are still being hashed compared with the stored records once they are.
    fn expect(&self, _stored: &InputRecords) {}

    /// What to save. It first waits for the comparisons that are still open.
    ///
    /// # Errors
    ///
    /// If a file is not what was expected, so that the state has been trained on other data.
    fn record(&self) -> Result<InputRecords>;
}
