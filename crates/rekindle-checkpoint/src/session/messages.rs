//! What the ranks tell each other in a save.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    base::error::Failure,
    format::{Entry, Id},
    pipeline::save::Part,
    protocol::log::Anchor,
};

/// The only way into an attempt. It travels by the job's own all-gather, and its id cannot be
/// guessed, so a rank of an older job never has one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub id: Id,
    /// The head, if its bytes may be pointed to.
    pub reuse: Option<Id>,
    /// The last log record that rank 0 has seen.
    pub anchor: Anchor,
}

/// What a rank leaves for rank 0.
pub type Receipt = Result<Part, Failure>;
/// What rank 0 leaves for the others.
pub type Verdict = Result<Arc<Entry>, Failure>;
