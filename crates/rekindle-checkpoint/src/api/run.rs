use std::fmt;

use pollster::block_on;
use rekindle_state::{MetricHistory, Stateful};

use crate::{
    CheckpointInfo, Ranks, Result, Resumed, SaveOptions,
    session::{Driver, Processes, ReadFrom, Solo},
};

/// The right to save to a store, from [`Checkpointer::resume`](crate::Checkpointer::resume) until
/// another writer takes over.
///
/// One save runs at a time: each call first waits for the one before, and if that failed, returns
/// its error. The store's head is then unchanged, and saving again is safe. End with
/// [`finish`](Self::finish); dropping a run waits too, but can only log a failure.
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Components, Store};
///
/// let store = Store::memory();
/// let mut step = 0;
/// let checkpointer = Checkpointer::new(&store, "demo").every_steps(2);
/// let mut run = checkpointer.resume(&mut Components::new().with_step(&mut step))?;
/// while step < 5 {
///     // Train here.
///     step += 1;
///     run.save_if_due(&Components::new().with_step(&mut step))?;
/// }
/// run.finish(&Components::new().with_step(&mut step))?;
///
/// let steps: Vec<u64> = store.list()?.iter().map(|info| info.step).collect();
/// assert_eq!(steps, [2, 4, 5]);
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
///
/// # Several processes
///
/// [`Checkpointer::resume_with_ranks`](crate::Checkpointer::resume_with_ranks) gives a run that the
/// ranks of a job share. Every rank makes the same calls in the same order, and gets the same
/// answers and errors, whichever [rank](crate::Error::rank) a failure happens on. Rank 0's rules for
/// what to keep, and its label and metrics, are the ones that count. A shared run that is dropped
/// does not wait for the other ranks, so its last save may not be committed.
///
/// Each call that talks to the other ranks can also fail with
/// [`Drifted`](crate::ErrorKind::Drifted), if they differ in their step or in what they should all
/// hold alike, and with [`RankLost`](crate::ErrorKind::RankLost), if one is dead or late or the
/// all-gather fails. The `_async` calls block in the all-gather.
///
/// ```
/// use rekindle_checkpoint::{Checkpointer, Components, Ranks, Store, runtime::Rank};
///
/// // A real job passes its own rank, and the all-gather of MPI or NCCL.
/// let ranks = Ranks::new(Rank::SOLO, |bytes: &[u8]| Ok(vec![bytes.to_vec()]));
/// let store = Store::memory();
/// let mut step = 0;
/// let mut run = Checkpointer::new(&store, "demo")
///     .every_steps(2)
///     .resume_with_ranks(ranks, &mut Components::new().with_step(&mut step))?;
/// while step < 3 && !run.stop_requested() {
///     // Train here.
///     step += 1;
///     run.save_if_due(&Components::new().with_step(&mut step))?;
/// }
/// let last = run.finish(&Components::new().with_step(&mut step))?;
/// assert_eq!(last.map(|info| info.step), Some(3));
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
pub struct Run<P: Processes = Solo> {
    pub(crate) driver: Driver<P>,
}

/// The [`Run`] that several processes share.
pub type RankedRun<'a> = Run<Ranks<'a>>;

impl<P: Processes> Run<P> {
    /// What the state was restored from, or `None` on a fresh start.
    pub fn resumed(&self) -> Option<&Resumed> {
        self.driver.resumed.as_ref()
    }

    /// The curves and events that are committed, as of the store's head. After a resume that is the
    /// run so far, and after [`finish`](Self::finish) all of it. On a fresh start it is empty.
    ///
    /// # Errors
    ///
    /// As [`Store::history`](crate::Store::history).
    pub fn history(&self) -> Result<MetricHistory> {
        self.driver.history()
    }

    /// Whether any rank has had a [stop request](crate::Checkpointer::on_stop). It turns true on
    /// all ranks in the same call of [`save_if_due`](Self::save_if_due) or [`is_due`](Self::is_due),
    /// so it is safe as the loop's condition in a job, which a rank's own signal is not.
    pub fn stop_requested(&self) -> bool {
        self.driver.is_stopping
    }

    /// Starts a [background save](Self::save_in_background) if one is due, and returns whether it
    /// did. A save is also due when a value has been recorded that a [`Keep`](crate::Keep) rule would
    /// keep. Call it after every step: it also reports an earlier save's failure as soon as that
    /// is known.
    ///
    /// # Errors
    ///
    /// As [`save_in_background`](Self::save_in_background).
    pub fn save_if_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        block_on(self.driver.save_if_due(state))
    }

    /// Whether [`save_if_due`](Self::save_if_due) would save. For a loop that evaluates first, and
    /// saves with the result. No save is due during an
    /// [outage](crate::Checkpointer::tolerate_outages). In a job it costs one all-gather.
    ///
    /// # Errors
    ///
    /// An earlier save's error, as soon as that is known, or that of a `state` which cannot
    /// [tell its step](Stateful::current_step).
    pub fn is_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        block_on(self.driver.is_due(state))
    }

    /// Saves, and returns once the checkpoint is committed and on stable storage. Tensors stream
    /// from where they lie, with no copy of the state.
    ///
    /// # Errors
    ///
    /// The earlier background save's error, if it has failed. Otherwise:
    ///
    /// - [`Fenced`](crate::ErrorKind::Fenced) if another writer has taken over.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the store cannot be reached, refuses or
    ///   is full.
    /// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if it fails during the commit, or a
    ///   tolerated outage lasts too long.
    /// - [`NonFinite`](crate::ErrorKind::NonFinite) if a trainable tensor holds a NaN or an
    ///   infinity.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `state` is empty or cannot be stored,
    ///   and [`Unusable`](crate::ErrorKind::Unusable) if a restore or an update has left it half
    ///   written.
    /// - [`System`](crate::ErrorKind::System) if candle or the operating system fails.
    pub fn save(&mut self, state: &(impl Stateful + ?Sized)) -> Result<CheckpointInfo> {
        self.save_with(state, &SaveOptions::new())
    }

    /// [`save`](Self::save), with a label, metrics or a pin.
    ///
    /// # Errors
    ///
    /// As [`save`](Self::save), and [`InvalidInput`](crate::ErrorKind::InvalidInput) for a label or
    /// a metric's name that is blank or too long, or for more than 64 metrics.
    pub fn save_with(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        block_on(self.driver.save(state, options, ReadFrom::Live))
    }

    /// Saves the values that `state` has now, whatever it does next. It returns at once, unless the
    /// last save is still in flight.
    ///
    /// This takes host memory for one copy of the state, which the run keeps for the next time. A
    /// failure is returned by the next save, [`wait`](Self::wait) or [`finish`](Self::finish).
    ///
    /// # Errors
    ///
    /// The earlier save's error, if it has failed, or one that [`save_with`](Self::save_with) finds
    /// in `state` or `options` before it reads a tensor:
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), [`Unusable`](crate::ErrorKind::Unusable)
    /// or [`System`](crate::ErrorKind::System). No save has started then.
    pub fn save_in_background(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<()> {
        block_on(self.driver.start_save(state, options, ReadFrom::Snapshot))
    }

    /// Waits for the background save, if one is outstanding, and returns what it committed. It does
    /// not use the all-gather.
    ///
    /// # Errors
    ///
    /// The background save's error; see [`save`](Self::save).
    pub fn wait(&mut self) -> Result<Option<CheckpointInfo>> {
        block_on(self.driver.wait())
    }

    /// Waits for the background save, and then saves `state` unless the head holds exactly that.
    /// Returns the checkpoint if it saved one.
    ///
    /// It then reads back the shards that checkpoints share, such as those of frozen weights, and writes
    /// again what is damaged. After a stop request it spends about five seconds on that at most.
    ///
    /// If the background save failed, this one is still tried, so that no work is lost; the
    /// earlier failure is returned all the same.
    ///
    /// # Errors
    ///
    /// As [`save`](Self::save), for the background save or the final one.
    pub fn finish(&mut self, state: &(impl Stateful + ?Sized)) -> Result<Option<CheckpointInfo>> {
        block_on(self.driver.finish(state, ReadFrom::Live))
    }

    /// [`save_with`](Self::save_with), without blocking. It copies the state as a background save
    /// does, so if the future is dropped, the save goes on as one.
    ///
    /// # Errors
    ///
    /// As [`save_with`](Self::save_with).
    pub async fn save_async(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        self.driver.save(state, options, ReadFrom::Snapshot).await
    }

    /// [`wait`](Self::wait), without blocking.
    ///
    /// # Errors
    ///
    /// As [`wait`](Self::wait).
    pub async fn wait_async(&mut self) -> Result<Option<CheckpointInfo>> {
        self.driver.wait().await
    }

    /// [`finish`](Self::finish), without blocking. It copies the state as a background save does.
    ///
    /// # Errors
    ///
    /// As [`finish`](Self::finish).
    pub async fn finish_async(
        &mut self,
        state: &(impl Stateful + ?Sized),
    ) -> Result<Option<CheckpointInfo>> {
        self.driver.finish(state, ReadFrom::Snapshot).await
    }
}

impl<P: Processes> fmt::Debug for Run<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("rank", &self.driver.peers.rank())
            .field("due", &self.driver.due)
            .field("resumed", &self.driver.resumed)
            .finish_non_exhaustive()
    }
}
