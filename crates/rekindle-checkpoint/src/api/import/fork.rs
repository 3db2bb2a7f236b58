use std::collections::BTreeMap;

use candle_core::{Device, Tensor};
use rekindle_state::{MODEL, Placement};

use super::{Foreign, ImportOptions, Imported};
use crate::{
    Checkpoint, Result, Store,
    base::progress::Meter,
    format::{Manifest, manifest::Component},
    pipeline::restore::{BATCH_SIZE, Name, Stored},
    protocol::segments,
};

impl Checkpoint {
    /// Copies this checkpoint into another store, as the start of an experiment of its own.
    ///
    /// The copy has the history of metrics too, needs nothing from here, and
    /// [records its parent](crate::Origin). This store is only read, so its trainer goes on. Besides
    /// that history, memory is bounded by the largest tensor, or 64 MiB.
    ///
    /// # Errors
    ///
    /// - [`Expired`](crate::ErrorKind::Expired) if that trainer drops the checkpoint before it has
    ///   been read. Take the new head, and fork that into the same store.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `into` is in use and
    ///   [`replace`](ImportOptions::replace) is not given, or the experiment's name is not valid.
    /// - [`NotFound`](crate::ErrorKind::NotFound) if only the weights are asked for, and there is
    ///   no component `model`.
    /// - [`Corrupt`](crate::ErrorKind::Corrupt) if this checkpoint is damaged.
    /// - The errors of [`Store::head`] and [`Run::save`](crate::Run::save), for `into`.
    pub fn fork(&self, into: &Store, options: &ImportOptions) -> Result<Imported> {
        let mut fork = Foreign::new(&self.stored.storage, options);
        if fork.is_weights_only() {
            // Fails if there is no model to take.
            self.component(MODEL)?;
        }
        copy_metadata(&mut fork, &self.stored);
        copy_components(&mut fork, &self.stored.manifest);
        copy_history(&mut fork, &self.stored)?;
        add_tensors(&mut fork, &self.stored)?;
        mark_private_tensors(&mut fork, &self.stored.manifest);
        fork.commit(into)
    }
}

fn is_taken(fork: &Foreign, component: &str) -> bool {
    !fork.is_weights_only() || component == MODEL
}

fn copy_metadata(fork: &mut Foreign, stored: &Stored) {
    let manifest = &stored.manifest;
    fork.origin.parent = Some(manifest.id);
    fork.origin.partial = fork.is_weights_only() || manifest.is_partial();
    if let Some(origin) = &manifest.origin {
        fork.origin.extras.clone_from(&origin.extras);
    }
    fork.run.experiment.clone_from(&manifest.experiment);
    // Weights alone start a new run, at step 0.
    if fork.is_weights_only() {
        return;
    }
    fork.capture.step = manifest.step;
    fork.capture.world_size = manifest.world_size;
    fork.run.curriculum = manifest.curriculum;
    // The log has the label that it was given last.
    fork.label.clone_from(&stored.entry.label);
    fork.metrics.clone_from(&manifest.metrics);
}

fn copy_history(fork: &mut Foreign, stored: &Stored) -> Result<()> {
    const WHAT: &str = "the history of metrics";
    let listed = &stored.manifest.history;
    if listed.is_empty() && stored.entry.late.is_empty() {
        return Ok(());
    }
    if fork.is_weights_only() {
        fork.left_out.push(WHAT.into());
        return Ok(());
    }
    // Lost curves must not keep sound weights from being rescued.
    let readable = segments::read_of(&stored.storage, &stored.entry, listed)?;
    fork.history.added = readable.history.added;
    fork.carried.push(WHAT.into());
    for (_, error) in readable.gaps {
        fork.left_out.push(format!("part of {WHAT}, since {error}"));
    }
    Ok(())
}

/// Copies all of each component but its tensors.
fn copy_components(fork: &mut Foreign, manifest: &Manifest) {
    for (name, component) in &manifest.components {
        if !is_taken(fork, name) {
            fork.left_out.push(format!("the component `{name}`"));
            continue;
        }
        fork.carried.push(format!("the component `{name}`"));
        let bare = Component { tensors: BTreeMap::new(), ..component.clone() };
        fork.capture.components.insert(name.clone(), bare);
    }
}

/// Gives the fork a way to load each tensor that it takes.
fn add_tensors(fork: &mut Foreign, stored: &Stored) -> Result<()> {
    let mut taken = Vec::new();
    for (component, name, _) in stored.manifest.tensors() {
        if is_taken(fork, component) {
            taken.push((component, name));
        }
    }
    stored.check_files(taken.iter().copied())?;
    let groups = group_tied(&stored.manifest, &taken);

    // A trainer may drop this checkpoint at any moment, so a small one is read before the slow
    // work of writing begins.
    let first_names = Vec::from_iter(groups.iter().map(|group| group[0]));
    let mut preloaded = Vec::new();
    if stored.size_of(&first_names) <= BATCH_SIZE {
        preloaded = stored.load(&first_names, &Device::Cpu, &Meter::silent())?;
    }

    let mut preloaded = preloaded.into_iter();
    for group in groups {
        let (component, name) = group[0];
        let tensor = &stored.manifest.components[component].tensors[name];
        let names = group.iter().map(|&(component, name)| (component.to_owned(), name.to_owned()));
        let layout = (tensor.dtype.into(), tensor.shape.clone());
        match preloaded.next() {
            Some(loaded) => fork.add_tensor(names, layout, tensor.role, move || Ok(loaded.clone())),
            None => fork.add_tensor(names, layout, tensor.role, loader(stored, component, name)),
        }
    }
    Ok(())
}

/// Groups the names that point to the same stored bytes, so that they stay tied in the fork.
fn group_tied<'a>(manifest: &Manifest, names: &[Name<'a>]) -> Vec<Vec<Name<'a>>> {
    let mut groups: BTreeMap<_, Vec<Name>> = BTreeMap::new();
    for &(component, name) in names {
        let tensor = &manifest.components[component].tensors[name];
        let places = Vec::from_iter(tensor.slices.iter().map(|slice| (&slice.file, slice.offset)));
        let key = (places, tensor.dtype, &tensor.shape, tensor.role);
        groups.entry(key).or_default().push((component, name));
    }
    groups.into_values().collect()
}

/// A function that reads one tensor from the store each time it is called.
fn loader(stored: &Stored, component: &str, name: &str) -> impl Fn() -> Result<Tensor> + use<> {
    let stored = stored.clone();
    let component = component.to_owned();
    let name = name.to_owned();
    move || {
        let mut tensors = stored.load(&[(&component, &name)], &Device::Cpu, &Meter::silent())?;
        Ok(tensors.remove(0))
    }
}

/// [`Foreign::add_tensor`] takes every tensor for a replica, but some are one rank's own.
fn mark_private_tensors(fork: &mut Foreign, manifest: &Manifest) {
    for name in &mut fork.capture.names {
        if manifest.tensor(&name.component, &name.tensor).is_some_and(|tensor| tensor.private) {
            name.placement = Placement::Private;
        }
    }
}
