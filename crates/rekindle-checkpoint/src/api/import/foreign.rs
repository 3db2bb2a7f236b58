use std::{collections::BTreeMap, fmt};

use candle_core::{DType, Tensor};
use rekindle_state::{
    InputRecords, Placement, Role,
    raw::{Delta, Json, JsonText},
};

use super::{ImportOptions, Imported};
use crate::{
    Error, Result, SaveOptions, Store,
    base::name::check_name,
    format::manifest::{Component, Curriculum, Origin},
    pipeline::save::{Blob, Capture, Loader, Name, Source},
    protocol::{
        claim::Claimant,
        log::{History, Log},
    },
    session::{Leader, RunInfo, Saver},
};

/// A checkpoint on its way in. Its tensors are read one at a time, as they are written.
pub struct Foreign {
    pub carried: Vec<String>,
    pub notes: Vec<String>,
    pub left_out: Vec<String>,
    pub label: Option<String>,
    pub(super) capture: Capture,
    pub(super) run: RunInfo,
    pub(super) origin: Origin,
    pub(super) metrics: BTreeMap<String, f64>,
    pub(super) history: Delta,
    options: ImportOptions,
}

impl Foreign {
    pub fn new(source: impl fmt::Display, options: &ImportOptions) -> Self {
        Self {
            carried: Vec::new(),
            notes: Vec::new(),
            left_out: Vec::new(),
            label: None,
            capture: Capture::default(),
            run: RunInfo::default(),
            origin: Origin { source: source.to_string(), partial: true, ..Origin::default() },
            metrics: BTreeMap::new(),
            history: Delta::default(),
            options: options.clone(),
        }
    }

    pub fn is_weights_only(&self) -> bool {
        self.options.weights_only
    }

    pub fn set_step(&mut self, step: u64) {
        self.capture.step = step;
    }

    pub fn set_run(&mut self, experiment: &str, run_id: &str) {
        self.run.experiment = experiment.into();
        self.run.run_id = run_id.into();
    }

    pub fn set_curriculum(&mut self, stage: u64, step: u64) {
        self.run.curriculum = Some(Curriculum { stage, step });
    }

    pub fn add_extra(&mut self, name: String, value: Json) {
        self.origin.extras.insert(name, value);
    }

    pub fn add_component(
        &mut self,
        name: &str,
        kind: Option<&str>,
        settings: Option<Json>,
        value: Option<Json>,
    ) {
        let value = value.as_ref().map(JsonText::from);
        let component =
            Component { kind: kind.map(Into::into), settings, value, ..Component::default() };
        self.capture.components.insert(name.into(), component);
    }

    /// Gives a component that has been added the records of the files that it reads.
    pub fn set_inputs(&mut self, component: &str, inputs: InputRecords) {
        if let Some(component) = self.capture.components.get_mut(component) {
            component.inputs = inputs;
        }
    }

    /// Adds a tensor under one or more names, each after its component. `load` has to give this
    /// dtype and shape.
    pub fn add_tensor(
        &mut self,
        names: impl IntoIterator<Item = (String, String)>,
        (dtype, shape): (DType, Vec<usize>),
        role: Role,
        load: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
    ) {
        let first_name = self.capture.names.len();
        let blob = self.capture.blobs.len();
        for (component, tensor) in names {
            let placement = Placement::Replicated;
            self.capture.names.push(Name { component, tensor, role, placement, blob });
        }
        let size = rekindle_device::checked_size(dtype, &shape).unwrap_or_default();
        let load: Loader = Box::new(load);
        let source = Source::Lazy(load);
        self.capture.blobs.push(Blob { name: first_name, dtype, shape, size, role, source });
    }

    /// Takes `store` over, and saves the checkpoint as its head.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the store is in use and is not to be
    /// replaced, or a name cannot be stored. Also any error of a tensor's loader, and those of
    /// [`Store::head`] and [`Run::save`](crate::Run::save).
    pub fn commit(self, store: &Store) -> Result<Imported> {
        let mut experiment = self.options.experiment.clone();
        if experiment.is_none() && !self.run.experiment.is_empty() {
            experiment = Some(self.run.experiment.clone());
        }
        if let Some(experiment) = &experiment {
            check_name("the experiment's name", experiment)?;
        }
        let options = SaveOptions {
            label: self.label.clone(),
            metrics: self.metrics.clone(),
            ..SaveOptions::new()
        };
        options.validate()?;

        let log = self.claim(store)?;
        let mut leader = Leader::new(log);
        // Only the commit names the experiment, so an import that fails can be tried again.
        if let Some(experiment) = experiment {
            leader.run.experiment = experiment;
        }
        if !self.run.run_id.is_empty() {
            leader.run.run_id = self.run.run_id;
        }
        leader.run.curriculum = self.run.curriculum;
        leader.run.origin = Some(self.origin);
        leader.writer.recorder.add_delta(self.history);
        let mut saver = Saver::standalone(leader, self.options.allow_non_finite);
        let checkpoint = saver.save_alone(&self.capture, &options)?;
        Ok(Imported {
            checkpoint,
            carried: self.carried,
            notes: self.notes,
            left_out: self.left_out,
        })
    }

    /// Takes the store over, which fences any earlier writer.
    fn claim(&self, store: &Store) -> Result<Log> {
        let mut claimant = Claimant::new(&store.storage, None)?;
        let mut is_checked = false;
        claimant.claim_if(|history| {
            if !self.options.replace {
                require_unused(store, history)?;
            }
            // A source that is damaged or holds a NaN must not fence a healthy run. Finding out
            // reads it a second time, which a new store is spared.
            if history.last.seq > 0 && !is_checked {
                self.capture.check_savable(self.options.allow_non_finite)?;
                is_checked = true;
            }
            Ok(true)
        })?;
        Ok(claimant.log)
    }
}

fn require_unused(store: &Store, history: &History) -> Result<()> {
    let experiment = &history.last.experiment;
    let found = match history.head() {
        Some(head) => format!("has a history, up to step {}", head.id.step),
        None if experiment.is_empty() => return Ok(()),
        None => format!("has been taken by a run of {experiment:?}"),
    };
    Err(Error::invalid(format_args!(
        "{store} {found}; import into a new store, or give `--replace` to make the import its head"
    )))
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Foreign").field("source", &self.origin.source).finish_non_exhaustive()
    }
}
