//! A manifest as `rekindle-state` compares it with a live state.

use std::collections::BTreeMap;

use rekindle_state::raw::{Outline, StoredComponent, StoredTensor};

use super::imported::pair_settings;
use crate::format::{Manifest, manifest::Component};

pub fn outline(manifest: &Manifest) -> Outline {
    let mut components = BTreeMap::new();
    for (name, component) in &manifest.components {
        components.insert(name.clone(), outline_component(component));
    }
    Outline {
        saved_as: Some((manifest.id.to_string(), manifest.step)),
        components,
        partial: manifest.is_partial(),
        pair_imported: Some(pair_settings),
    }
}

fn outline_component(component: &Component) -> StoredComponent {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in &component.tensors {
        let outlined = StoredTensor {
            dtype: tensor.dtype.into(),
            shape: tensor.shape.clone(),
            role: tensor.role,
            content: tensor.content().0,
        };
        tensors.insert(name.clone(), outlined);
    }
    StoredComponent {
        kind: component.kind.clone(),
        settings: component.settings.clone(),
        value: component.value.clone(),
        inputs: component.inputs.clone(),
        tensors,
    }
}
