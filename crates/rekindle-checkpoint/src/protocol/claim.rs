//! Takes a store over. In a resume, rank 0 also picks the checkpoint here.

use std::sync::Arc;

use rekindle_runtime::warn;
use rekindle_state::Difference;
use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorKind, Result,
    base::{error::Failure, gate::Gate},
    format::{Entry, Id, Kind, RANKS, Record, Rule},
    protocol::{
        expiry::{READS_OF_A_MOVING_HEAD, expired},
        log::{Anchor, History, Lineage, Log, fenced},
    },
    storage::Storage,
};

/// The checkpoint that all ranks are to check, and then restore.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    /// `None` while the store is empty.
    pub anchor: Option<Anchor>,
    /// The store's, which is empty until a run has named it.
    pub experiment: String,
    /// `None` on a fresh start.
    pub checkpoint: Option<Arc<Entry>>,
    /// The one that would be offered next, if this one were damaged.
    pub fallback: Option<Arc<Entry>>,
    pub skipped: Vec<(Arc<Entry>, Failure)>,
}

/// One who is about to write, such as rank 0 during a resume. Afterwards its log goes to the [`Writer`](super::writer::Writer).
pub struct Claimant {
    pub log: Log,
    /// `None` leaves the store the name that it has.
    experiment: Option<String>,
    rules: Vec<Rule>,
    may_fall_back: bool,
    has_claimed: bool,
    /// The checkpoints that were found damaged, newest first.
    skipped: Vec<(Arc<Entry>, Error)>,
    expirations: usize,
}

impl Claimant {
    /// Makes the store's directories and reads its log. It claims nothing yet.
    pub fn new(storage: &Storage, experiment: Option<String>) -> Result<Self> {
        Log::prepare(storage)?;
        Ok(Self {
            log: Log::read_and_warn(storage)?,
            experiment,
            rules: Vec::new(),
            may_fall_back: false,
            has_claimed: false,
            skipped: Vec::new(),
            expirations: 0,
        })
    }

    /// For a run that saves under `rules`.
    pub fn for_run(self, rules: Vec<Rule>, may_fall_back: bool) -> Self {
        Self { rules, may_fall_back, ..self }
    }

    /// The head or, after damage, the newest of its ancestors that has not been tried.
    pub fn offer(&self) -> Result<Offer> {
        let mut candidates = self.candidates()?.into_iter();
        let checkpoint = candidates.next();
        if checkpoint.is_none()
            && let Some((_, damage)) = self.skipped.first()
        {
            return Err(damage.clone().advise("no older checkpoint is sound either"));
        }
        let skipped = self.skipped.iter().map(|(entry, error)| (entry.clone(), error.into()));
        Ok(Offer {
            anchor: self.log.anchor().cloned(),
            experiment: self.log.history().last.experiment.clone(),
            checkpoint,
            fallback: candidates.next(),
            skipped: skipped.collect(),
        })
    }

    /// Takes note that `entry` could not be restored. Fails unless there is to be another offer.
    pub fn reject(&mut self, entry: Arc<Entry>, error: Error) -> Result<()> {
        match error.kind() {
            // Only a writer's commit can drop the head, and we had claimed the store.
            ErrorKind::Expired if self.has_claimed && self.skipped.is_empty() => {
                Err(fenced(self.log.storage(), self.log.history().last.epoch))
            }
            ErrorKind::Expired
                if !self.has_claimed && self.expirations < READS_OF_A_MOVING_HEAD =>
            {
                self.expirations += 1;
                self.skipped.clear();
                self.log.catch_up()
            }
            ErrorKind::Corrupt if self.may_fall_back => {
                warn(format_args!("falling back past step {}: {error}", entry.id.step));
                self.skipped.push((entry, error));
                Ok(())
            }
            ErrorKind::Corrupt => Err(error.advise(
                "put the file back from a copy, or go on from an older checkpoint with `rekindle \
                 rollback` or `fall_back_on_damage`",
            )),
            ErrorKind::Mismatch if !self.skipped.is_empty() => {
                let (_, damage) = self.skipped.swap_remove(0);
                let differences =
                    Vec::from_iter(error.differences().iter().map(ToString::to_string));
                Err(damage.advise(format_args!(
                    "step {} does not fit: {}",
                    entry.id.step,
                    differences.join("; ")
                )))
            }
            _ => Err(error),
        }
    }

    /// Fences any earlier writer, once all ranks have accepted the offer. Returns the claim, or
    /// `None` if the head has moved and there has to be a new offer.
    pub fn claim(&mut self, has_followers: bool, gate: &Gate) -> Result<Option<Anchor>> {
        if !self.has_claimed {
            let offered = self.log.history().last.clone();
            self.claim_if(|history| {
                // One writer's checkpoints fit alike, and checking each might never catch up.
                if !is_same_run(&offered, &history.last) {
                    return Ok(false);
                }
                // Fails if the caller has dropped the resume, which then must fence nobody.
                drop(gate.enter()?);
                Ok(true)
            })?;
            if self.has_claimed && has_followers {
                let storage = self.log.storage();
                let made = storage.backend.make_directories(&[RANKS]);
                made.map_err(|error| storage.failed("create", RANKS, error))?;
            }
            if !self.has_claimed || head_of(&offered) != head_of(&self.log.history().last) {
                self.skipped.clear();
                return Ok(None);
            }
        }
        Ok(self.log.anchor().cloned())
    }

    /// Appends the claim, unless `accept` declines or fails. That is asked again whenever another
    /// party has appended a record first. Every writer takes a store over through this.
    pub fn claim_if(&mut self, mut accept: impl FnMut(&History) -> Result<bool>) -> Result<()> {
        self.has_claimed = self.log.append_if(|history| {
            if !accept(history)? {
                return Ok(None);
            }
            let mut claim = Record { rules: self.rules.clone(), ..history.draft(Kind::Claim) };
            if let Some(experiment) = &self.experiment {
                claim.experiment.clone_from(experiment);
            }
            Ok(Some(claim))
        })?;
        Ok(())
    }

    /// Makes `restored` the head, if newer checkpoints were skipped. That is left until it has been
    /// read, since the damage may lie in a shard that all checkpoints share.
    pub fn roll_back_to(&mut self, restored: Id) -> Result<()> {
        if self.skipped.is_empty() {
            return Ok(());
        }
        let storage = self.log.storage().clone();
        let epoch = self.log.history().last.epoch;
        self.log.append(|history| {
            if history.last.epoch != epoch {
                return Err(fenced(&storage, epoch));
            }
            let head = history.find(restored).ok_or_else(|| expired(restored))?;
            let damaged = self.skipped.iter().map(|(entry, _)| entry.id).collect();
            Ok(Record { head: Some(head.clone()), damaged, ..history.draft(Kind::Rollback) })
        })
    }

    fn candidates(&self) -> Result<Vec<Arc<Entry>>> {
        let history = self.log.history();
        let mut candidates = Vec::from_iter(history.head().cloned());
        if self.may_fall_back {
            candidates.extend(self.ancestors(history)?);
        }
        candidates.retain(|entry| self.skipped.iter().all(|(skipped, _)| skipped.id != entry.id));
        Ok(candidates)
    }

    /// Those that a run may fall back to, newest first.
    fn ancestors(&self, history: &History) -> Result<Vec<Arc<Entry>>> {
        let Some((head, older)) = history.retained.split_last() else { return Ok(Vec::new()) };
        let lineage = Lineage::of(self.log.storage(), history)?;
        let mut ancestors = older.to_vec();
        // In formats 1 and 2, only a later step shows that an import has replaced the run.
        ancestors.retain(|e| !e.damaged && lineage.contains(e) && e.id.step <= head.id.step);
        ancestors.sort_by_key(|entry| std::cmp::Reverse(entry.id));
        Ok(ancestors)
    }
}

fn head_of(record: &Record) -> Option<Id> {
    record.head.as_ref().map(|head| head.id)
}

/// Whether the heads of two records were saved by one writer, or are the same.
fn is_same_run(earlier: &Record, later: &Record) -> bool {
    earlier.epoch == later.epoch
        && earlier.experiment == later.experiment
        && earlier.head.is_some() == later.head.is_some()
}

/// How a store's experiment differs from the caller's, if it does.
pub fn other_experiment(stored: &str, live: &str) -> Option<Difference> {
    if stored.is_empty() || stored == live {
        return None;
    }
    Some(Difference::new("experiment", format_args!("{stored:?}"), format_args!("{live:?}")))
}
