use std::fmt;

use twox_hash::XxHash3_128;

use crate::{Result, Stateful, raw::Live};

/// How many bytes of a tensor are read at a time.
const CHUNK_SIZE: usize = 1 << 20;

/// A 128-bit hash of a state. It displays as 32 hexadecimal digits.
///
/// # Example
///
/// ```
/// use rekindle_state::{Value, fingerprint};
///
/// let first = fingerprint(&Value(0.1))?;
/// assert_eq!(first, fingerprint(&Value(0.1))?);
/// assert_ne!(first, fingerprint(&Value(0.2))?);
/// assert_eq!(first.to_string().len(), 32);
/// # Ok::<(), rekindle_state::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(u128);

/// Hashes every tensor and value of a live state, to tell whether two runs are on the same bits.
///
/// Settings do not count, nor does the device. A `HashSet` in a value has no fixed order, so it
/// makes equal states hash differently: use a `BTreeSet`.
///
/// # Errors
///
/// [`Error::Invalid`](crate::Error::Invalid) if the state could not be saved as it is described,
/// [`Error::Unusable`](crate::Error::Unusable) if a restore or an update stopped halfway, and
/// [`Error::Candle`](crate::Error::Candle) if a tensor cannot be read.
pub fn fingerprint(state: &(impl Stateful + ?Sized)) -> Result<Fingerprint> {
    let live = Live::of(state)?;
    live.check_usable()?;
    let mut hasher = XxHash3_128::new();
    let mut scratch = Vec::new();
    for (name, component) in &live.components {
        if let Some(value) = &component.value {
            let json = value.fingerprinted.as_ref().unwrap_or(&value.json);
            hasher.write(format!("{name}={}\n", json.canonical()).as_bytes());
        }
        for (tensor_name, entry) in &component.tensors {
            let tensor = &entry.tensor;
            let dtype = tensor.dtype();
            let dims = tensor.dims();
            hasher.write(format!("{name}:{tensor_name:?} {dtype:?} {dims:?}\n").as_bytes());
            rekindle_device::for_each_chunk(
                tensor,
                CHUNK_SIZE,
                &mut scratch,
                |chunk| -> Result<()> {
                    hasher.write(chunk);
                    Ok(())
                },
            )?;
        }
    }
    Ok(Fingerprint(hasher.finish_128()))
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
