//! Finds a graph whose weights have been updated since its forward pass.

use std::collections::{BTreeSet, HashSet};

use candle_core::{Tensor, TensorId};
use rekindle_device::{
    identity,
    updates::{Moment, last_update},
};

/// A weight that some node behind `loss` was computed from, and that has been updated since.
pub fn find_stale_weight(loss: &Tensor) -> Option<TensorId> {
    let nodes = loss.sorted_nodes();
    let weights = Vec::from_iter(nodes.iter().copied().filter(|node| node.is_variable()));
    // There is one of these for each optimizer, or so.
    let updates = BTreeSet::from_iter(weights.iter().filter_map(|weight| last_update(weight)));
    // A view of a weight, such as its transpose, follows every update.
    let storages = HashSet::<_>::from_iter(weights.iter().map(|weight| identity(weight).storage));

    for update in updates {
        let mut visited = HashSet::new();
        for node in nodes.iter().filter(|node| Moment::of(node) < update) {
            if visited.contains(&node.id()) || storages.contains(&identity(node).storage) {
                continue;
            }
            for source in node.sorted_nodes() {
                if source.is_variable() && last_update(source) == Some(update) {
                    return Some(source.id());
                }
                visited.insert(source.id());
            }
        }
    }
    None
}
