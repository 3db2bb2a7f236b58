//! Streams chunks from a store into tensors, on several threads, and checks each.

use std::{collections::HashMap, io::Read};

use candle_core::{Device, Tensor};
use rekindle_state::raw::{Cut, Target};

use super::{
    Stored,
    route::{self, Chunk, Name},
};
use crate::{
    Result,
    base::{gate::Gate, progress::Meter, threads},
    format::Hash,
};

/// Enough tensors at once to keep the readers busy.
pub const BATCH_SIZE: u64 = 64 << 20;

/// Chunks that follow one another in one file, each with what the caller wants done with it.
type Span<'a, 'c, T> = &'a [(Chunk<'c>, T)];

impl Stored {
    /// Groups tensors so that [`load`](Self::load) takes little memory.
    pub fn batches<'a, 'n>(&self, names: &'a [Name<'n>]) -> Vec<&'a [Name<'n>]> {
        rekindle_device::batches(names, BATCH_SIZE, |name| self.size_of(&[*name]))
    }

    /// Makes new tensors of stored ones, whose files have been checked.
    pub fn load(&self, names: &[Name], device: &Device, meter: &Meter) -> Result<Vec<Tensor>> {
        let mut targets = Vec::new();
        for &(component, name) in names {
            let stored = &self.manifest.components[component].tensors[name];
            let tensor = rekindle_device::allocate(stored.dtype.into(), &stored.shape, device)?;
            let component = component.into();
            targets.push(Target { component, name: name.into(), tensor, cut: None });
        }
        // A GPU may still be zeroing them, and other threads are about to write.
        rekindle_device::synchronize(targets.iter().map(|target| &target.tensor))?;
        self.fill(&targets, &Gate::default(), meter)?;
        Ok(targets.into_iter().map(|target| target.tensor).collect())
    }

    /// Streams the stored tensors into the live ones, for as long as `gate` is open.
    pub fn fill(&self, targets: &[Target], gate: &Gate, meter: &Meter) -> Result<()> {
        let mut chunks = Vec::new();
        for target in targets {
            let name = (target.component.as_str(), target.name.as_str());
            for (chunk, route) in route::routes(&self.manifest, name, target.cut.as_ref()) {
                chunks.push((chunk, (route, &target.tensor)));
            }
        }
        self.read(chunks, meter, |chunk, (route, tensor), reader, scratch| {
            let _open = gate.enter()?;
            if let Some(range) = route.contiguous_target() {
                let receive = |out: &mut [u8]| self.receive(chunk, reader, out);
                return rekindle_device::fill(tensor, range, scratch, receive);
            }
            // The tensor was sliced in another way, so it takes only pieces of this chunk.
            scratch.resize(chunk.size(), 0);
            self.receive(chunk, reader, scratch)?;
            for overlap in route.overlaps() {
                rekindle_device::write(tensor, overlap.to, &scratch[overlap.from])?;
            }
            Ok(())
        })
    }

    /// Reads and checks these parts of tensors, and keeps nothing.
    pub fn check_bytes<'a>(
        &'a self,
        parts: impl Iterator<Item = (Name<'a>, Option<&'a Cut>)>,
    ) -> Result<()> {
        let mut chunks = Vec::new();
        let mut size = 0;
        for (name, cut) in parts {
            for (chunk, _) in route::routes(&self.manifest, name, cut) {
                size += chunk.size() as u64;
                chunks.push((chunk, ()));
            }
        }
        let meter = self.storage.read_meter(size);
        self.read(chunks, &meter, |chunk, (), reader, scratch| {
            scratch.resize(chunk.size(), 0);
            self.receive(chunk, reader, scratch)
        })
    }

    /// Fetches chunks in few requests, on several threads. `take` has to read each chunk's bytes.
    pub fn read<T: Sync>(
        &self,
        mut chunks: Vec<(Chunk<'_>, T)>,
        meter: &Meter,
        take: impl Fn(&Chunk<'_>, &T, &mut dyn Read, &mut Vec<u8>) -> Result<()> + Sync,
    ) -> Result<()> {
        chunks.sort_by_key(|(chunk, _)| (chunk.file, chunk.range.start));
        let profile = self.storage.profile();
        let spans = spans(&chunks, profile.read_size);
        threads::map(profile.readers, &spans, |span, scratch| {
            let (first, _) = &span[0];
            let (last, _) = &span[span.len() - 1];
            let opened = self.storage.backend.read(first.file, first.range.start..last.range.end);
            let mut reader = opened.map_err(|error| self.unreadable(first.file, error))?;
            for (chunk, purpose) in *span {
                take(chunk, purpose, &mut reader, scratch)?;
            }
            meter.advance(last.range.end - first.range.start);
            Ok(())
        })?;
        Ok(())
    }

    /// Reads a chunk into `out`, and checks it.
    fn receive(&self, chunk: &Chunk<'_>, reader: &mut dyn Read, out: &mut [u8]) -> Result<()> {
        let hash =
            Hash::of_read(reader, out).map_err(|error| self.unreadable(chunk.file, error))?;
        if hash != chunk.hash {
            return Err(self.damaged(chunk));
        }
        Ok(())
    }
}

/// Groups sorted chunks into spans that one request can fetch.
fn spans<'a, 'c, T>(chunks: &'a [(Chunk<'c>, T)], limit: u64) -> Vec<Span<'a, 'c, T>> {
    let is_adjacent = |(previous, _): &(Chunk, T), (next, _): &(Chunk, T)| {
        previous.file == next.file && previous.range.end == next.range.start
    };
    // Files take turns, so that threads seldom want the lock of the same tensor.
    let mut turns: HashMap<&str, usize> = HashMap::new();
    let mut spans = Vec::new();
    for adjacent in chunks.chunk_by(is_adjacent) {
        let (first, _) = &adjacent[0];
        let turn = turns.entry(first.file).or_default();
        for span in rekindle_device::batches(adjacent, limit, |(chunk, _)| chunk.size() as u64) {
            spans.push((*turn, span));
            *turn += 1;
        }
    }
    spans.sort_by_key(|(turn, _)| *turn);
    spans.into_iter().map(|(_, span)| span).collect()
}
