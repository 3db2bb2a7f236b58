use std::{collections::BTreeMap, fmt};

use candle_core::{DType, Tensor};
use rekindle_state::{
    Placement, Role,
    raw::{Json, memory},
};

use super::{ImportOptions, Imported};
use crate::{
    Error, Result, SaveOptions, Store,
    format::manifest::{Component, Curriculum, Origin},
    log::{History, Kind, Log},
    save::{Blob, Capture, Loader, Name, Source},
    writer::{About, Policy, Writer, check_name},
};

/// A checkpoint on its way in. Its tensors are read one at a time, as they are written.
pub struct Foreign {
    pub carried: Vec<String>,
    pub notes: Vec<String>,
    pub left_out: Vec<String>,
    pub label: Option<String>,
    pub(super) capture: Capture,
    pub(super) about: About,
    pub(super) origin: Origin,
    pub(super) metrics: BTreeMap<String, f64>,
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
            about: About::default(),
            origin: Origin { source: source.to_string(), partial: true, ..Origin::default() },
            metrics: BTreeMap::new(),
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
        (self.about.experiment, self.about.run_id) = (experiment.into(), run_id.into());
    }

    pub fn set_curriculum(&mut self, stage: u64, step: u64) {
        self.about.curriculum = Some(Curriculum { stage, step });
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
        let component =
            Component { kind: kind.map(Into::into), settings, value, ..Component::default() };
        self.capture.components.insert(name.into(), component);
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
        let Capture { names: all_names, blobs, .. } = &mut self.capture;
        let (name, blob) = (all_names.len(), blobs.len());
        all_names.extend(names.into_iter().map(|(component, tensor)| Name {
            component,
            tensor,
            role,
            placement: Placement::Replicated,
            blob,
        }));
        let size = memory::checked_size(dtype, &shape).unwrap_or_default();
        let load: Loader = Box::new(load);
        blobs.push(Blob { name, dtype, shape, size, role, source: Source::Lazy(load) });
    }

    pub fn commit(self, store: &Store) -> Result<Imported> {
        let Self { carried, notes, left_out, label, capture, about, origin, metrics, options } =
            self;
        let named = Some(about.experiment).filter(|name| !name.is_empty());
        let experiment = options.experiment.or(named);
        experiment.iter().try_for_each(|name| check_name("the experiment's name", name))?;
        let save = SaveOptions { label, metrics, ..SaveOptions::new() };
        save.validate()?;

        Log::prepare(&store.storage)?;
        let mut log = Log::read(&store.storage)?;
        // Only the commit names the experiment, so an import that fails can be tried again.
        log.append(|history| {
            if !options.replace {
                require_unused(store, history)?;
            }
            Ok(history.draft(Kind::Claim))
        })?;
        let policy = Policy { allow_non_finite: options.allow_non_finite, ..Policy::default() };
        let mut writer = Writer::new(&store.storage, log, policy);
        if let Some(experiment) = experiment {
            writer.about.experiment = experiment;
        }
        if !about.run_id.is_empty() {
            writer.about.run_id = about.run_id;
        }
        (writer.about.curriculum, writer.about.origin) = (about.curriculum, Some(origin));
        Ok(Imported { checkpoint: writer.save(&capture, &save)?, carried, notes, left_out })
    }
}

fn require_unused(store: &Store, history: &History) -> Result<()> {
    let found = match (history.head(), &history.last.experiment) {
        (Some(head), _) => format!("has a history, up to step {}", head.id.step),
        (None, experiment) if experiment.is_empty() => return Ok(()),
        (None, experiment) => format!("has been taken by a run of {experiment:?}"),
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
