//! Lets a result's values be freed while its place in the graph stays.
//!
//! candle's graph keeps the values of every node. So such a result is two nodes: a hollow one, which
//! has the shape and the backward pass but no values, and on top of it one that has the values and
//! passes its gradient on. Our operations hang on the hollow one, and keep the values only if they
//! need them. candle's operations hang on the other.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, OnceLock},
};

use candle_core::{Result, Storage, Tensor, TensorId};
use parking_lot::Mutex;

use super::node::Node;

/// The hollow node under each result that has one.
static HOLLOW: LazyLock<Mutex<HashMap<TensorId, Tensor>>> = LazyLock::new(Mutex::default);

/// Takes a result's entry out again when the result is dropped.
#[derive(Default)]
struct Entry(OnceLock<TensorId>);

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(id) = self.0.get() else { return };
        // Dropping the node may drop further entries, so the lock has to be free by then.
        let hollow = HOLLOW.lock().remove(id);
        drop(hollow);
    }
}

/// The result that has `values`, on top of `hollow`, whose storage must never be read.
pub fn fill(name: &'static str, hollow: Tensor, values: Storage) -> Result<Tensor> {
    let entry = Arc::new(Entry::default());
    let kept_by_result = Arc::clone(&entry);
    let node = Node::new(name, values, hollow.shape().clone(), move |grad| {
        let _ = &kept_by_result;
        Ok(vec![grad.clone()])
    });
    let result = node.apply(std::slice::from_ref(&hollow))?;
    entry.0.get_or_init(|| result.id());
    HOLLOW.lock().insert(result.id(), hollow);
    Ok(result)
}

pub fn under(tensor: &Tensor) -> Option<Tensor> {
    HOLLOW.lock().get(&tensor.id()).cloned()
}
