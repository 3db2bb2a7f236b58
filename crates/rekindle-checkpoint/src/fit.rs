//! A restore in its two halves: all the checks, and then all the writes.

use std::collections::BTreeSet;

use rekindle_runtime::Rank;
use rekindle_state::{
    Difference, RestoreOptions, RestoreReport, Stateful,
    raw::{Live, Plan, memory},
};

use crate::{
    Error, Result,
    load::{CloseOnDrop, Gate, Stored},
    threads::Task,
};

/// A checkpoint that fits one rank's live state.
pub struct Fit {
    /// With only what that rank sees.
    pub stored: Stored,
    plan: Plan,
}

impl Fit {
    /// Checks all that can be checked before a live value changes. A difference that the caller
    /// has found is listed with the rest.
    pub fn new(
        whole: &Stored,
        rank: Rank,
        live: &Live,
        options: &RestoreOptions,
        known: Option<Difference>,
    ) -> Result<Self> {
        let (mut stored, ranks) = (whole.clone(), whole.manifest.world_size);
        if ranks > 1 {
            stored.manifest = whole.manifest.seen_by(rank.index() % ranks).into();
        }
        let plan = Plan::new(live, &stored.manifest.outline(), options).map_err(Error::from);
        if let Some(known) = known {
            let others = plan.as_ref().err().map_or(&[][..], Error::differences);
            return Err(Error::mismatch([&[known], others].concat()));
        }
        let mut plan = plan?;
        stored.check_files_of(plan.sources())?;
        if ranks != rank.world_size() {
            let private = whole.manifest.private_names().chain(live.private_names());
            plan.reassign(BTreeSet::from_iter(private), options);
        }
        Ok(Self { stored, plan })
    }

    pub async fn carry_out(self, state: &mut (impl Stateful + ?Sized)) -> Result<RestoreReport> {
        let Self { stored, mut plan } = self;
        let (ranks, targets, gate) = (stored.manifest.world_size, plan.begin()?, Gate::default());
        let _close = CloseOnDrop(gate.clone());
        let size = targets.iter().map(|target| memory::size(&target.tensor) as u64).sum();
        Task::spawn(move || stored.fill(&targets, &gate, &stored.storage.meter(false, size)))
            .await?;
        let report = plan.finish(state)?;
        if let [first, rest @ ..] = &report.reassigned[..] {
            tracing::warn!(
                "the checkpoint is from {ranks} ranks, so `{first}` and {} more private to a rank \
                 could not be resharded; rank r has got those of rank r % {ranks}",
                rest.len()
            );
        }
        Ok(report)
    }
}
