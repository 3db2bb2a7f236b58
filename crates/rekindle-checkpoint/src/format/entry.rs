//! A retained checkpoint, with all that listing and retention need to know of it.

use std::{collections::BTreeMap, ops::Not};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Ancestry, Hash, Id, Manifest, Rule};

/// An entry is repeated in many records, so it holds few recorded values. The manifest has the rest.
const RECORDED_IN_LOG: usize = 8;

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
    /// Whether the label was given after the save, which keeps the checkpoint.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub labelled_by_hand: bool,
    /// Those that it was saved under. With none, it stays. Formats 1 and 2 did not record them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub recorded: BTreeMap<String, f64>,
    /// Whether the manifest has further recorded values.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_more_recorded: bool,
    /// The bits of each value that was recorded at its step after its commit.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub late: BTreeMap<String, u64>,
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
            has_more_recorded: false,
            late: BTreeMap::new(),
            labelled_by_hand: false,
            rules: manifest.rules.clone(),
            pinned: manifest.pinned,
            damaged: false,
        }
    }

    /// The first checkpoint of its run. All runs of formats 1 and 2 count as one, with none.
    pub fn root(&self) -> Option<Id> {
        self.ancestry.as_ref()?.root
    }

    /// As the log holds it. The values that its rules go by are never left out.
    pub fn abridged(&self) -> Self {
        let is_ruled = |name: &str| self.rules.iter().any(|rule| rule.metric() == Some(name));
        let mut abridged = self.clone();
        let mut room = RECORDED_IN_LOG;
        abridged.recorded.retain(|name, _| {
            let has_room = room > 0;
            room = room.saturating_sub(1);
            has_room || is_ruled(name)
        });
        abridged.has_more_recorded |= abridged.recorded.len() < self.recorded.len();
        abridged
    }

    pub fn late_values(&self) -> impl Iterator<Item = (&String, f64)> {
        self.late.iter().map(|(name, bits)| (name, f64::from_bits(*bits)))
    }

    /// `recorded`, which is its own or its manifest's, with the finite values that came late.
    pub fn with_late_values(&self, recorded: &BTreeMap<String, f64>) -> BTreeMap<String, f64> {
        let mut values = recorded.clone();
        values.extend(self.late_values().map(|(name, value)| (name.clone(), value)));
        values.retain(|_, value| value.is_finite());
        values
    }
}
