//! Tells whether a checkpoint holds a state already, so that a run need not end with another.

use rekindle_state::raw::Cut;

use super::{Capture, Name};
use crate::{
    Result,
    format::{Manifest, manifest::Tensor},
};

impl Capture {
    /// Whether `manifest` holds exactly this.
    pub fn is_stored_in(&self, manifest: &Manifest) -> Result<bool> {
        if self.step != manifest.step
            || self.names.len() != manifest.tensors().count()
            || !self.has_same_values(manifest)
        {
            return Ok(false);
        }
        let mut scratch = Vec::new();
        for name in &self.names {
            let Some(stored) = manifest.tensor(&name.component, &name.tensor) else {
                return Ok(false);
            };
            if !self.is_part_of(name, stored, &mut scratch)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn has_same_values(&self, manifest: &Manifest) -> bool {
        if !self.components.keys().eq(manifest.components.keys()) {
            return false;
        }
        let mut pairs = self.components.values().zip(manifest.components.values());
        pairs.all(|(live, stored)| {
            live.kind == stored.kind
                && live.settings == stored.settings
                && live.value == stored.value
        })
    }

    /// It may be false for equal bytes that were sliced in another way.
    fn is_part_of(&self, name: &Name, stored: &Tensor, scratch: &mut Vec<u8>) -> Result<bool> {
        let blob = &self.blobs[name.blob];
        let whole_shape = name.placement.whole_dims(&blob.shape);
        if blob.dtype != stored.dtype.into() || stored.shape != whole_shape {
            return Ok(false);
        }
        if blob.size == 0 {
            return Ok(true);
        }

        // How many bytes lie in the slices before this rank's.
        let mut start = 0;
        if let Some(cut) = Cut::of(name.placement, &blob.shape)
            && blob.shape != stored.shape
        {
            match stored.bytes_per_index() {
                Some(step) if cut.dim == stored.dim => start = step * cut.range.start,
                _ => return Ok(false),
            }
        }

        let hashes = self.hashes(blob, scratch)?;
        let mut slices = stored.placed_slices();
        Ok(slices
            .any(|(at, slice)| at == start && slice.size == blob.size && slice.chunks == hashes))
    }
}
