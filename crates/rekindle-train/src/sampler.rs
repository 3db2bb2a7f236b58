use rekindle_state::{Restored, State, Stateful};
use serde::{Deserialize, Serialize};

use crate::{Result, error::require};

/// Hands out batches of sample indices, epoch after epoch. Each epoch has every index once.
///
/// Its position is two numbers, and an index is computed and not looked up. So it takes no memory,
/// and resumes or skips ahead at once, whatever the size of the data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sampler {
    settings: Settings,
    position: Position,
    /// Not settings: the position is the whole job's, and holds for any number of ranks.
    rank: u64,
    world_size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
struct Settings {
    len: u64,
    batch_size: u64,
    seed: Option<u64>,
    drop_last: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Position {
    epoch: u64,
    /// In samples, so that it still holds if the batch size is changed.
    offset: u64,
}

impl Sampler {
    /// Over `0..len`, in a new order each epoch. The last batch of an epoch may be short.
    ///
    /// # Errors
    ///
    /// If `len` or `batch_size` is 0.
    pub fn shuffled(len: usize, batch_size: usize, seed: u64) -> Result<Self> {
        let mut sampler = Self::sequential(len, batch_size)?;
        sampler.settings.seed = Some(seed);
        Ok(sampler)
    }

    /// Like [`shuffled`](Self::shuffled), but in order.
    pub fn sequential(len: usize, batch_size: usize) -> Result<Self> {
        require(len > 0, "len", len, "1 or more: there is no sample to train on")?;
        require(batch_size > 0, "batch_size", batch_size, "1 or more")?;
        let settings = Settings {
            len: len as u64,
            batch_size: batch_size as u64,
            seed: None,
            drop_last: false,
        };
        Ok(Self { settings, position: Position::default(), rank: 0, world_size: 1 })
    }

    /// Leaves out the samples that would make a short last batch.
    ///
    /// # Errors
    ///
    /// If that would be all of them.
    pub fn drop_last(mut self) -> Result<Self> {
        let Settings { len, batch_size, .. } = self.settings;
        require(
            batch_size <= len,
            "batch_size",
            batch_size,
            &format!("at most the {len} samples"),
        )?;
        self.settings.drop_last = true;
        Ok(self)
    }

    /// Hands out only one rank's share of each batch. The batch size stays that of the whole job,
    /// so a run sees the same batches on any number of ranks.
    ///
    /// Shares differ by at most one sample. In a short last batch, a rank may get none.
    ///
    /// # Errors
    ///
    /// Unless `rank` is below `world_size`, and that is at most the batch size.
    pub fn for_rank(self, rank: usize, world_size: usize) -> Result<Self> {
        let (rank, world_size, batch_size) =
            (rank as u64, world_size as u64, self.settings.batch_size);
        require(rank < world_size, "rank", rank, &format!("below the world size, {world_size}"))?;
        let enough =
            format!("at least the world size, {world_size}, since the ranks share a batch");
        require(batch_size >= world_size, "batch_size", batch_size, &enough)?;
        Ok(Self { rank, world_size, ..self })
    }

    /// The next batch.
    pub fn next_indices(&mut self) -> Vec<usize> {
        let Settings { len, batch_size, seed, .. } = self.settings;
        let Position { epoch, offset } = self.position;
        self.skip(1);
        let size = u128::from(batch_size.min(len.saturating_sub(offset)));
        let edge =
            |rank: u64| offset + (size * u128::from(rank) / u128::from(self.world_size)) as u64;
        (edge(self.rank)..edge(self.rank + 1))
            .map(|place| seed.map_or(place, |seed| permute(place, len, seed, epoch)) as usize)
            .collect()
    }

    /// Passes over this many batches.
    pub fn skip(&mut self, batches: u64) {
        let (Position { epoch, offset }, batch_size) = (self.position, self.settings.batch_size);
        self.position = match batches.checked_sub(self.batches_from(offset)) {
            None => Position { epoch, offset: offset + batches * batch_size },
            Some(later) => {
                let per_epoch = self.batches_from(0);
                let epoch = epoch.saturating_add(later / per_epoch).saturating_add(1);
                Position { epoch, offset: later % per_epoch * batch_size }
            }
        };
    }

    /// The epoch of the next batch, from 0.
    pub fn epoch(&self) -> u64 {
        self.position.epoch
    }

    fn batches_from(&self, offset: u64) -> u64 {
        let Settings { len, batch_size, drop_last, .. } = self.settings;
        let left = len.saturating_sub(offset);
        if drop_last { left / batch_size } else { left.div_ceil(batch_size) }
    }
}

impl Stateful for Sampler {
    fn state(&self) -> rekindle_state::Result<State> {
        Ok(State::new().kind("sampler").settings(&self.settings).value(&self.position))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> rekindle_state::Result<()> {
        self.position = restored.value()?;
        // With a setting changed, the stored position may lie past the epoch's last batch.
        self.skip(0);
        Ok(())
    }
}

/// A keyed permutation of `0..len`: a Feistel network over the next power of 4, applied until the
/// result is in range. Stored positions mean something only under it, so it is part of the format.
fn permute(place: u64, len: u64, seed: u64, epoch: u64) -> u64 {
    const ROUNDS: u64 = 8;
    // Halves of under 3 bits would leave some orders far likelier than others.
    let half = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(3);
    let (mask, key) = ((1 << half) - 1, mix(mix(seed) ^ epoch));
    let mut index = place;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (mix(key ^ (round << 32 | right)) & mask));
        }
        index = left << half | right;
        if index < len {
            return index;
        }
    }
}

/// The output function of the `SplitMix64` generator.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
