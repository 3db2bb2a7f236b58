use std::fmt;

use futures::FutureExt;
use rekindle_state::Stateful;

use crate::{
    CheckpointInfo, Result, Resumed, SaveOptions,
    background::{Background, conclude},
    due::Due,
    save::Capture,
    writer::Writer,
};

/// The right to save to a store, from [`Checkpointer::resume`](crate::Checkpointer::resume) until
/// another writer takes over.
///
/// One save runs at a time: each call first waits for the one before, and if that failed, returns
/// its error. The store's head is then unchanged, and saving again is safe. End with
/// [`finish`](Self::finish); dropping a run waits too, but can only log a failure.
pub struct Run {
    background: Background<Writer>,
    due: Due,
    resumed: Option<Resumed>,
}

impl Run {
    pub(crate) fn new(writer: Writer, due: Due, resumed: Option<Resumed>) -> Self {
        Self { background: Background::new(writer), due, resumed }
    }

    /// What the state was restored from, or `None` on a fresh start.
    pub fn resumed(&self) -> Option<&Resumed> {
        self.resumed.as_ref()
    }

    /// Starts a [background save](Self::save_in_background) if one is due, and returns whether it
    /// did. Call it after every step: it also reports an earlier save's failure as soon as that
    /// is known.
    pub fn save_if_due(&mut self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        self.wait_async().now_or_never().transpose()?;
        let is_due = self.is_due(state)?;
        if is_due {
            self.save_in_background(state, &SaveOptions::new())?;
        }
        Ok(is_due)
    }

    /// Whether [`save_if_due`](Self::save_if_due) would save. For a loop that evaluates first, and
    /// saves with the result. It leaves an earlier save's failure for the next save to report.
    pub fn is_due(&self, state: &(impl Stateful + ?Sized)) -> Result<bool> {
        Ok(self.due.at(state.current_step()?))
    }

    /// Saves, and returns once the checkpoint is committed and on stable storage. Tensors stream
    /// from where they lie, with no copy of the state.
    pub fn save(&mut self, state: &(impl Stateful + ?Sized)) -> Result<CheckpointInfo> {
        self.save_with(state, &SaveOptions::new())
    }

    /// [`save`](Self::save), with a label, metrics or a pin.
    pub fn save_with(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        self.wait()?;
        let capture = Capture::of(state)?;
        self.due.began(capture.step);
        let saved = self.background.saver().save(&capture, options);
        saved.inspect_err(|_| self.due.failed())
    }

    /// Saves the values that `state` has now, whatever it does next. It returns at once, unless the
    /// last save is still in flight.
    ///
    /// This takes host memory for one copy of the state, which the run keeps for the next time. A
    /// failure is returned by the next save, [`wait`](Self::wait) or [`finish`](Self::finish).
    pub fn save_in_background(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<()> {
        self.wait()?;
        self.start(state, options.clone(), false)
    }

    /// Waits for the background save, if one is outstanding, and returns what it committed.
    pub fn wait(&mut self) -> Result<Option<CheckpointInfo>> {
        pollster::block_on(self.wait_async())
    }

    /// Waits for the background save, and then saves `state` unless the head holds exactly that.
    /// Returns the checkpoint if it saved one.
    ///
    /// If the background save failed, this one is still tried, so that no work is lost; the
    /// earlier failure is returned all the same.
    pub fn finish(&mut self, state: &(impl Stateful + ?Sized)) -> Result<Option<CheckpointInfo>> {
        let earlier = self.wait();
        let last = Capture::of(state)
            .and_then(|capture| self.background.saver().save_if_changed(&capture));
        conclude(earlier, last)
    }

    /// [`save_with`](Self::save_with), without blocking. It copies the state as a background save
    /// does, so if the future is dropped, the save goes on as one.
    pub async fn save_async(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        self.wait_async().await?;
        self.start(state, options.clone(), false)?;
        Ok(self.wait_async().await?.expect("an unconditional save commits or fails"))
    }

    /// [`wait`](Self::wait), without blocking.
    pub async fn wait_async(&mut self) -> Result<Option<CheckpointInfo>> {
        self.background.wait().await.inspect_err(|_| self.due.failed())
    }

    /// [`finish`](Self::finish), without blocking. It copies the state as a background save does.
    pub async fn finish_async(
        &mut self,
        state: &(impl Stateful + ?Sized),
    ) -> Result<Option<CheckpointInfo>> {
        let earlier = self.wait_async().await;
        let last = match self.start(state, SaveOptions::new(), true) {
            Ok(()) => self.wait_async().await,
            Err(error) => Err(error),
        };
        conclude(earlier, last)
    }

    fn start(
        &mut self,
        state: &(impl Stateful + ?Sized),
        options: SaveOptions,
        only_if_changed: bool,
    ) -> Result<()> {
        options.validate()?;
        let mut capture = Capture::of(state)?;
        capture.prepare_snapshot()?;
        self.due.began(capture.step);
        self.background.start(capture, move |writer, capture| match only_if_changed {
            true => writer.save_if_changed(capture?),
            false => writer.save(capture?, &options).map(Some),
        });
        Ok(())
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("due", &self.due)
            .field("resumed", &self.resumed)
            .finish_non_exhaustive()
    }
}
