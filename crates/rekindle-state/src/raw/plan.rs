//! Decides, before any live value changes, whether a checkpoint fits and what goes where.

use std::collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry};

use candle_core::{DType, Device, Tensor};

use super::{Live, LiveComponent, is_within, memory, settings};
use crate::{
    Difference, Error, Integrity, MODEL, RestoreOptions, RestoreReport, Restored, Result, Stateful,
    integrity::Doubt, json::Json, restored::Handback,
};

/// A checkpoint without its bytes.
pub type Outline = BTreeMap<String, StoredComponent>;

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
    /// Equal for two tensors that hold the same bytes.
    pub content: u128,
}

/// A live tensor, and the stored one that it is to be filled from.
#[derive(Clone, Debug)]
pub struct Target {
    pub component: String,
    pub name: String,
    pub tensor: Tensor,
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
        let mut matcher = Matcher {
            options,
            plan: Self::default(),
            setting_differences: Vec::new(),
            tensor_differences: Vec::new(),
            unmatched_allowances: options.may_change.iter().map(String::as_str).collect(),
            filled: HashMap::new(),
        };
        let incomplete = matcher.components(live, stored);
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

    /// The component and name of each stored tensor that will be read.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        let fixed = self.targets.iter().map(|target| (&*target.component, &*target.name));
        fixed.chain(self.unmade.iter().map(|unmade| (&*unmade.component, &*unmade.name)))
    }

    /// Makes the variable tensors, marks the state unusable, and returns the tensors to fill.
    pub fn begin(&mut self) -> Result<Vec<Target>> {
        for Unmade { live_component, component, name, stored, device } in self.unmade.drain(..) {
            let tensor = memory::allocate(stored.dtype, &stored.shape, &device)?;
            let handback = self.handbacks.entry(live_component).or_default();
            handback.tensors.insert(name.clone(), tensor.clone());
            self.targets.push(Target { component, name, tensor });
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

struct Matcher<'a> {
    options: &'a RestoreOptions,
    plan: Plan,
    setting_differences: Vec<Difference>,
    tensor_differences: Vec<Difference>,
    unmatched_allowances: BTreeSet<&'a str>,
    /// The name and content that each live tensor gets, so that tied names agree.
    filled: HashMap<memory::Identity, (String, u128)>,
}

impl Matcher<'_> {
    /// Returns the names of the live components that will not be restored whole.
    fn components<'l>(&mut self, live: &'l Live, stored: &Outline) -> Vec<&'l str> {
        let weights_from = self.options.weights_from.as_deref();
        let mut incomplete = Vec::new();
        for (name, component) in &live.components {
            self.plan.handbacks.insert(name.clone(), unchanged(component));
            let missing_before = self.plan.report.missing.len();
            let source = weights_from.unwrap_or(name);
            let left_alone = weights_from.is_some() && name != MODEL;
            match stored.get(source) {
                _ if left_alone => {}
                None => self.missing(source.to_owned(), "no such component", "one"),
                Some(stored) => {
                    if weights_from.is_none() {
                        self.description(name, component, stored);
                    }
                    self.tensors(name, component, source, stored);
                }
            }
            if left_alone || self.plan.report.missing.len() > missing_before {
                incomplete.push(name.as_str());
            }
        }
        if weights_from.is_none() {
            for name in stored.keys().filter(|name| !live.components.contains_key(*name)) {
                self.unused(name.clone(), "this component", "none");
            }
        }
        incomplete
    }

    fn description(&mut self, name: &str, live: &LiveComponent, stored: &StoredComponent) {
        if live.kind != stored.kind {
            let show = |kind: &Option<String>| {
                kind.as_ref().map_or("no kind".into(), |k| format!("kind `{k}`"))
            };
            self.setting_differences.push(Difference::new(
                name,
                show(&stored.kind),
                show(&live.kind),
            ));
            return;
        }
        settings::walk(
            name,
            stored.settings.as_ref(),
            live.settings.as_ref(),
            &mut |name, found| {
                // An allowance may name a field of a setting that one side lacks as a whole.
                self.unmatched_allowances.retain(|allowed| {
                    *allowed != name && !(found.is_some() && is_within(allowed, name, '.'))
                });
                if self.options.may_change.iter().any(|allowed| is_within(name, allowed, '.')) {
                    self.plan.report.changed.extend(found);
                } else {
                    self.setting_differences.extend(found);
                }
            },
        );
        match (&stored.value, &live.value) {
            (Some(stored), Some(live)) => match (live.check)(stored) {
                Ok(()) => {
                    self.handback(name).value = Some(stored.clone());
                    self.plan.report.applied.push(name.to_owned());
                }
                Err(error) => {
                    let live = format!("a type that cannot read it ({error})");
                    self.setting_differences.push(Difference::new(name, stored, live));
                }
            },
            (None, Some(_)) => self.missing(name.to_owned(), "no value", "one"),
            (Some(_), None) => self.unused(name.to_owned(), "a value", "none"),
            (None, None) => {}
        }
    }

    fn tensors(
        &mut self,
        name: &str,
        live: &LiveComponent,
        source: &str,
        stored: &StoredComponent,
    ) {
        for (tensor_name, entry) in &live.tensors {
            if stored.tensors.contains_key(tensor_name) {
                continue;
            } else if entry.variable && live.variable_names.is_some() {
                self.handback(name).tensors.remove(tensor_name);
            } else {
                let found = layout(entry.tensor.dtype(), entry.tensor.dims());
                self.missing(format!("{name}:{tensor_name}"), "no such tensor", &found);
            }
        }
        for (tensor_name, stored) in &stored.tensors {
            let full_name = format!("{name}:{tensor_name}");
            let stored_layout = || layout(stored.dtype, &stored.shape);
            let unmade = |device: &Device| Unmade {
                live_component: name.to_owned(),
                component: source.to_owned(),
                name: tensor_name.clone(),
                stored: stored.clone(),
                device: device.clone(),
            };
            match (live.tensors.get(tensor_name), &live.variable_names) {
                (None, None) => {
                    self.unused(full_name, &stored_layout(), "no such tensor");
                    continue;
                }
                (None, Some(device)) => self.plan.unmade.push(unmade(device)),
                (Some(entry), _) => {
                    let (dtype, dims) = (entry.tensor.dtype(), entry.tensor.dims());
                    if dtype != stored.dtype || (!entry.variable && dims != stored.shape) {
                        let difference =
                            Difference::new(&full_name, stored_layout(), layout(dtype, dims));
                        self.tensor_differences.push(difference);
                    } else if entry.variable {
                        self.plan.unmade.push(unmade(entry.tensor.device()));
                    } else if self.is_first_name(&entry.tensor, &full_name, stored.content) {
                        let (component, name) = (source.to_owned(), tensor_name.clone());
                        self.plan.targets.push(Target {
                            component,
                            name,
                            tensor: entry.tensor.clone(),
                        });
                    }
                }
            }
            self.plan.report.applied.push(full_name);
        }
    }

    /// A tied tensor is filled once, and only if all its names bring the same content.
    fn is_first_name(&mut self, tensor: &Tensor, name: &str, content: u128) -> bool {
        match self.filled.entry(memory::identity(tensor)) {
            Entry::Vacant(slot) => {
                slot.insert((name.to_owned(), content));
                true
            }
            Entry::Occupied(slot) => {
                let (first, first_content) = slot.get();
                if *first_content != content {
                    let stored = format!("other values than for {first}");
                    self.tensor_differences.push(Difference::new(name, stored, "the two tied"));
                }
                false
            }
        }
    }

    fn missing(&mut self, name: String, stored: &str, live: &str) {
        self.one_sided(&name, stored, live);
        self.plan.report.missing.push(name);
    }

    fn unused(&mut self, name: String, stored: &str, live: &str) {
        self.one_sided(&name, stored, live);
        self.plan.report.unused.push(name);
    }

    fn one_sided(&mut self, name: &str, stored: &str, live: &str) {
        if !self.options.partial {
            let is_tensor = name.contains(':');
            let list = if is_tensor {
                &mut self.tensor_differences
            } else {
                &mut self.setting_differences
            };
            list.push(Difference::new(name, stored, live));
        }
    }

    fn handback(&mut self, component: &str) -> &mut Handback {
        self.plan.handbacks.entry(component.to_owned()).or_default()
    }

    fn conclude(self) -> Result<Plan> {
        let mut differences = self.setting_differences;
        let misspelt = |name| Difference::new(name, "no such setting", "it in `allow_change`");
        differences.extend(self.unmatched_allowances.into_iter().map(misspelt));
        differences.extend(self.tensor_differences);
        let RestoreReport { applied, missing, unused, .. } = &self.plan.report;
        let selective = self.options.partial || self.options.weights_from.is_some();
        if differences.is_empty() && selective && applied.is_empty() {
            let first =
                |names: &[String]| names.first().map_or("nothing".into(), |n| format!("`{n}`"));
            differences.push(Difference::new("no name in common", first(unused), first(missing)));
        }
        if differences.is_empty() { Ok(self.plan) } else { Err(Error::Mismatch(differences)) }
    }
}

/// What a component gets back if the restore leaves it alone.
fn unchanged(live: &LiveComponent) -> Handback {
    let variable = live.tensors.iter().filter(|(_, entry)| entry.variable);
    Handback {
        value: live.value.as_ref().map(|value| value.json.clone()),
        tensors: variable.map(|(name, entry)| (name.clone(), entry.tensor.clone())).collect(),
    }
}

fn layout(dtype: DType, dims: &[usize]) -> String {
    format!("{} {dims:?}", dtype.as_str())
}
