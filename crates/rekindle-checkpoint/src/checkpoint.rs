use std::{any::type_name, collections::HashMap, fmt};

use candle_core::{Device, Tensor};
use rekindle_runtime::Rank;
use rekindle_state::{
    Difference, RestoreOptions, RestoreReport, Stateful,
    raw::{self, Json, Live},
};
use serde::de::DeserializeOwned;

use crate::{
    CheckpointInfo, Error, ErrorKind, Result, fit::Fit, format::manifest::Component, load::Stored,
    threads::Task,
};

/// One checkpoint, open for reading. Its manifest has been checked; its tensors are checked as
/// they are read.
#[derive(Clone)]
pub struct Checkpoint {
    pub(crate) stored: Stored,
    info: CheckpointInfo,
}

impl Checkpoint {
    pub(crate) fn new(stored: Stored) -> Self {
        Self { info: CheckpointInfo::new(&stored.entry), stored }
    }

    /// Its id, step, label and so on.
    pub fn info(&self) -> &CheckpointInfo {
        &self.info
    }

    /// Restores all of `state`, which has to match the checkpoint exactly.
    ///
    /// # Errors
    ///
    /// A [`Mismatch`](ErrorKind::Mismatch) lists every difference, and nothing has changed. The
    /// bytes then stream straight into the live tensors, so after any later failure the state is
    /// [marked unusable](rekindle_state::Integrity) until a restore succeeds. A bare `VarMap`
    /// cannot be marked: its values are undefined then.
    pub fn restore(&self, state: &mut (impl Stateful + ?Sized)) -> Result<RestoreReport> {
        self.restore_with(state, &RestoreOptions::new())
    }

    /// [`restore`](Self::restore), of the weights only, or of whatever both sides have.
    pub fn restore_with(
        &self,
        state: &mut (impl Stateful + ?Sized),
        options: &RestoreOptions,
    ) -> Result<RestoreReport> {
        pollster::block_on(self.restore_async(state, options))
    }

    /// [`restore_with`](Self::restore_with), without blocking. If the future is dropped, the writes
    /// stop, and a state that had been written to stays marked unusable.
    pub async fn restore_async(
        &self,
        state: &mut (impl Stateful + ?Sized),
        options: &RestoreOptions,
    ) -> Result<RestoreReport> {
        let (stored, live, options) = (self.stored.clone(), Live::of(state)?, options.clone());
        let fit = Task::spawn(move || Fit::new(&stored, Rank::SOLO, &live, &options, None)).await?;
        fit.carry_out(state).await
    }

    /// Reads one component's tensors, such as [`MODEL`](rekindle_state::MODEL)'s, with no model at
    /// hand. Tied names get a tensor each.
    pub fn tensors(&self, component: &str, device: &Device) -> Result<HashMap<String, Tensor>> {
        let stored = self.component(component)?.tensors.keys();
        let names = Vec::from_iter(stored.clone().map(|name| (component, name.as_str())));
        self.stored.check_files(names.iter().copied())?;
        let meter = self.stored.storage.meter(false, self.stored.size_of(&names));
        Ok(stored.cloned().zip(self.stored.load(&names, device, &meter)?).collect())
    }

    /// Reads one component's settings: for instance the configuration to build the model from.
    pub fn settings<T: DeserializeOwned>(&self, component: &str) -> Result<T> {
        decode(component, self.component(component)?.settings.as_ref())
    }

    /// Reads one component's value.
    pub fn value<T: DeserializeOwned>(&self, component: &str) -> Result<T> {
        decode(component, self.component(component)?.value.as_ref())
    }

    pub(crate) fn component(&self, name: &str) -> Result<&Component> {
        let components = &self.stored.manifest.components;
        components.get(name).ok_or_else(|| {
            let (id, names) = (&self.info.id, Vec::from_iter(components.keys()));
            let message =
                format_args!("checkpoint {id} has no component {name:?}; it has {names:?}");
            Error::new(ErrorKind::NotFound, message)
        })
    }
}

fn decode<T: DeserializeOwned>(component: &str, stored: Option<&Json>) -> Result<T> {
    let differ = |stored: &dyn fmt::Display, why: String| {
        let live = format_args!("the type `{}`{why}", type_name::<T>());
        Error::mismatch(vec![Difference::new(component, stored, live)])
    };
    let stored = stored.ok_or_else(|| differ(&"none", String::new()))?;
    raw::decode(stored).map_err(|error| differ(stored, format!(" ({error})")))
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("store", &self.stored.storage)
            .field("info", &self.info)
            .finish()
    }
}
