//! Which earlier checkpoints a checkpoint descends from.

use serde::{Deserialize, Serialize};

use super::Id;

/// A checkpoint descends from each earlier one with the same root, except those in the ranges.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ancestry {
    /// The first checkpoint of its run. `None` if that was saved in format 1 or 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<Id>,
    /// The first and last id of each stretch that a rollback or a restore has abandoned.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<[Id; 2]>,
}

impl Ancestry {
    pub fn excludes(&self, id: Id) -> bool {
        self.except.iter().any(|[first, last]| (first..=last).contains(&&id))
    }
}
