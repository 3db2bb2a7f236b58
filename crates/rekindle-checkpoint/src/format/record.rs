//! One entry of the commit log.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Entry, Hash, Id, LOG, Rule, sealed::Document};

/// A full list in every record would make the log grow with the square of its length.
pub const FULL_LIST_EVERY: u64 = 256;

/// The first version in which each record holds the hash of the one before.
pub const CHAINED_SINCE: u64 = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// The hash of its content, once it has been read or sealed.
    #[serde(skip)]
    pub hash: Hash,
    pub format: u64,
    /// Counts from 1.
    pub seq: u64,
    /// Lets a writer know its own record after a lost reply.
    pub nonce: String,
    /// The hash of the record before it. A log's first record and a repair have none, nor has any
    /// record of formats 1 and 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Hash>,
    /// The `nonce` of record `whole_since`, if that is of format 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_nonce: Option<String>,
    pub time: Timestamp,
    pub kind: Kind,
    pub experiment: String,
    /// Those of the last writer to claim the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
    /// The `seq` of the record by which the present writer took over.
    pub epoch: u64,
    /// The last attempt that was committed in this epoch.
    pub attempt: u64,
    /// The `seq` of the last record with a full `retained` list.
    pub listed_at: u64,
    /// The `seq` of the last repair, or 1. Earlier records may be missing.
    pub whole_since: u64,
    pub head: Option<Arc<Entry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drop: Vec<Id>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pin: Vec<Id>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpin: Vec<Id>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damaged: Vec<Id>,
    /// New labels. `None` takes one away.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<Id, Option<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retained: Option<Vec<Arc<Entry>>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Claim,
    Commit,
    Pin,
    Label,
    /// It adds late values to the head.
    Metrics,
    Prune,
    Rollback,
    Repair,
}

impl Kind {
    /// Whether such a record starts an epoch, and so fences the writer of the last.
    pub fn takes_over(self) -> bool {
        matches!(self, Self::Claim | Self::Rollback | Self::Repair)
    }
}

impl Record {
    /// It leaves the next number free of overflow.
    pub const LAST_SEQ: u64 = u64::MAX / 2;

    pub fn name(seq: u64) -> String {
        format!("{seq:020}.json")
    }

    pub fn key(seq: u64) -> String {
        format!("{LOG}/{}", Self::name(seq))
    }

    /// The reverse of [`name`](Self::name).
    pub fn seq_of(name: &str) -> Option<u64> {
        let seq = name.strip_suffix(".json")?.parse().ok()?;
        ((1..=Self::LAST_SEQ).contains(&seq) && Self::name(seq) == name).then_some(seq)
    }

    /// Whether `id` is of an attempt after the last one that was committed by this record.
    pub fn precedes(&self, id: Id) -> bool {
        (self.epoch, self.attempt) < (id.epoch, id.attempt)
    }

    /// Whether this record can have been written after `before`, which has the number before its own.
    pub fn follows(&self, before: &Self) -> bool {
        if let Some(previous) = self.previous {
            return previous == before.hash;
        }
        if self.kind == Kind::Repair {
            return true;
        }
        // Formats 1 and 2 have no chain. But their records never follow one that is chained, and a
        // full list has to account for the head before it.
        let accounts_for = |id: Id| match &self.retained {
            Some(list) => self.drop.contains(&id) || list.iter().any(|entry| entry.id == id),
            None => true,
        };
        before.format < CHAINED_SINCE
            && before.head.as_ref().is_none_or(|head| accounts_for(head.id))
    }

    /// Whether this record can be the one with number `seq`.
    pub fn belongs_at(&self, seq: u64) -> bool {
        let oldest_list = seq - seq % FULL_LIST_EVERY;
        let has_own_list = self.retained.is_some();
        self.seq == seq
            && (oldest_list.max(1)..=seq).contains(&self.listed_at)
            && (self.listed_at == seq) == has_own_list
    }
}

impl Document for Record {
    const NAME: &str = "the log record";
    const NEWEST_VERSION: u64 = 3;
    /// Room for a full list of about half a million checkpoints.
    const SIZE_LIMIT: u64 = 128 << 20;
}
