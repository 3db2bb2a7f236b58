use std::collections::BTreeMap;

use candle_core::Device;
use rekindle_state::{MODEL, Placement};

use super::{Foreign, ImportOptions, Imported};
use crate::{Checkpoint, Result, Store, format::manifest::Component, progress::Meter};

impl Checkpoint {
    /// Copies this checkpoint into another store, as the start of an experiment of its own.
    ///
    /// The copy needs nothing from here, and [records its parent](crate::Origin). This store is
    /// only read, so its trainer goes on. Memory is bounded by the largest tensor.
    pub fn fork(&self, into: &Store, options: &ImportOptions) -> Result<Imported> {
        let (stored, manifest) = (&self.stored, &self.stored.manifest);
        let mut fork = Foreign::new(&stored.storage, options);
        let weights_only = fork.is_weights_only();
        fork.origin.parent = Some(manifest.id);
        fork.origin.partial = weights_only || manifest.is_partial();
        fork.about.experiment.clone_from(&manifest.experiment);
        if weights_only {
            self.component(MODEL)?;
        } else {
            (fork.capture.step, fork.capture.world_size) = (manifest.step, manifest.world_size);
            fork.about.curriculum = manifest.curriculum;
            (fork.label, fork.metrics) = (manifest.label.clone(), manifest.metrics.clone());
        }
        let is_taken = |component: &str| !weights_only || component == MODEL;
        for (name, component) in &manifest.components {
            if !is_taken(name) {
                fork.left_out.push(format!("the component `{name}`"));
                continue;
            }
            fork.carried.push(format!("the component `{name}`"));
            let bare = Component { tensors: BTreeMap::new(), ..component.clone() };
            fork.capture.components.insert(name.clone(), bare);
        }

        let tensors =
            Vec::from_iter(manifest.tensors().filter(|(component, ..)| is_taken(component)));
        stored.check_files(tensors.iter().map(|&(component, name, _)| (component, name)))?;
        let mut tied: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (component, name, tensor) in tensors {
            let places = Vec::from_iter(tensor.slices.iter().map(|s| (&s.file, s.offset)));
            let key = (places, tensor.dtype.as_str(), &tensor.shape, tensor.role);
            tied.entry(key).or_default().push((component.to_owned(), name.to_owned()));
        }
        for names in tied.into_values() {
            let (stored, (component, name)) = (stored.clone(), names[0].clone());
            let tensor = &manifest.components[&component].tensors[&name];
            fork.add_tensor(names, (tensor.dtype, tensor.shape.clone()), tensor.role, move || {
                let unmetered = Meter::start(None, false, 0);
                Ok(stored.load(&[(&component, &name)], &Device::Cpu, &unmetered)?.remove(0))
            });
        }
        for name in &mut fork.capture.names {
            if manifest.tensor(&name.component, &name.tensor).is_some_and(|tensor| tensor.private) {
                name.placement = Placement::Private;
            }
        }
        fork.commit(into)
    }
}
