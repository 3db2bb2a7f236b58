//! A restore in its two halves: all the checks, and then all the writes.

use std::collections::{BTreeSet, HashSet};

use candle_core::Device;
use rekindle_device::{Identity, overlap};
use rekindle_runtime::{Rank, warn};
use rekindle_state::{
    Difference, RestoreOptions, RestoreReport, Stateful,
    raw::{Live, Plan, Target},
};

use super::{Stored, outline::outline};
use crate::{
    Error, Result,
    base::{
        gate::{CloseOnDrop, Gate},
        progress::Meter,
        threads::Task,
    },
};

/// A checkpoint that fits one rank's live state.
pub struct RestorePlan {
    /// With only what that rank sees.
    pub stored: Stored,
    plan: Plan,
}

impl RestorePlan {
    /// Checks all that can be checked before a live value changes. A difference that the caller
    /// has found is listed with the rest.
    pub fn new(
        whole: &Stored,
        rank: Rank,
        live: &Live,
        options: &RestoreOptions,
        known: Option<Difference>,
    ) -> Result<Self> {
        let stored_ranks = whole.manifest.world_size;
        let mut stored = whole.clone();
        if stored_ranks > 1 {
            stored.manifest = whole.manifest.seen_by(rank.index() % stored_ranks).into();
        }
        let plan = Plan::new(live, &outline(&stored.manifest), options).map_err(Error::from);
        if let Some(known) = known {
            let mut differences = vec![known];
            if let Err(error) = &plan {
                differences.extend_from_slice(error.differences());
            }
            return Err(Error::mismatch(differences));
        }
        let mut plan = plan?;
        stored.check_files_of(plan.sources())?;
        check_overlaps(&stored, plan.targets())?;
        if stored_ranks != rank.world_size() {
            if plan.has_private_pending_update(live) {
                return Err(ranks_changed_in_mid_accumulation(stored_ranks, rank.world_size()));
            }
            let mut private = BTreeSet::from_iter(whole.manifest.private_names());
            private.extend(live.private_names());
            plan.reassign(private, options);
        }
        Ok(Self { stored, plan })
    }

    /// The live tensors that are going to be overwritten.
    pub fn target_identities(&self) -> HashSet<Identity> {
        self.plan.target_identities()
    }

    /// Fails if an earlier failure has touched something that this restore leaves alone.
    pub fn check_usable_afterwards(&self) -> Result<()> {
        Ok(self.plan.check_usable_afterwards()?)
    }

    /// Reads and checks all that [`fill`](Self::fill) would, and changes nothing.
    pub async fn verify(&self) -> Result<()> {
        let stored = self.stored.clone();
        let mut parts = Vec::new();
        for ((component, name), cut) in self.plan.sources() {
            parts.push((component.to_owned(), name.to_owned(), cut.cloned()));
        }
        let task = Task::spawn(move || {
            let parts =
                parts.iter().map(|(component, name, cut)| ((&**component, &**name), cut.as_ref()));
            stored.check_bytes(parts)
        });
        task.await
    }

    /// [`fill`](Self::fill), and then [`finish`](Self::finish).
    pub async fn execute(mut self, state: &mut (impl Stateful + ?Sized)) -> Result<RestoreReport> {
        self.fill().await?;
        self.finish(state)
    }

    /// Streams the tensors in. If the future is dropped, the writes stop.
    pub async fn fill(&mut self) -> Result<()> {
        let stored = self.stored.clone();
        let targets = self.plan.begin()?;
        let size = targets.iter().map(|target| rekindle_device::size(&target.tensor) as u64).sum();
        let gate = Gate::default();
        let _close = CloseOnDrop(gate.clone());
        let task = Task::spawn(move || {
            let meter = stored.storage.read_meter(size);
            stored.fill(&targets, &gate, &meter)
        });
        task.await
    }

    /// Hands the state its values, once its tensors are filled.
    pub fn finish(self, state: &mut (impl Stateful + ?Sized)) -> Result<RestoreReport> {
        let report = self.plan.finish(state)?;
        if let [first, rest @ ..] = &report.reassigned[..] {
            let ranks = self.stored.manifest.world_size;
            warn(format_args!(
                "the checkpoint is from {ranks} ranks, so `{first}` and {} more private to a rank \
                 could not be resharded; rank r has got those of rank r % {ranks}",
                rest.len()
            ));
        }
        Ok(report)
    }
}

/// Each rank holds the gradients of its own batches until the update. With other ranks, some of those
/// would be lost and others counted twice.
fn ranks_changed_in_mid_accumulation(stored_ranks: usize, live_ranks: usize) -> Error {
    let message = format_args!(
        "the checkpoint was saved by {stored_ranks} ranks in mid-accumulation, and this job has \
         {live_ranks}, so nothing was changed; end that update with {stored_ranks} ranks, go back to a \
         checkpoint between two updates with `rekindle rollback`, or restore only the weights"
    );
    let stored = format_args!("{stored_ranks}, in mid-accumulation");
    Error::mismatch(vec![Difference::new("ranks", stored, live_ranks)]).with_message(message)
}

/// Views that share memory can only be restored if the checkpoint agrees on what they share.
fn check_overlaps(stored: &Stored, targets: &[Target]) -> Result<()> {
    let views = Vec::from_iter(targets.iter().map(|target| &target.tensor));
    let name = |index: usize| format!("{}:{}", targets[index].component, targets[index].name);
    let mut differences = Vec::new();
    for group in overlap::overlapping(&views) {
        let read = |member: usize| {
            let target = &targets[group[member]];
            let tensor = rekindle_device::allocate(
                target.tensor.dtype(),
                target.tensor.dims(),
                &Device::Cpu,
            )?;
            let copy = Target { tensor: tensor.clone(), ..target.clone() };
            stored.fill(&[copy], &Gate::default(), &Meter::silent())?;
            Result::<_>::Ok(tensor)
        };
        let members = Vec::from_iter(group.iter().map(|&index| views[index]));
        if let Some(member) = overlap::first_conflict(&members, read)? {
            let names = Vec::from_iter(group.iter().map(|&index| name(index))).join(", ");
            let live = format_args!("views that overlap ({names})");
            differences.push(Difference::new(name(group[member]), "conflicting values", live));
        }
    }
    if differences.is_empty() { Ok(()) } else { Err(Error::mismatch(differences)) }
}
