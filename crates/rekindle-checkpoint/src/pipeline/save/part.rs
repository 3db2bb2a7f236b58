//! One rank's part of a checkpoint, as rank 0 is told of it.

use std::collections::BTreeMap;

use rekindle_state::Placement;
use serde::{Deserialize, Serialize};

use crate::format::{
    Hash,
    manifest::{Component, File, Tensor},
};

/// What a rank holds, and where it has written the share that fell to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// More than one only for a fork, which copies what several ranks have saved.
    pub ranks: usize,
    pub files: BTreeMap<String, File>,
    /// Without their tensors.
    pub components: BTreeMap<String, Component>,
    pub tensors: Vec<RankTensor>,
}

/// A tensor as one rank has it.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankTensor {
    pub component: String,
    pub name: String,
    pub placement: Placement,
    /// Shows whether replicas agree.
    pub content: Hash,
    /// It has no slice if another rank writes it.
    pub tensor: Tensor,
}
