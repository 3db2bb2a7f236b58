//! When each weight was last updated, so that a backward pass can refuse a graph from before that.
//!
//! candle's tensors have no version. But their ids count up through the process, and so serve as a
//! clock, which also says when each node of a graph was made.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
};

use candle_core::{CpuStorage, Storage, Tensor, op::BackpropOp};
use parking_lot::RwLock;

use crate::identity;

/// By the address of the storage. One that later gets the same address is younger than the entry, as
/// is every graph that holds it, so an entry that has outlived its storage does no harm.
static UPDATES: RwLock<BTreeMap<usize, Moment>> = RwLock::new(BTreeMap::new());

/// A point in the order in which this process has made its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    /// Later than every tensor so far.
    pub fn now() -> Self {
        let nothing = Storage::Cpu(CpuStorage::U8(Vec::new()));
        Self::of(&Tensor::from_storage(nothing, 0, BackpropOp::none(), false))
    }

    /// When a tensor was made.
    pub fn of(tensor: &Tensor) -> Self {
        let mut reader = IdReader(0);
        tensor.id().hash(&mut reader);
        Self(reader.0)
    }
}

/// Notes that an optimizer has just changed these weights in place.
pub fn note_update<'a>(weights: impl IntoIterator<Item = &'a Tensor>) {
    let addresses = Vec::from_iter(weights.into_iter().map(|weight| identity(weight).storage));
    let now = Moment::now();
    UPDATES.write().extend(addresses.into_iter().map(|address| (address, now)));
}

/// When an optimizer last changed this tensor, or one that shares its storage.
pub fn last_update(tensor: &Tensor) -> Option<Moment> {
    let address = identity(tensor).storage;
    UPDATES.read().get(&address).copied()
}

/// An id shows its number only to a hasher.
struct IdReader(u64);

impl Hasher for IdReader {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candles_ids_count_up() {
        let moments = Vec::from_iter((0..1000).map(|_| Moment::now()));
        assert!(moments.is_sorted_by(|earlier, later| earlier < later));
    }
}
