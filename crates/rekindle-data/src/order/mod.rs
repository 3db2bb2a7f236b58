//! Which item each sample of a run is. All of it is computed, so any sample is found at once.
//!
//! A run is one endless row of samples, and a batch is the next stretch of it. Stored positions mean
//! something only under this order, so it is part of the format.

mod interleave;
mod permutation;
mod skips;
mod source;

use std::{ops::Range, sync::Arc};

use interleave::Interleave;
pub use permutation::shuffled_index;
use rekindle_state::{Rng, Stream};
pub use skips::Skips;
pub use source::{Cursor, Source, Sources};
use twox_hash::XxHash3_128;

use crate::{Error, Result, mixture::MAIN};

#[derive(Clone, Debug)]
pub struct Order {
    pub sources: Arc<Sources>,
    /// Of the whole job.
    pub batch_size: u64,
    pub seed: Option<u64>,
    pub rank: u64,
    pub world_size: u64,
    /// How many samples there are, if the row is not endless.
    pub end: Option<u64>,
}

/// A [`Loader`](crate::Loader)'s place in its data, which is the same on every rank. Skipped batches
/// count as passed.
#[derive(Clone, Debug)]
pub struct Position {
    /// How many batches lie before it.
    pub(crate) batches: u64,
    /// How many samples do.
    pub(crate) samples: u64,
    /// One for each source, in their order.
    pub(crate) cursors: Vec<Cursor>,
}

pub struct Sample {
    /// Its source's place among the sources.
    pub source: usize,
    pub index: usize,
    pub rng: Stream,
}

impl Order {
    pub fn check(&self) -> Result<()> {
        let Self { batch_size, rank, world_size, .. } = *self;
        self.sources.check()?;
        if batch_size == 0 {
            return Err(Error::invalid("the batch size is 0, and must be 1 or more"));
        }
        if rank >= world_size {
            return Err(Error::invalid(format_args!(
                "the rank is {rank}, and must be below the world size, {world_size}"
            )));
        }
        if batch_size < world_size {
            return Err(Error::invalid(format_args!(
                "the batch size is {batch_size}, and must be at least the world size, {world_size}, \
                 since the ranks share a batch"
            )));
        }
        Ok(())
    }

    pub fn start(&self) -> Position {
        let cursors = vec![Cursor::default(); self.sources.list.len()];
        Position { batches: 0, samples: 0, cursors }
    }

    /// The fewest whole epochs among the sources in use.
    pub fn epoch(&self, position: &Position) -> u64 {
        let sources = self.sources.list.iter().zip(&position.cursors);
        let in_use = sources.filter(|(source, _)| source.weight > 0.);
        in_use.map(|(_, cursor)| cursor.epoch).min().unwrap_or(0)
    }

    /// Moves on by this many batches. The counts stop at `u64::MAX`.
    pub fn advance(&self, position: &mut Position, batches: u64) {
        position.batches = position.batches.saturating_add(batches);
        self.advance_samples(position, batches.saturating_mul(self.batch_size));
    }

    /// This rank's samples of the batch at `position`.
    pub fn samples(&self, mut position: Position) -> impl Iterator<Item = Sample> {
        let share = self.share(&position);
        self.advance_samples(&mut position, share.start);
        share.map(move |_| self.take_sample(&mut position))
    }

    /// Which samples of the batch at `position` are this rank's.
    pub fn share(&self, position: &Position) -> Range<u64> {
        let remaining = self.end.map_or(u64::MAX, |end| end.saturating_sub(position.samples));
        self.share_start(self.rank)..self.share_start(self.rank + 1).min(remaining)
    }

    fn take_sample(&self, position: &mut Position) -> Sample {
        let source = self.sources.interleave.source_of(position.samples);
        let Source { name, len, .. } = &self.sources.list[source];
        let Cursor { epoch, offset } = position.cursors[source];
        position.cursors[source].advance(1, *len);
        position.samples = position.samples.saturating_add(1);

        let index = match self.seed {
            Some(seed) => shuffled_index(offset, *len, shuffle_seed(seed, name), epoch),
            None => offset,
        };
        let stream_name = format!("data/{name}/{epoch}/{index}");
        let rng = Rng::seeded(self.seed.unwrap_or(0)).stream(&stream_name);
        Sample { source, index: index as usize, rng }
    }

    /// Only differences between counts are used, so the cursors stay valid when the weights change.
    fn advance_samples(&self, position: &mut Position, samples: u64) {
        let before = self.sources.interleave.counts(position.samples);
        position.samples = position.samples.saturating_add(samples);
        let after = self.sources.interleave.counts(position.samples);
        for (place, source) in self.sources.list.iter().enumerate() {
            position.cursors[place].advance(after[place] - before[place], source.len);
        }
    }

    fn share_start(&self, rank: u64) -> u64 {
        // In 128 bits, the product cannot overflow.
        let start = u128::from(self.batch_size) * u128::from(rank) / u128::from(self.world_size);
        start as u64
    }
}

/// Sources of one length must not share an order. A lone data set has that of a `Sampler`.
fn shuffle_seed(seed: u64, source_name: &str) -> u64 {
    if source_name == MAIN {
        seed
    } else {
        seed ^ XxHash3_128::oneshot(source_name.as_bytes()) as u64
    }
}
