//! Compares the two sides, name by name.

use std::collections::{BTreeSet, HashMap, HashSet, hash_map::Entry};

use candle_core::{DType, Device, Tensor};

use super::{Cut, Outline, Plan, StoredComponent, Target, Unmade};
use crate::{
    Difference, Error, MODEL, RestoreOptions, RestoreReport, Result, Role,
    raw::{Live, LiveComponent, is_within, memory, settings, whole_dims},
    restored::Handback,
};

pub struct Matcher<'a> {
    options: &'a RestoreOptions,
    stored: &'a Outline,
    plan: Plan,
    setting_differences: Vec<Difference>,
    tensor_differences: Vec<Difference>,
    unmatched_allowances: BTreeSet<&'a str>,
    /// The name and content that each live tensor gets, so that tied names agree.
    filled: HashMap<memory::Identity, (String, u128)>,
}

impl<'a> Matcher<'a> {
    pub fn new(options: &'a RestoreOptions, stored: &'a Outline) -> Self {
        Self {
            options,
            stored,
            plan: Plan::default(),
            setting_differences: Vec::new(),
            tensor_differences: Vec::new(),
            unmatched_allowances: options.may_change.iter().map(String::as_str).collect(),
            filled: HashMap::new(),
        }
    }

    /// Returns the names of the live components that will not be restored whole.
    pub fn components<'l>(&mut self, live: &'l Live) -> Vec<&'l str> {
        let stored = &self.stored.components;
        let weights_from = self.options.weights_from.as_deref();
        let mut incomplete = Vec::new();
        for (name, component) in &live.components {
            self.plan.handbacks.insert(name.clone(), unchanged(component));
            let missing_before = self.plan.report.missing.len();
            if self.stored.partial {
                let own = component.settings.as_ref();
                settings::walk(name, own, own, &mut |name, _| {
                    self.unmatched_allowances.remove(name);
                });
            }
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
        let is_partial = self.stored.partial;
        if live.kind != stored.kind && !(is_partial && stored.kind.is_none()) {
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
        let walk = if is_partial { settings::walk_imported } else { settings::walk };
        walk(name, stored.settings.as_ref(), live.settings.as_ref(), &mut |name, found| {
            // An allowance may name a field of a setting that one side lacks as a whole.
            self.unmatched_allowances.retain(|allowed| {
                *allowed != name && !(found.is_some() && is_within(allowed, name, '.'))
            });
            if self.options.may_change.iter().any(|allowed| is_within(name, allowed, '.')) {
                self.plan.report.changed.extend(found);
            } else {
                self.setting_differences.extend(found);
            }
        });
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
        // Other tools keep a tied tensor under one of its names.
        let supplied: HashSet<_> = (live.tensors.iter())
            .filter(|(name, _)| self.stored.partial && stored.tensors.contains_key(*name))
            .map(|(_, entry)| memory::identity(&entry.tensor))
            .collect();
        for (tensor_name, entry) in &live.tensors {
            if stored.tensors.contains_key(tensor_name)
                || supplied.contains(&memory::identity(&entry.tensor))
            {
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
                // Such as BatchNorm's `num_batches_tracked`, which candle does without.
                (None, None) if self.stored.partial && stored.role == Role::Buffer => {
                    self.plan.report.unused.push(full_name);
                    continue;
                }
                (None, None) => {
                    self.unused(full_name, &stored_layout(), "no such tensor");
                    continue;
                }
                (None, Some(device)) => self.plan.unmade.push(unmade(device)),
                (Some(entry), _) => {
                    let (dtype, dims) =
                        (entry.tensor.dtype(), whole_dims(entry.placement(), entry.tensor.dims()));
                    if dtype != stored.dtype || (!entry.variable && dims != stored.shape) {
                        let difference =
                            Difference::new(&full_name, stored_layout(), layout(dtype, &dims));
                        self.tensor_differences.push(difference);
                    } else if entry.variable {
                        self.plan.unmade.push(unmade(entry.tensor.device()));
                    } else if self.is_first_name(&entry.tensor, &full_name, stored.content) {
                        let (component, name) = (source.to_owned(), tensor_name.clone());
                        self.plan.targets.push(Target {
                            component,
                            name,
                            tensor: entry.tensor.clone(),
                            cut: Cut::of(entry.placement(), entry.tensor.dims()),
                        });
                    }
                }
            }
            self.plan.report.applied.push(full_name);
        }
    }

    /// A tied tensor is filled once, and only if all its names bring the same content.
    fn is_first_name(&mut self, tensor: &Tensor, name: &str, content: u128) -> bool {
        // Empty slices hold nothing to disagree on, and may all share one address.
        if tensor.elem_count() == 0 {
            return true;
        }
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
        let component = name.split(':').next();
        let weights = self.options.weights_from.as_deref().unwrap_or(MODEL);
        if !self.stored.partial || [Some(MODEL), Some(weights)].contains(&component) {
            self.one_sided(&name, stored, live);
        }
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

    pub fn conclude(self) -> Result<Plan> {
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
