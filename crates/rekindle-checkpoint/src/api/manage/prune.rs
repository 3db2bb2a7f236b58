//! Dropping checkpoints by rules that the user names.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rekindle_runtime::warn;
use serde::Serialize;

use super::drop::{append_drops, delete_files, require_sound};
use crate::{
    CheckpointInfo, Error, Keep, Pick, Result, Store,
    api::inspect::Verifier,
    format::{Entry, Id, Rule},
    protocol::{
        expiry::{committed_manifest, expired, retry_if_expired},
        log::{History, Lineage, Log},
        retention::{Candidates, Scores, metrics_of},
        sweep::Sweeper,
    },
};

/// How [`Store::prune_with`] goes about it.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PruneOptions {
    is_forced: bool,
    is_dry_run: bool,
}

impl PruneOptions {
    /// As [`Store::prune`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Also drops the best checkpoints, and work that the run has not done again. The head, pinned
    /// checkpoints and those labelled by hand still stay.
    pub fn force(self) -> Self {
        Self { is_forced: true, ..self }
    }

    /// Only says what would be dropped, if all that stays is sound.
    pub fn dry_run(self) -> Self {
        Self { is_dry_run: true, ..self }
    }
}

/// What [`Store::prune_with`] has done, or would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The checkpoints that were dropped.
    pub dropped: Vec<CheckpointInfo>,
    /// Those that stay although none of the given rules keeps them.
    pub spared: Vec<Spared>,
}

/// A checkpoint that a prune has left.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Spared {
    /// Which one.
    pub checkpoint: CheckpointInfo,
    /// Why, and how to drop it all the same. It is for people, and its wording may change.
    pub reason: String,
}

/// What becomes of the checkpoints that the given rules do not keep.
struct Plan {
    unwanted: BTreeSet<Id>,
    spared: BTreeMap<Id, String>,
    lineage: Lineage,
}

impl Store {
    /// Drops the checkpoints that no rule in `keep` keeps, deletes the files that nothing needs any
    /// more, and returns what was dropped. With no rule, none is. A running writer goes on, and a
    /// full disk is no obstacle.
    ///
    /// Besides the head and pinned checkpoints it spares, with a warning, those that were labelled by
    /// hand, the best by a metric under the rules that the store has recorded, and the newest
    /// [abandoned](CheckpointInfo::abandoned) one until the run has reached its step again.
    ///
    /// # Errors
    ///
    /// It first reads every byte of what the rules keep. If any is damaged, that is
    /// [`Corrupt`](crate::ErrorKind::Corrupt), and nothing has changed. A rule whose metric no
    /// checkpoint has is [`InvalidInput`](crate::ErrorKind::InvalidInput), and a store with no
    /// checkpoint is [`NotFound`](crate::ErrorKind::NotFound). Otherwise, as [`pin`](Self::pin).
    pub fn prune(&self, keep: &[Keep]) -> Result<Vec<CheckpointInfo>> {
        let pruned = self.prune_with(keep, &PruneOptions::new())?;
        for Spared { checkpoint, reason } in pruned.spared {
            warn(format_args!("step {} was not pruned, since {reason}", checkpoint.step));
        }
        Ok(pruned.dropped)
    }

    /// What [`prune`](Self::prune) would drop if all that it keeps is sound. It reads no tensor.
    ///
    /// # Errors
    ///
    /// As `prune`, except that damage to a checkpoint is not found.
    pub fn would_prune(&self, keep: &[Keep]) -> Result<Vec<CheckpointInfo>> {
        Ok(self.prune_with(keep, &PruneOptions::new().dry_run())?.dropped)
    }

    /// [`prune`](Self::prune), forced or as a dry run. It returns what it spares, and does not warn.
    ///
    /// ```
    /// use rekindle_checkpoint::{Checkpointer, Keep, PruneOptions, SaveOptions, Store, Value};
    ///
    /// let store = Store::memory();
    /// let best = Keep::Lowest(1, "loss".into());
    /// let mut run = Checkpointer::new(&store, "demo").keep(best).resume(&mut Value(0))?;
    /// for loss in [1, 2] {
    ///     run.save_with(&Value(loss), &SaveOptions::new().metric("loss", loss))?;
    /// }
    /// let pruned = store.prune_with(&[Keep::Last(1)], &PruneOptions::new())?;
    /// assert_eq!(pruned.spared[0].checkpoint.metrics["loss"], 1.);
    ///
    /// let pruned = store.prune_with(&[Keep::Last(1)], &PruneOptions::new().force())?;
    /// assert_eq!(pruned.dropped[0].metrics["loss"], 1.);
    /// # Ok::<(), rekindle_checkpoint::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As `prune`.
    pub fn prune_with(&self, keep: &[Keep], options: &PruneOptions) -> Result<Pruned> {
        let mut log = Log::read(&self.storage)?;
        let mut verifier = Verifier::new(&self.storage);
        let pruned = retry_if_expired(|| {
            log.catch_up()?;
            let checked = log.history().clone();
            let plan = self.plan(&checked, keep, options)?;
            // Described first, since that may read manifests that are about to be deleted.
            let mut pruned = self.describe(&checked, &plan)?;
            if !options.is_dry_run {
                if !keep.is_empty() {
                    self.verify_kept(&checked, &plan, &mut verifier)?;
                }
                let dropped = drop_unwanted(&mut log, &checked, &plan)?;
                let dropped = BTreeSet::from_iter(dropped.iter().map(Id::to_string));
                pruned.dropped.retain(|info| dropped.contains(&info.id));
            }
            Ok(pruned)
        })?;
        if !options.is_dry_run {
            let mut sweeper = Sweeper::new(&self.storage);
            if options.is_forced {
                sweeper.force();
            }
            delete_files(sweeper, &mut log)?;
        }
        Ok(pruned)
    }

    fn plan(&self, history: &History, keep: &[Keep], options: &PruneOptions) -> Result<Plan> {
        let retained = &history.retained;
        // Fails if the store holds no checkpoint.
        let head = Pick::Head.among(retained, &self.storage)?;
        let rules = Keep::to_rules(keep)?;
        let lineage = Lineage::of(&self.storage, history)?;
        if rules.is_empty() {
            return Ok(Plan { unwanted: BTreeSet::new(), spared: BTreeMap::new(), lineage });
        }

        let stored_rules =
            retained.iter().flat_map(|entry| &entry.rules).chain(&history.last.rules);
        let tracked = metrics_of(rules.iter().chain(stored_rules));
        let scores = Scores::read(&self.storage, &head, retained, tracked)?;
        let candidates = Candidates::new(retained, &lineage, &scores);
        let mut doubts = rules.iter().filter_map(|rule| candidates.doubt(rule));
        if let Some(doubt) = doubts.find(|doubt| doubt.concerns_all()) {
            return Err(Error::invalid(format_args!(
                "nothing in {self} was dropped: {}",
                doubt.reason
            )));
        }

        let mut reasons = BTreeMap::new();
        if !options.is_forced {
            reasons = reasons_to_spare(&candidates, &history.last.rules);
        }
        let kept = candidates.kept_by(&rules);
        let mut unwanted = BTreeSet::new();
        let mut spared = BTreeMap::new();
        for entry in candidates.droppable().filter(|entry| !kept.contains(&entry.id)) {
            if self.is_labelled_by_hand(entry) {
                spared
                    .insert(entry.id, "it was labelled by hand; `label --undo` releases it".into());
            } else if let Some(reason) = reasons.remove(&entry.id) {
                spared.insert(entry.id, format!("{reason}; `--force` drops it"));
            } else {
                unwanted.insert(entry.id);
            }
        }
        Ok(Plan { unwanted, spared, lineage })
    }

    /// Format 2 has no mark for that, but its manifest still has the label that the save gave.
    fn is_labelled_by_hand(&self, entry: &Entry) -> bool {
        let has_label_of_save = || {
            let manifest = committed_manifest(&self.storage, entry);
            manifest.is_ok_and(|manifest| manifest.label == entry.label)
        };
        let may_lack_mark = entry.label.is_some() && entry.ancestry.is_none();
        entry.labelled_by_hand || (may_lack_mark && !has_label_of_save())
    }

    /// Reads every byte of the checkpoints for whose sake the others go.
    fn verify_kept(&self, history: &History, plan: &Plan, verifier: &mut Verifier) -> Result<()> {
        let Some((head, older)) = history.retained.split_last() else { return Ok(()) };
        // The head goes first, since a running writer will soon have replaced it.
        require_sound(verifier, head, "roll back to a sound checkpoint first")?;
        for entry in older {
            let is_kept =
                !plan.unwanted.contains(&entry.id) && !plan.spared.contains_key(&entry.id);
            if is_kept && !entry.damaged {
                let remedy = "prune by rules that do not keep it, or have `rekindle rollback \
                              --repair` mark it as damaged";
                require_sound(verifier, entry, remedy)?;
            }
        }
        Ok(())
    }

    fn describe(&self, history: &History, plan: &Plan) -> Result<Pruned> {
        let mut entries: Vec<Arc<Entry>> = history.retained.clone();
        entries.retain(|entry| {
            plan.unwanted.contains(&entry.id) || plan.spared.contains_key(&entry.id)
        });
        let described = CheckpointInfo::of_all(&self.storage, &entries, &plan.lineage)?;
        let mut pruned = Pruned { dropped: Vec::new(), spared: Vec::new() };
        for (entry, checkpoint) in entries.iter().zip(described) {
            match plan.spared.get(&entry.id) {
                Some(reason) => pruned.spared.push(Spared { checkpoint, reason: reason.clone() }),
                None => pruned.dropped.push(checkpoint),
            }
        }
        Ok(pruned)
    }
}

/// The checkpoints that only a forced prune drops. `last_rules` are those of the store's last trainer,
/// which also protect checkpoints from before stores recorded any.
fn reasons_to_spare(candidates: &Candidates, last_rules: &[Rule]) -> BTreeMap<Id, String> {
    let mut reasons = BTreeMap::from_iter(candidates.doubted_by_own_rules());
    for id in candidates.not_redone() {
        reasons.insert(id, "it is the newest of some work that the run has not done again".into());
    }
    let mut best = candidates.kept_by_own_rules(|rule| rule.metric().is_some());
    for rule in last_rules.iter().filter(|rule| rule.metric().is_some()) {
        let kept = candidates.kept_by(std::slice::from_ref(rule));
        best.extend(kept.into_iter().map(|id| (id, rule)));
    }
    for (id, rule) in best {
        reasons.insert(id, format!("the run's rule is to {rule}"));
    }
    reasons
}

/// Appends the record that drops what is still unwanted. `checked` is what the plan was made for.
fn drop_unwanted(log: &mut Log, checked: &History, plan: &Plan) -> Result<Vec<Id>> {
    append_drops(log, |history| {
        // A takeover may have been a rollback, after which other checkpoints count.
        if history.last.epoch != checked.last.epoch
            && let Some(&unwanted) = plan.unwanted.first()
        {
            return Err(expired(unwanted));
        }
        // New commits, pins and labels can only spare a checkpoint: what was verified stays.
        let mut dropped = Vec::new();
        for entry in &history.retained {
            if !entry.pinned && !entry.labelled_by_hand && plan.unwanted.contains(&entry.id) {
                dropped.push(entry.id);
            }
        }
        dropped.sort();
        Ok(dropped)
    })
}
