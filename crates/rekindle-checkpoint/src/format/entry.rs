//! A retained checkpoint, with all that listing and retention need to know of it.

use std::{collections::BTreeMap, ops::Not};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Ancestry, Hash, Id, Manifest};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub id: Id,
    pub manifest: Hash,
    pub created: Timestamp,
    /// Of all the shards that it names.
    pub size: u64,
    /// `None` in formats 1 and 2, where only the log's takeovers tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ancestry: Option<Ancestry>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub recorded: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub pinned: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub damaged: bool,
}

impl Entry {
    pub fn new(hash: Hash, manifest: &Manifest) -> Self {
        Self {
            id: manifest.id,
            manifest: hash,
            created: manifest.created,
            size: manifest.files.values().fold(0, |sum, file| sum.saturating_add(file.size)),
            ancestry: manifest.ancestry.clone(),
            label: manifest.label.clone(),
            metrics: manifest.metrics.clone(),
            recorded: manifest.recorded.clone(),
            pinned: false,
            damaged: false,
        }
    }

    /// The first checkpoint of its run. All runs of formats 1 and 2 count as one, with none.
    pub fn root(&self) -> Option<Id> {
        self.ancestry.as_ref()?.root
    }

    /// Of the metrics that it was saved with, and of those that were recorded at its step.
    pub fn metric_names(&self) -> impl Iterator<Item = &String> {
        self.metrics.keys().chain(self.recorded.keys())
    }
}
