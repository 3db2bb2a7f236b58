//! Compares a checkpoint with the live state, name by name.

use std::collections::{BTreeSet, HashMap, HashSet};

use candle_core::{DType, Device, Tensor};
use rekindle_device::{Identity, identity};

use super::{
    Allocation, Cut, Outline, Plan, StoredComponent, StoredTensor, Target, component_of,
    is_tensor_name,
};
use crate::{
    Difference, Error, MODEL, RestoreOptions, Result, Role,
    json::Json,
    raw::{Live, LiveComponent, is_within, settings},
    restored::Handback,
};

pub struct Matcher<'a> {
    options: &'a RestoreOptions,
    stored: &'a Outline,
    live_components: Vec<String>,
    plan: Plan,
    /// Reported before those of tensors, since they usually explain them.
    setting_differences: Vec<Difference>,
    tensor_differences: Vec<Difference>,
    /// The names in `allow_change` that no setting has had so far. Any that remain are misspelt.
    unmatched_allowances: BTreeSet<&'a str>,
    /// The name and content that each live tensor gets, so that tied names agree.
    filled: HashMap<Identity, (String, u128)>,
}

impl<'a> Matcher<'a> {
    pub fn new(options: &'a RestoreOptions, stored: &'a Outline) -> Self {
        Self {
            options,
            stored,
            live_components: Vec::new(),
            plan: Plan::default(),
            setting_differences: Vec::new(),
            tensor_differences: Vec::new(),
            unmatched_allowances: options.may_change.iter().map(String::as_str).collect(),
            filled: HashMap::new(),
        }
    }

    /// Returns the names of the live components that will not be restored whole.
    pub fn match_components<'l>(&mut self, live: &'l Live) -> Vec<&'l str> {
        self.live_components = live.components.keys().cloned().collect();
        let stored = &self.stored.components;
        let weights_from = self.options.weights_from.as_deref();
        let mut incomplete = Vec::new();
        for (name, component) in &live.components {
            self.plan.handbacks.insert(name.clone(), unchanged(component));
            if self.stored.partial {
                self.accept_allowances_of(name, component);
            }
            if weights_from.is_some() && name != MODEL {
                incomplete.push(name.as_str());
                continue;
            }

            let missing_before = self.plan.report.missing.len();
            let source = weights_from.unwrap_or(name);
            match stored.get(source) {
                Some(stored) => {
                    if weights_from.is_none() {
                        self.match_description(name, component, stored);
                    }
                    self.match_live_tensors(name, component, stored);
                    self.match_stored_tensors(name, component, source, stored);
                }
                None => self.report_missing(source.to_owned(), "no such component", "one"),
            }
            if self.plan.report.missing.len() > missing_before {
                incomplete.push(name.as_str());
            }
        }

        if weights_from.is_none() {
            for name in stored.keys() {
                if !live.components.contains_key(name) {
                    self.report_unused(name.clone(), "this component", "none");
                }
            }
        }
        incomplete
    }

    /// An import lacks most settings, so `allow_change` may name any that the program has.
    fn accept_allowances_of(&mut self, name: &str, live: &LiveComponent) {
        // Comparing the settings with themselves lists their names.
        let own = live.settings.as_ref();
        settings::walk(name, own, own, &mut |setting, _| {
            self.unmatched_allowances.remove(setting);
        });
    }

    /// Matches all but the tensors: the kind, the settings and the value.
    fn match_description(&mut self, name: &str, live: &LiveComponent, stored: &StoredComponent) {
        let is_kind_unknown = self.stored.partial && stored.kind.is_none();
        if live.kind != stored.kind && !is_kind_unknown {
            let stored_kind = show_kind(stored.kind.as_deref());
            let live_kind = show_kind(live.kind.as_deref());
            self.setting_differences.push(Difference::new(name, stored_kind, live_kind));
            // The settings and the value of another kind would only add noise.
            return;
        }
        let first_difference = self.setting_differences.len();
        if self.stored.partial {
            self.match_imported_settings(name, live, stored);
        } else {
            self.match_settings(name, stored.settings.as_ref(), live.settings.as_ref());
        }
        self.match_inputs(name, live, stored);

        let is_informative = |difference: &Difference| {
            live.informative.iter().any(|setting| difference.name == format!("{name}.{setting}"))
        };
        if self.setting_differences[first_difference..].iter().all(is_informative) {
            self.setting_differences.truncate(first_difference);
        }
        self.match_value(name, live, stored);
    }

    /// Compares the contents of the files that the component reads.
    fn match_inputs(&mut self, name: &str, live: &LiveComponent, stored: &StoredComponent) {
        let Some(inputs) = &live.inputs else { return };
        let setting_of = |file: &str| format!("{name}.{file}");
        // A file whose size already shows a difference need not be read.
        let known = self.setting_differences.iter().chain(&self.plan.report.changed);
        let known: HashSet<String> = known.map(|difference| difference.name.clone()).collect();
        let mut records = stored.inputs.clone();
        for file in records.keys() {
            self.unmatched_allowances.retain(|allowed| !is_within(allowed, &setting_of(file), '.'));
        }
        records.retain(|file, _| !known.contains(&setting_of(file)));

        for mut difference in inputs.compare(&records) {
            difference.name = setting_of(&difference.name);
            self.report_setting(difference);
        }
        records.retain(|file, _| !self.may_change(&setting_of(file)));
        self.plan.expected_inputs.push((inputs.clone(), records));
    }

    /// Settings from another tool count only if it recorded them.
    fn match_imported_settings(
        &mut self,
        name: &str,
        live: &LiveComponent,
        stored: &StoredComponent,
    ) {
        let Some(stored_settings) = &stored.settings else { return };
        let live_settings = live.settings.as_ref();
        match self.stored.pair_imported {
            Some(pair_imported) => {
                let names: Vec<&str> = self.live_components.iter().map(String::as_str).collect();
                let pairs = pair_imported(name, stored_settings, live_settings, &names);
                for pair in pairs {
                    self.match_settings(&pair.name, Some(pair.stored), pair.live);
                }
            }
            None => self.match_settings(name, Some(stored_settings), live_settings),
        }
    }

    fn match_settings(&mut self, name: &str, stored: Option<&Json>, live: Option<&Json>) {
        settings::walk(name, stored, live, &mut |setting, difference| {
            self.unmatched_allowances.remove(setting);
            let Some(difference) = difference else { return };

            // An allowance may name a field of a setting that one side lacks as a whole.
            self.unmatched_allowances.retain(|allowed| !is_within(allowed, setting, '.'));
            self.report_setting(difference);
        });
    }

    fn report_setting(&mut self, difference: Difference) {
        if self.may_change(&difference.name) {
            self.plan.report.changed.push(difference);
        } else {
            self.setting_differences.push(difference);
        }
    }

    fn may_change(&self, setting: &str) -> bool {
        self.options.may_change.iter().any(|allowed| is_within(setting, allowed, '.'))
    }

    fn match_value(&mut self, name: &str, live: &LiveComponent, stored: &StoredComponent) {
        match (&stored.value, &live.value) {
            (Some(stored), Some(live)) => match (live.check)(stored) {
                Ok(()) => {
                    let handback = self.handback(name);
                    handback.value = Some(stored.clone());
                    handback.is_value_stored = true;
                    self.plan.report.applied.push(name.to_owned());
                }
                Err(error) => {
                    let live = format!("a type that cannot read it ({error})");
                    self.setting_differences.push(Difference::new(name, stored, live));
                }
            },
            (None, Some(_)) => self.report_missing(name.to_owned(), "no value", "one"),
            (Some(_), None) => self.report_unused(name.to_owned(), "a value", "none"),
            (None, None) => {}
        }
    }

    /// Deals with the live tensors that the checkpoint lacks.
    fn match_live_tensors(&mut self, name: &str, live: &LiveComponent, stored: &StoredComponent) {
        // Other tools keep a tied tensor under only one of its names, which supplies the others.
        let mut supplied = HashSet::new();
        if self.stored.partial {
            for (tensor_name, entry) in &live.tensors {
                if stored.tensors.contains_key(tensor_name) {
                    supplied.insert(identity(&entry.tensor));
                }
            }
        }

        for (tensor_name, entry) in &live.tensors {
            if stored.tensors.contains_key(tensor_name)
                || supplied.contains(&identity(&entry.tensor))
            {
                continue;
            }
            if entry.variable && live.variable_names.is_some() {
                // Such tensors come and go, and this one did not exist at the save.
                self.handback(name).tensors.remove(tensor_name);
            } else {
                let layout = show_layout(entry.tensor.dtype(), entry.tensor.dims());
                self.report_missing(format!("{name}:{tensor_name}"), "no such tensor", &layout);
            }
        }
    }

    /// Decides where each tensor of the stored component `source` goes in the live one, `name`.
    fn match_stored_tensors(
        &mut self,
        name: &str,
        live: &LiveComponent,
        source: &str,
        stored: &StoredComponent,
    ) {
        for (tensor_name, stored) in &stored.tensors {
            let full_name = format!("{name}:{tensor_name}");
            let allocation_on = |device: &Device| Allocation {
                live_component: name.to_owned(),
                component: source.to_owned(),
                name: tensor_name.clone(),
                stored: stored.clone(),
                device: device.clone(),
            };

            let Some(entry) = live.tensors.get(tensor_name) else {
                if let Some(device) = &live.variable_names {
                    self.plan.allocations.push(allocation_on(device));
                    self.plan.report.applied.push(full_name);
                } else {
                    self.report_unused_tensor(full_name, stored);
                }
                continue;
            };

            let dtype = entry.tensor.dtype();
            let dims = entry.placement().whole_dims(entry.tensor.dims());
            let shape_fits = entry.variable || dims == stored.shape;
            if dtype != stored.dtype || !shape_fits {
                let stored_layout = show_layout(stored.dtype, &stored.shape);
                let live_layout = show_layout(dtype, &dims);
                self.tensor_differences.push(Difference::new(
                    &full_name,
                    stored_layout,
                    live_layout,
                ));
            } else if entry.variable {
                self.plan.allocations.push(allocation_on(entry.tensor.device()));
            } else if self.claim_tensor(&entry.tensor, &full_name, stored.content) {
                self.plan.targets.push(Target {
                    component: source.to_owned(),
                    name: tensor_name.clone(),
                    tensor: entry.tensor.clone(),
                    cut: Cut::of(entry.placement(), entry.tensor.dims()),
                });
            }
            self.plan.report.applied.push(full_name);
        }
    }

    /// Returns whether `name` is the first to fill `tensor`. A tied tensor is filled once, and only
    /// if all its names bring the same content.
    fn claim_tensor(&mut self, tensor: &Tensor, name: &str, content: u128) -> bool {
        // Empty slices hold nothing to disagree on, and may all share one address.
        if tensor.elem_count() == 0 {
            return true;
        }
        let key = identity(tensor);
        let Some((first_name, first_content)) = self.filled.get(&key) else {
            self.filled.insert(key, (name.to_owned(), content));
            return true;
        };
        if *first_content != content {
            let stored = format!("other values than for {first_name}");
            self.tensor_differences.push(Difference::new(name, stored, "the two tied"));
        }
        false
    }

    /// Records something that only the program has.
    fn report_missing(&mut self, name: String, stored: &str, live: &str) {
        // An import may lack anything but the weights.
        let component = component_of(&name);
        let is_weights =
            component == MODEL || self.options.weights_from.as_deref() == Some(component);
        if !self.stored.partial || is_weights {
            self.refuse_unless_partial(&name, stored, live);
        }
        self.plan.report.missing.push(name);
    }

    /// Records something that only the checkpoint has.
    fn report_unused(&mut self, name: String, stored: &str, live: &str) {
        self.refuse_unless_partial(&name, stored, live);
        self.plan.report.unused.push(name);
    }

    fn report_unused_tensor(&mut self, name: String, stored: &StoredTensor) {
        if self.stored.partial && stored.role == Role::Buffer {
            // Such as BatchNorm's `num_batches_tracked`, which candle does without.
            self.plan.report.unused.push(name);
        } else {
            let layout = show_layout(stored.dtype, &stored.shape);
            self.report_unused(name, &layout, "no such tensor");
        }
    }

    /// What only one side has is a mismatch, except under `allow_partial`.
    fn refuse_unless_partial(&mut self, name: &str, stored: &str, live: &str) {
        if self.options.partial {
            return;
        }
        let difference = Difference::new(name, stored, live);
        if is_tensor_name(name) {
            self.tensor_differences.push(difference);
        } else {
            self.setting_differences.push(difference);
        }
    }

    fn handback(&mut self, component: &str) -> &mut Handback {
        self.plan.handbacks.entry(component.to_owned()).or_default()
    }

    /// The plan, or every difference that stands in its way.
    pub fn into_plan(self) -> Result<Plan> {
        let mut differences = self.setting_differences;
        for name in self.unmatched_allowances {
            differences.push(Difference::new(name, "no such setting", "it in `allow_change`"));
        }
        differences.extend(self.tensor_differences);
        if !differences.is_empty() {
            return Err(Error::Mismatch(differences));
        }

        // Restoring part of a checkpoint is allowed, but restoring none of it is surely a mistake.
        let report = &self.plan.report;
        let is_selective = self.options.partial || self.options.weights_from.is_some();
        if is_selective && report.applied.is_empty() {
            let stored = show_first(&report.unused);
            let live = show_first(&report.missing);
            return Err(Error::Mismatch(vec![Difference::new("no name in common", stored, live)]));
        }
        Ok(self.plan)
    }
}

/// What a component gets back if the restore leaves it alone.
fn unchanged(live: &LiveComponent) -> Handback {
    let mut handback = Handback::default();
    if let Some(value) = &live.value {
        handback.value = Some(value.json.clone());
    }
    for (name, entry) in &live.tensors {
        if entry.variable {
            handback.tensors.insert(name.clone(), entry.tensor.clone());
        }
    }
    handback
}

fn show_layout(dtype: DType, dims: &[usize]) -> String {
    format!("{} {dims:?}", dtype.as_str())
}

fn show_kind(kind: Option<&str>) -> String {
    match kind {
        Some(kind) => format!("kind `{kind}`"),
        None => "no kind".into(),
    }
}

fn show_first(names: &[String]) -> String {
    match names.first() {
        Some(name) => format!("`{name}`"),
        None => "nothing".into(),
    }
}
