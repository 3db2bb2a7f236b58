//! Decides, before any live value changes, whether a checkpoint fits and what goes where.

mod matcher;

use std::{collections::BTreeMap, ops::Range};

use candle_core::{DType, Device, Tensor};
use matcher::Matcher;

use super::{Live, is_within, memory};
use crate::{
    Integrity, Placement, RestoreOptions, RestoreReport, Restored, Result, Role, Stateful,
    integrity::Doubt, json::Json, restored::Handback,
};

/// A checkpoint without its bytes.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    pub components: BTreeMap<String, StoredComponent>,
    /// Whether it was imported with only part of a state. The program supplies the rest.
    pub partial: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StoredComponent {
    pub kind: Option<String>,
    pub settings: Option<Json>,
    pub value: Option<Json>,
    pub tensors: BTreeMap<String, StoredTensor>,
}

#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub role: Role,
    /// Equal for two tensors that hold the same bytes.
    pub content: u128,
}

/// A live tensor, and the stored one that it is to be filled from.
#[derive(Clone, Debug)]
pub struct Target {
    pub component: String,
    pub name: String,
    pub tensor: Tensor,
    /// `None` if the live tensor is the whole.
    pub cut: Option<Cut>,
}

/// A range along one dimension.
#[derive(Clone, Debug)]
pub struct Cut {
    pub dim: usize,
    pub range: Range<usize>,
}

impl Cut {
    /// For a live tensor of these dimensions.
    pub fn of(placement: Placement, dims: &[usize]) -> Option<Self> {
        let Placement::Sliced { dim, start, .. } = placement else { return None };
        Some(Self { dim, range: start..start.checked_add(*dims.get(dim)?)? })
    }
}

/// A variable tensor, which is made only once the restore goes ahead.
#[derive(Debug)]
struct Unmade {
    live_component: String,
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
    unmade: Vec<Unmade>,
    handbacks: BTreeMap<String, Handback>,
    /// Each guard, and how much of what it guards is to be written.
    guards: Vec<(Integrity, Doubt)>,
}

impl Plan {
    /// Fails with every difference between the two sides that `options` does not allow.
    pub fn new(live: &Live, stored: &Outline, options: &RestoreOptions) -> Result<Self> {
        let mut matcher = Matcher::new(options, stored);
        let incomplete = matcher.components(live);
        let mut plan = matcher.conclude()?;
        for (path, guard) in &live.guards {
            let whole =
                !incomplete.iter().any(|name| path.is_empty() || is_within(name, path, '/'));
            let written =
                if whole { Doubt::Everything } else { Doubt::Only(plan.report.applied.clone()) };
            plan.guards.push((guard.clone(), written));
        }
        Ok(plan)
    }

    pub fn report(&self) -> &RestoreReport {
        &self.report
    }

    /// Reports these values and tensors as reassigned, unless the restore is not about them.
    pub fn reassign(&mut self, names: impl IntoIterator<Item = String>, options: &RestoreOptions) {
        let source = options.weights_from.as_deref();
        let is_wanted = |name: &String| source.is_none() || name.split(':').next() == source;
        self.report.reassigned.extend(names.into_iter().filter(is_wanted));
    }

    /// The component and name of each stored tensor that will be read, and which part of it.
    pub fn sources(&self) -> impl Iterator<Item = ((&str, &str), Option<&Cut>)> {
        let fixed = self.targets.iter().map(|t| ((&*t.component, &*t.name), t.cut.as_ref()));
        fixed.chain(self.unmade.iter().map(|unmade| ((&*unmade.component, &*unmade.name), None)))
    }

    /// Makes the variable tensors, marks the state unusable, and returns the tensors to fill.
    pub fn begin(&mut self) -> Result<Vec<Target>> {
        for Unmade { live_component, component, name, stored, device } in self.unmade.drain(..) {
            let tensor = memory::allocate(stored.dtype, &stored.shape, &device)?;
            let handback = self.handbacks.entry(live_component).or_default();
            handback.tensors.insert(name.clone(), tensor.clone());
            self.targets.push(Target { component, name, tensor, cut: None });
        }
        memory::synchronize(self.targets.iter().map(|target| &target.tensor))?;
        self.guards.iter().for_each(|(guard, written)| guard.mark(written));
        Ok(std::mem::take(&mut self.targets))
    }

    /// Hands back the values and variable tensors, and clears the marks.
    pub fn finish(self, state: &mut (impl Stateful + ?Sized)) -> Result<RestoreReport> {
        state.restore(&Restored { components: &self.handbacks, path: String::new() })?;
        self.guards.iter().for_each(|(guard, written)| guard.clear(written));
        self.guards.iter().try_for_each(|(guard, _)| guard.check())?;
        Ok(self.report)
    }
}
