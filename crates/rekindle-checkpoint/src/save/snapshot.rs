//! Copy before write: freezes a state's values while its owner carries on.
//!
//! A few threads take the read lock of every tensor, let the caller go, and then copy and unlock
//! them one by one. Forward and backward passes only read, so they run meanwhile; an optimizer
//! waits only for the tensor that it is about to change.

use std::{collections::HashMap, io, sync::Arc};

use candle_core::{Device, Tensor};
use memmap2::MmapMut;
use parking_lot::Mutex;
use rekindle_state::raw::memory;

use super::capture::{Blob, Capture, Source};
use crate::{Error, ErrorKind, Result, threads};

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

    /// Copies every live tensor, into `spare` if that is large enough. `until_locked` is dropped
    /// at the moment from which no change to a tensor can reach the copy.
    pub fn take_snapshot(
        &mut self,
        spare: Option<MmapMut>,
        until_locked: impl Send + Sync,
    ) -> Result<()> {
        let (groups, size) = self.place_copies();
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
        let mut free = &mut self.snapshot.insert(snapshot)[..];
        let mut shares = Vec::from_iter((0..threads::cores()).map(|_| (0, Vec::new())));
        for group in &groups {
            let size = group.iter().map(room_for).sum();
            let (load, share) = shares.iter_mut().min_by_key(|(load, _)| *load).expect("a core");
            *load += size;
            share.push((&group[..], free.split_off_mut(..size).expect("it was sized for all")));
        }
        let holds = std::iter::repeat_n(Arc::new(until_locked), shares.len());
        let shares = Vec::from_iter(shares.into_iter().zip(holds).map(Some).map(Mutex::new));
        let copied = threads::map(shares.len(), &shares, |share, _| {
            let taken = share.lock().take();
            taken.map_or(Ok(()), |((_, share), hold)| copy(share, hold))
        });
        copied.map(drop)
    }

    /// Gives each live tensor a place in the snapshot. Returns them in that order, and its size.
    fn place_copies(&mut self) -> (Vec<Vec<Tensor>>, usize) {
        // An optimizer goes by name, and needs a weight and its moments at the same time.
        let mut blobs = Vec::from_iter(&mut self.blobs);
        blobs.sort_by_key(|blob| &self.names[blob.name].tensor);
        // Grouped by storage, since locking one twice would queue behind a waiting writer for ever.
        let (mut groups, mut group_of) = (Vec::new(), HashMap::new());
        for Blob { source, .. } in blobs {
            let Source::Live(tensor) = source else { continue };
            let group = *group_of.entry(memory::identity(tensor).storage).or_insert(groups.len());
            groups.resize_with(groups.len().max(group + 1), Vec::new);
            groups[group].push((tensor.clone(), source));
        }
        let mut size = 0;
        let mut place = |(tensor, source): (Tensor, &mut Source)| {
            *source = Source::Copied(size..size + memory::size(&tensor));
            size += room_for(&tensor);
            tensor
        };
        let groups = groups.into_iter().map(|group| group.into_iter().map(&mut place).collect());
        (groups.collect(), size)
    }
}

fn room_for(tensor: &Tensor) -> usize {
    memory::size(tensor).next_multiple_of(ALIGNMENT)
}

/// Copies groups of tensors that share a storage, each into its part of the snapshot.
fn copy(share: Vec<(&[Tensor], &mut [u8])>, until_locked: impl Sized) -> Result<()> {
    let locks = Vec::from_iter(share.iter().map(|(group, _)| group[0].storage_and_layout().0));
    drop(until_locked);
    // With every core copying, the caller would wait for the end of a time slice.
    std::thread::yield_now();
    for (storage, (group, mut free)) in locks.into_iter().zip(share) {
        for tensor in group {
            memory::read_locked(&storage, tensor.layout(), 0, &mut free[..memory::size(tensor)])?;
            free = &mut free[room_for(tensor)..];
        }
    }
    Ok(())
}

fn allocate(size: usize) -> io::Result<MmapMut> {
    // The headroom is for a state that grows, and costs nothing until it is touched.
    let memory = MmapMut::map_anon(size + size / 8 + 1)?;
    // Faulting in small pages takes several times as long as the copy itself.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
