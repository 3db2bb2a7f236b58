//! Decides, before any live value changes, whether a checkpoint fits and what goes where.

mod matcher;
mod outline;
mod target;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use candle_core::Device;
use matcher::Matcher;
pub use outline::{Outline, StoredComponent, StoredTensor};
use rekindle_device::Identity;
pub use target::{Cut, Target};

use super::{Live, Restore, is_within};
use crate::{
    Error, Integrity, Metrics, RestoreOptions, RestoreReport, Restored, Result, Role, Stateful,
    integrity::DirtyScope, restored::Handback,
};
use crate::{InputRecords, Inputs};

/// A variable tensor, which is made only once the restore goes ahead.
#[derive(Debug)]
struct Allocation {
    /// The component that is handed the tensor.
    live_component: String,
    /// The stored component that it is read from. The two differ under `weights_from`.
    component: String,
    name: String,
    stored: StoredTensor,
    device: Device,
}

/// A restore that has been checked: [`begin`](Self::begin), fill the targets, and
/// [`finish`](Self::finish).
#[derive(Debug, Default)]
pub struct Plan {
    report: RestoreReport,
    targets: Vec<Target>,
    allocations: Vec<Allocation>,
    handbacks: BTreeMap<String, Handback>,
    /// Each guard, and how much of what it guards is to be written.
    guards: Vec<(Integrity, DirtyScope)>,
    /// The files that have to stay as they were recorded.
    expected_inputs: Vec<(Arc<dyn Inputs>, InputRecords)>,
    metrics: Vec<Metrics>,
    /// `None` if the state has no step.
    step_before: Option<u64>,
    /// The checkpoint's id and step, unless only its weights are restored.
    source: Option<(String, u64)>,
}

impl Plan {
    /// Matches a checkpoint to a live state.
    ///
    /// # Errors
    ///
    /// [`Error::Mismatch`], with every difference between the two that `options` does not allow.
    pub fn new(live: &Live, stored: &Outline, options: &RestoreOptions) -> Result<Self> {
        let mut matcher = Matcher::new(options, stored);
        let incomplete = matcher.match_components(live);
        let mut plan = matcher.into_plan()?;
        let tensors = plan.target_identities();
        let handed_back = plan.handed_back_names();
        for (path, guard) in &live.guards {
            let is_guarded = |name: &&str| path.is_empty() || is_within(name, path, '/');
            let written = DirtyScope {
                is_everything: !incomplete.iter().any(is_guarded),
                tensors: tensors.clone(),
                handed_back: handed_back.clone(),
            };
            plan.guards.push((guard.clone(), written));
        }
        plan.metrics = live.metrics.iter().map(|(_, metrics)| metrics.clone()).collect();
        plan.step_before = live.step;
        plan.source = stored.saved_as.clone().filter(|_| options.weights_from.is_none());
        Ok(plan)
    }

    pub fn report(&self) -> &RestoreReport {
        &self.report
    }

    /// The live tensors of fixed shape that will be filled.
    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    pub fn target_identities(&self) -> HashSet<Identity> {
        self.targets.iter().map(|target| rekindle_device::identity(&target.tensor)).collect()
    }

    /// Checks that the state will be usable after this restore.
    ///
    /// # Errors
    ///
    /// [`Error::Unusable`] if an earlier failure has touched something that this restore leaves
    /// alone.
    pub fn check_usable_afterwards(&self) -> Result<()> {
        for (guard, written) in &self.guards {
            if !guard.would_be_cleared_by(written) {
                return Err(Error::Unusable);
            }
        }
        Ok(())
    }

    /// Reports these values and tensors as reassigned, unless the restore is not about them.
    pub fn reassign(&mut self, names: impl IntoIterator<Item = String>, options: &RestoreOptions) {
        for name in names {
            let is_restored = match &options.weights_from {
                Some(source) => component_of(&name) == source,
                None => true,
            };
            if is_restored {
                self.report.reassigned.push(name);
            }
        }
    }

    /// Whether it restores one rank's part of an update that is under way, such as a sum of gradients.
    /// That is a trainable variable tensor in a private component of `live`.
    pub fn has_private_pending_update(&self, live: &Live) -> bool {
        self.allocations.iter().any(|allocation| {
            let component = live.components.get(&allocation.live_component);
            allocation.stored.role == Role::Trainable
                && component.is_some_and(|live| live.is_private)
        })
    }

    /// The component and name of each stored tensor that will be read, and which part of it.
    pub fn sources(&self) -> impl Iterator<Item = ((&str, &str), Option<&Cut>)> {
        let fixed = self.targets.iter().map(|target| {
            let source = (target.component.as_str(), target.name.as_str());
            (source, target.cut.as_ref())
        });
        // A variable tensor cannot be sliced, so it is read whole.
        let variable = self.allocations.iter().map(|allocation| {
            let source = (allocation.component.as_str(), allocation.name.as_str());
            (source, None)
        });
        fixed.chain(variable)
    }

    /// Makes the variable tensors, marks the state unusable, and returns the tensors to fill.
    ///
    /// # Errors
    ///
    /// If a variable tensor cannot be allocated, or a device fails. Nothing is marked then.
    pub fn begin(&mut self) -> Result<Vec<Target>> {
        for allocation in self.allocations.drain(..) {
            let Allocation { live_component, component, name, stored, device } = allocation;
            let tensor = rekindle_device::allocate(stored.dtype, &stored.shape, &device)?;
            let handback = self.handbacks.entry(live_component).or_default();
            handback.tensors.insert(name.clone(), tensor.clone());
            self.targets.push(Target { component, name, tensor, cut: None });
        }
        // Work that is still queued on a GPU must not run after the restore has written.
        rekindle_device::synchronize(self.targets.iter().map(|target| &target.tensor))?;
        for (guard, written) in &self.guards {
            // Values and variable tensors stay as they are until `finish`.
            let in_place = DirtyScope { tensors: written.tensors.clone(), ..DirtyScope::default() };
            guard.mark(&in_place);
        }
        Ok(std::mem::take(&mut self.targets))
    }

    /// Hands back the values and variable tensors, clears the marks, and tells the metrics.
    ///
    /// # Errors
    ///
    /// The error of [`Stateful::restore`], or [`Error::Unusable`] if an earlier failure has touched
    /// something that this restore left alone.
    pub fn finish(self, state: &mut (impl Stateful + ?Sized)) -> Result<RestoreReport> {
        for (guard, written) in &self.guards {
            guard.mark(written);
        }
        state.restore(&Restored { components: &self.handbacks, path: String::new() })?;
        for (guard, written) in &self.guards {
            guard.clear(written);
        }
        // Only now, since a guard may be listed twice and be cleared by its later entry.
        for (guard, _) in &self.guards {
            guard.check()?;
        }
        for (inputs, stored) in &self.expected_inputs {
            inputs.expect(stored);
        }
        if let Some(step_before) = self.step_before {
            self.tell_metrics(step_before, state.current_step()?);
        }
        Ok(self.report)
    }

    fn tell_metrics(&self, step_before: u64, step: u64) {
        let source = self.source.as_ref().filter(|(_, saved_step)| *saved_step == step);
        if source.is_none() && step == step_before {
            return;
        }
        let restore = Restore { checkpoint: source.map(|(id, _)| id.clone()), step };
        for metrics in &self.metrics {
            metrics.note_restore(step_before, &restore);
        }
    }

    /// The values, and the variable tensors, that the checkpoint supplies.
    fn handed_back_names(&self) -> HashSet<String> {
        let mut names = HashSet::new();
        for name in &self.report.applied {
            if !is_tensor_name(name) {
                names.insert(name.clone());
            }
        }
        for allocation in &self.allocations {
            names.insert(format!("{}:{}", allocation.live_component, allocation.name));
        }
        names
    }
}

/// A report names a tensor `component:tensor`, and a value by its component alone.
fn is_tensor_name(name: &str) -> bool {
    name.contains(':')
}

/// The component in a name of a report.
fn component_of(name: &str) -> &str {
    match name.split_once(':') {
        Some((component, _)) => component,
        None => name,
    }
}
