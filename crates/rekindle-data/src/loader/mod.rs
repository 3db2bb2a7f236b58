mod one_pass;
mod pool;
mod reader;
mod saved;

use std::{fmt, ops::Range, sync::Arc};

use parking_lot::Mutex;
use pool::Pool;
use reader::{ReadBatch, Reader};
use rekindle_state::Inputs;

use crate::{
    BoxError, Collate, Error, Mixture, Result,
    order::{Order, Position, Skips, Sources},
};

/// Far more than helps. Above it, a number is a slip that would exhaust the memory.
const MAX_READ_AHEAD: usize = 1 << 16;

/// Hands out batches of type `B` without end, which worker threads make ahead of the loop.
///
/// Each epoch has every item once. Every batch is full, so one may hold the end of an epoch and the
/// start of the next. The batches depend only on the data, the batch size and the seed.
///
/// It is [`Stateful`](rekindle_state::Stateful), and what is saved is the position after the last
/// batch that was handed out. The numbers of workers and ranks, and the prefetch, may differ at a resume.
///
/// The methods that set it up do not fail. A bad setting is reported by the first resume, save or
/// batch. The threads start at the first batch. Dropping the loader ends them, and waits for the
/// items that they are reading.
///
/// # Example
///
/// ```
/// use rekindle_data::{Loader, from_fn};
///
/// let build = || Loader::new(from_fn(10, |index, _| Ok(index as u32))).batch(5).shuffled(7);
/// let mut one = build();
/// let mut four = build().workers(4).prefetch(8);
/// for _ in 0..6 {
///     assert_eq!(one.next_batch()?.to_vec1::<u32>()?, four.next_batch()?.to_vec1::<u32>()?);
/// }
/// assert_eq!(four.epoch(), 3);
/// # Ok::<(), rekindle_data::candle_core::Error>(())
/// ```
pub struct Loader<B> {
    reader: Arc<dyn ReadBatch<B>>,
    order: Order,
    workers: usize,
    prefetch: Option<usize>,
    position: Position,
    skips: Skips,
    /// What this program has asked to skip. Unlike `skips`, it outlives a restore.
    requested_skips: Vec<Range<u64>>,
    /// The lock is never taken: it makes the loader `Sync`, which channels are not.
    pool: Mutex<Option<Pool<B>>>,
}

impl<B: Send + 'static> Loader<B> {
    /// Over a [`Dataset`](crate::Dataset) or a [`Mixture`] whose items [collate](Collate) into tensors.
    /// It starts out in order, with batches of 1 and one worker.
    pub fn new<T: Collate<Batch = B> + 'static>(data: impl Into<Mixture<T>>) -> Self {
        Self::with_collate(data, T::collate)
    }

    /// Like [`new`](Self::new), but `collate` makes each batch of its items, on a worker thread.
    ///
    /// # Example
    ///
    /// ```
    /// use rekindle_data::{Loader, from_fn};
    ///
    /// let words = from_fn(100, |index, _| Ok(format!("word{index}")));
    /// let batch = Loader::with_collate(words, |items| Ok(items.join(" "))).batch(2).next_batch()?;
    /// assert_eq!(batch, "word0 word1");
    /// # Ok::<(), rekindle_data::candle_core::Error>(())
    /// ```
    pub fn with_collate<T: 'static>(
        data: impl Into<Mixture<T>>,
        collate: impl Fn(Vec<T>) -> Result<B, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let mut parts = data.into().parts;
        parts.sort_by(|a, b| a.name.cmp(&b.name));
        let sources = Arc::new(Sources::of(&parts));
        let order = Order { sources, batch_size: 1, seed: None, rank: 0, world_size: 1, end: None };
        Self {
            reader: Arc::new(Reader { parts, collate }),
            position: order.start(),
            order,
            workers: 1,
            prefetch: None,
            skips: Skips::default(),
            requested_skips: Vec::new(),
            pool: Mutex::new(None),
        }
    }

    /// The next batch that is not [skipped](Self::skip_batches).
    ///
    /// # Errors
    ///
    /// [`Error::Item`] or [`Error::Collate`] if making it failed or panicked, [`Error::Invalid`] for
    /// a bad setting, [`Error::BadFile`] if one of the data's files has changed, and
    /// [`Error::AlreadyTaken`] if a restore has gone past batches that were to be
    /// skipped. The position stays where it was, so another call tries the same batch again.
    pub fn next_batch(&mut self) -> Result<B> {
        self.check()?;
        for batches in &self.requested_skips {
            self.skips.check_not_taken(batches, self.position.batches)?;
        }
        let mut after = self.position.clone();
        let start = self.step_over_batch(&mut after);
        if after.samples == u64::MAX {
            return Err(Error::invalid(format_args!(
                "batch {} lies beyond 2^64 samples; skip fewer batches",
                start.batches
            )));
        }

        self.order.sources.contents.start();
        let batch = if self.workers == 0 {
            self.reader.read(&self.order, start, &|| false)?
        } else {
            self.receive_batch()?
        };
        if let Err(error) = self.order.sources.contents.check() {
            self.discard_read_ahead();
            return Err(error);
        }
        self.position = after;
        Ok(batch)
    }

    /// Tops up the read-ahead, and waits for its first batch. An error drops the pool, with all that
    /// it has read.
    fn receive_batch(&mut self) -> Result<B> {
        let depth = self.prefetch.unwrap_or(2 * self.workers) + 1;
        let mut pool = match self.pool.get_mut().take() {
            Some(pool) => pool,
            None => {
                let threads = self.workers.min(depth);
                Pool::start(threads, &self.reader, &self.order, self.position.clone())?
            }
        };
        while pool.pending() < depth && !self.order.share(&pool.ahead).is_empty() {
            let start = self.step_over_batch(&mut pool.ahead);
            pool.request(start);
        }
        let batch = pool.receive()?;
        *self.pool.get_mut() = Some(pool);
        Ok(batch)
    }
}

impl<B> Loader<B> {
    /// Sets the number of samples in a batch of the whole job.
    #[must_use]
    pub fn batch(mut self, size: usize) -> Self {
        self.discard_read_ahead();
        self.order.batch_size = size as u64;
        self
    }

    /// Gives each source a new order each epoch. `seed` also decides the items' random streams,
    /// which otherwise have the seed 0.
    #[must_use]
    pub fn shuffled(mut self, seed: u64) -> Self {
        self.discard_read_ahead();
        self.order.seed = Some(seed);
        self
    }

    /// Hands out only one rank's share of each batch. The batch size stays that of the whole job, so
    /// the shares, in the order of the ranks, are the same batch on any number of ranks.
    ///
    /// Shares differ by at most one sample. `world_size` is at most the batch size.
    #[must_use]
    pub fn for_rank(mut self, rank: usize, world_size: usize) -> Self {
        self.discard_read_ahead();
        self.order.rank = rank as u64;
        self.order.world_size = world_size as u64;
        self
    }

    /// Sets the number of threads, each of which makes whole batches. With 0, a batch is made on the
    /// thread that asks for it, and nothing is read ahead.
    #[must_use]
    pub fn workers(mut self, threads: usize) -> Self {
        self.discard_read_ahead();
        self.workers = threads;
        self
    }

    /// Sets how many batches are read ahead, by all workers together. The default is two for each.
    #[must_use]
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.discard_read_ahead();
        self.prefetch = Some(batches);
        self
    }

    /// Leaves out the batches with these [numbers](Self::batches), without reading them. All others
    /// keep their numbers and their samples.
    ///
    /// Call it before or after the resume, and on every rank. The range is saved, and stays in force
    /// whether or not a later start asks for it again.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the range is empty, and [`Error::AlreadyTaken`] if any batch in it has
    /// been handed out. If only a later restore shows that, [`next_batch`](Self::next_batch) says so.
    pub fn skip_batches(&mut self, batches: Range<u64>) -> Result<()> {
        if batches.is_empty() {
            return Err(Error::invalid(format_args!(
                "the range of batches {batches:?} is empty; its end is the first batch to keep"
            )));
        }
        self.skips.check_not_taken(&batches, self.position.batches)?;
        self.discard_read_ahead();
        self.skips.insert(batches.clone());
        if !self.requested_skips.contains(&batches) {
            self.requested_skips.push(batches);
        }
        Ok(())
    }

    /// How many samples a batch has, over all ranks.
    pub fn batch_size(&self) -> usize {
        self.order.batch_size as usize
    }

    /// How many batches have been handed out or skipped. They are numbered from 0, so the last one
    /// that was handed out is `batches() - 1`.
    pub fn batches(&self) -> u64 {
        self.position.batches
    }

    /// How many epochs have been passed whole. In a mixture, the fewest among the sources whose
    /// weight is above 0.
    pub fn epoch(&self) -> u64 {
        self.order.epoch(&self.position)
    }

    fn check(&self) -> Result<()> {
        for (name, value) in [("workers", Some(self.workers)), ("prefetch", self.prefetch)] {
            if let Some(value) = value
                && value > MAX_READ_AHEAD
            {
                return Err(Error::invalid(format_args!(
                    "`{name}` is {value}, and must be at most {MAX_READ_AHEAD}"
                )));
            }
        }
        self.order.check()
    }

    /// Moves `position` past the next batch that is not skipped, and returns where that one starts.
    fn step_over_batch(&self, position: &mut Position) -> Position {
        let skipped = self.skips.count_from(position.batches);
        self.order.advance(position, skipped);
        let start = position.clone();
        self.order.advance(position, 1);
        start
    }

    fn discard_read_ahead(&mut self) {
        *self.pool.get_mut() = None;
    }
}

impl<B> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("batch_size", &self.order.batch_size)
            .field("seed", &self.order.seed)
            .field("workers", &self.workers)
            .field("position", &self.position)
            .field("skips", &self.skips)
            .finish_non_exhaustive()
    }
}
