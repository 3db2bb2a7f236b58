use rekindle_data::shuffled_index;
use rekindle_state::{Restored, State, Stateful};
use serde::{Deserialize, Serialize};

use crate::{Result, error::require};

/// Hands out batches of sample indices, epoch after epoch. Each epoch has every index once.
///
/// Its position is two numbers, and an index is computed and not looked up. So it takes no memory,
/// and resumes or skips ahead at once, whatever the size of the data.
///
/// **Do not read ahead.** The saved position is that of the last indices handed out, so batches that
/// wait in a queue of yours are skipped at every resume. To prefetch, use a
/// [`Loader`](rekindle_data::Loader), which saves the position of the last batch that the loop took.
///
/// # Example
///
/// ```
/// use rekindle_train::Sampler;
///
/// let mut sampler = Sampler::shuffled(5, 3, 7)?;
/// let mut seen = sampler.next_indices();
/// seen.extend(sampler.next_indices());
/// seen.sort();
/// assert_eq!(seen, [0, 1, 2, 3, 4]);
/// assert_eq!(sampler.epoch(), 1);
/// # Ok::<(), rekindle_train::Error>(())
/// ```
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
    ///
    /// # Errors
    ///
    /// If `len` or `batch_size` is 0.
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
        let expected = format!("at most the {len} samples");
        require(batch_size <= len, "batch_size", batch_size, &expected)?;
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
        let rank = rank as u64;
        let world_size = world_size as u64;
        let batch_size = self.settings.batch_size;
        require(rank < world_size, "rank", rank, &format!("below the world size, {world_size}"))?;
        let expected =
            format!("at least the world size, {world_size}, since the ranks share a batch");
        require(batch_size >= world_size, "batch_size", batch_size, &expected)?;
        Ok(Self { rank, world_size, ..self })
    }

    /// The next batch. It counts as trained on, so ask only when the loop is about to use it.
    pub fn next_indices(&mut self) -> Vec<usize> {
        let Settings { len, batch_size, seed, .. } = self.settings;
        let Position { epoch, offset } = self.position;
        self.skip(1);

        // The last batch of an epoch may be short.
        let batch_len = batch_size.min(len.saturating_sub(offset));
        let start = offset + self.share_start(self.rank, batch_len);
        let end = offset + self.share_start(self.rank + 1, batch_len);

        let mut indices = Vec::with_capacity((end - start) as usize);
        for position in start..end {
            let index = match seed {
                Some(seed) => shuffled_index(position, len, seed, epoch),
                None => position,
            };
            indices.push(index as usize);
        }
        indices
    }

    /// Skips this many batches.
    pub fn skip(&mut self, batches: u64) {
        let batch_size = self.settings.batch_size;
        let left_in_epoch = self.batches_from(self.position.offset);
        if batches < left_in_epoch {
            self.position.offset += batches * batch_size;
            return;
        }
        let after_epoch = batches - left_in_epoch;
        let per_epoch = self.batches_from(0);
        let next_epoch = self.position.epoch.saturating_add(1);
        self.position.epoch = next_epoch.saturating_add(after_epoch / per_epoch);
        self.position.offset = (after_epoch % per_epoch) * batch_size;
    }

    /// The epoch of the next batch, from 0.
    pub fn epoch(&self) -> u64 {
        self.position.epoch
    }

    /// Where the share of `rank` starts within a batch of `batch_len` samples.
    fn share_start(&self, rank: u64, batch_len: u64) -> u64 {
        // In 128 bits, the product cannot overflow.
        let start = u128::from(batch_len) * u128::from(rank) / u128::from(self.world_size);
        start as u64
    }

    /// How many batches an epoch has from this sample on.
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
