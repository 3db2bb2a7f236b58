//! Where each rank's private state lies. Rank 0's is marked, and stands with the rest of its
//! component, so that a reader which knows nothing of ranks finds a whole model.

use std::collections::BTreeMap;

use super::{Manifest, manifest::Component};

const MARK: char = '@';

/// The component that holds what is private to `rank` in `component`.
pub fn name(component: &str, rank: usize) -> String {
    if rank == 0 { component.to_owned() } else { format!("{component}{MARK}{rank}") }
}

/// With one rank, nothing is marked.
pub fn unmark(components: &mut BTreeMap<String, Component>) {
    for component in components.values_mut() {
        component.private_value = false;
        for tensor in component.tensors.values_mut() {
            tensor.private = false;
        }
    }
}

impl Manifest {
    /// What one of the stored ranks had, as if it had been alone.
    pub fn seen_by(&self, rank: usize) -> Self {
        let mut view = self.clone();
        let other_ranks = view.components.extract_if(.., |name, _| name.contains(MARK));
        let mut other_ranks = BTreeMap::from_iter(other_ranks);
        if rank == 0 {
            return view;
        }
        // What is private to rank 0 gives way to this rank's own.
        for (shared_name, component) in &mut view.components {
            let own = other_ranks.remove(&name(shared_name, rank)).unwrap_or_default();
            component.tensors.retain(|_, tensor| !tensor.private);
            component.tensors.extend(own.tensors);
            if component.private_value {
                component.value = own.value;
            }
        }
        view
    }

    /// What any rank has of its own, as a restore's report names it.
    pub fn private_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for (stored_name, component) in &self.components {
            let is_all_private = stored_name.contains(MARK);
            let name = stored_name.split(MARK).next().unwrap_or_default();
            if component.value.is_some() && (is_all_private || component.private_value) {
                names.push(name.to_owned());
            }
            for (tensor_name, tensor) in &component.tensors {
                if is_all_private || tensor.private {
                    names.push(format!("{name}:{tensor_name}"));
                }
            }
        }
        names
    }
}
