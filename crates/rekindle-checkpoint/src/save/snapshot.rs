//! Copy before write: freezes a state's values while its owner carries on.
//!
//! A thread takes the read lock of every tensor, lets the caller go, and then copies and unlocks
//! them one by one. Forward and backward passes only read, so they run meanwhile; an optimizer
//! waits only for the tensor that it is about to change.

use std::{collections::HashMap, io};

use candle_core::{Device, Tensor};
use memmap2::MmapMut;
use rekindle_state::raw::memory;

use super::capture::{Capture, Source};
use crate::{Error, ErrorKind, Result};

/// Starts each copy on a cache line.
const ALIGNMENT: usize = 64;

impl Capture {
    /// Replaces the tensors that cannot be copied through a lock with copies that can. Call it on
    /// the thread that queued the GPU's work.
    pub fn prepare_snapshot(&mut self) -> Result<()> {
        let mut made = Vec::new();
        for blob in &mut self.blobs {
            let Source::Live(tensor) = &mut blob.source else { continue };
            if tensor.device().is_metal() {
                *tensor = tensor.to_device(&Device::Cpu)?;
            } else if tensor.device().is_cuda() && !tensor.is_contiguous() {
                *tensor = tensor.contiguous()?;
                made.push(tensor.clone());
            }
        }
        Ok(memory::synchronize(&made)?)
    }

    /// Copies every live tensor, into `spare` if that is large enough. From the moment that
    /// `on_locked` runs, no change to a tensor can reach the copy.
    pub fn take_snapshot(
        &mut self,
        spare: Option<MmapMut>,
        on_locked: impl FnOnce(),
    ) -> Result<()> {
        // Grouped by storage, since locking one twice would queue behind a waiting writer for ever.
        let mut groups: Vec<Vec<(Tensor, usize)>> = Vec::new();
        let (mut group_of, mut size) = (HashMap::new(), 0);
        for blob in &mut self.blobs {
            let Source::Live(tensor) = &blob.source else { continue };
            let group = *group_of.entry(memory::identity(tensor).storage).or_insert(groups.len());
            groups.resize_with(groups.len().max(group + 1), Vec::new);
            groups[group].push((tensor.clone(), size));
            blob.source = Source::Copied(size..size + blob.size);
            size += blob.size.next_multiple_of(ALIGNMENT);
        }
        let snapshot = match spare.filter(|spare| spare.len() >= size) {
            Some(spare) => spare,
            None => allocate(size).map_err(|error| {
                let message = format_args!(
                    "cannot reserve {size} bytes for a background save: {error}; a blocking save \
                     needs no copy"
                );
                Error::new(ErrorKind::System, message)
            })?,
        };
        let snapshot = self.snapshot.insert(snapshot);

        let locks: Vec<_> = groups.iter().map(|group| group[0].0.storage_and_layout().0).collect();
        on_locked();
        for (storage, group) in locks.into_iter().zip(&groups) {
            for (tensor, start) in group {
                let copy = &mut snapshot[*start..][..memory::size(tensor)];
                memory::read_locked(&storage, tensor.layout(), 0, copy)?;
            }
        }
        Ok(())
    }
}

fn allocate(size: usize) -> io::Result<MmapMut> {
    // The headroom is for a state that grows, and costs nothing until it is touched.
    let memory = MmapMut::map_anon(size + size / 8 + 1)?;
    // Faulting in small pages takes several times as long as the copy itself.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
