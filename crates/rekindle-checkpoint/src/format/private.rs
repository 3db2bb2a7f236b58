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
        component.tensors.values_mut().for_each(|tensor| tensor.private = false);
    }
}

impl Manifest {
    /// What one of the stored ranks had, as if it had been alone.
    pub fn seen_by(&self, rank: usize) -> Self {
        let mut view = self.clone();
        let mut all = std::mem::take(&mut view.components);
        view.components = all.extract_if(.., |name, _| !name.contains(MARK)).collect();
        for (shared, component) in view.components.iter_mut().filter(|_| rank > 0) {
            let own = all.remove(&name(shared, rank)).unwrap_or_default();
            component.tensors.retain(|_, tensor| !tensor.private);
            component.tensors.extend(own.tensors);
            if component.private_value {
                component.value = own.value;
            }
        }
        view
    }

    /// What any rank has of its own, as a restore's report names it.
    pub fn private_names(&self) -> impl Iterator<Item = String> {
        self.components.iter().flat_map(|(name, component)| {
            let (name, is_all) =
                name.split_once(MARK).map_or((&**name, false), |(name, _)| (name, true));
            let has_value = component.value.is_some() && (is_all || component.private_value);
            let tensors =
                component.tensors.iter().filter(move |(_, tensor)| is_all || tensor.private);
            let tensors = tensors.map(move |(tensor, _)| format!("{name}:{tensor}"));
            has_value.then(|| name.to_owned()).into_iter().chain(tensors)
        })
    }
}
