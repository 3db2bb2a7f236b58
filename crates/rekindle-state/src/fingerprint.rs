use std::fmt;

use twox_hash::XxHash3_128;

use crate::{
    Result, Stateful, json,
    raw::{Live, memory},
};

/// A 128-bit hash of a state. It displays as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(u128);

/// Hashes every tensor and value of a live state, to tell whether two runs are on the same bits.
///
/// Settings do not count, nor does the device. A `HashSet` in a value has no fixed order, so it
/// makes equal states hash differently: use a `BTreeSet`.
pub fn fingerprint(state: &(impl Stateful + ?Sized)) -> Result<Fingerprint> {
    let live = Live::of(state)?;
    live.check_usable()?;
    let mut hasher = XxHash3_128::new();
    let mut scratch = Vec::new();
    for (name, component) in &live.components {
        if let Some(value) = &component.value {
            hasher.write(format!("{name}={}\n", json::canonical(value.json.clone())).as_bytes());
        }
        for (tensor_name, live) in &component.tensors {
            let (dtype, dims) = (live.tensor.dtype(), live.tensor.dims());
            hasher.write(format!("{name}:{tensor_name:?} {dtype:?} {dims:?}\n").as_bytes());
            memory::for_each_chunk(&live.tensor, 1 << 20, &mut scratch, |chunk| -> Result<()> {
                hasher.write(chunk);
                Ok(())
            })?;
        }
    }
    Ok(Fingerprint(hasher.finish_128()))
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
