//! One save at a time, on a thread of its own, from a snapshot.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use futures::channel::oneshot;
use memmap2::MmapMut;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{
    CheckpointInfo, Result,
    save::Capture,
    threads::{self, Task},
};

/// What a save has committed, unless there was nothing to save.
pub type Saved = Result<Option<CheckpointInfo>>;

pub struct Background<S> {
    shared: Arc<Mutex<Shared<S>>>,
    in_flight: Option<Task<Option<CheckpointInfo>>>,
}

/// What the saving thread holds while it works.
struct Shared<S> {
    saver: S,
    /// The last snapshot's memory. Touching fresh pages takes longer than copying into them.
    spare: Option<MmapMut>,
}

impl<S> Background<S> {
    pub fn new(saver: S) -> Self {
        Self { shared: Arc::new(Mutex::new(Shared { saver, spare: None })), in_flight: None }
    }

    pub fn saver(&self) -> MappedMutexGuard<'_, S> {
        MutexGuard::map(self.shared.lock(), |shared| &mut shared.saver)
    }

    /// Returns once no change to the state can reach the save. `capture` has been prepared, and no
    /// save is in flight.
    pub fn start(
        &mut self,
        mut capture: Capture,
        save: impl FnOnce(&mut S, Result<&Capture>) -> Saved + Send + 'static,
    ) where
        S: Send + 'static,
    {
        let (shared, (locked, is_locked)) = (self.shared.clone(), oneshot::channel::<()>());
        self.in_flight = Some(Task::spawn(move || {
            let Shared { saver, spare } = &mut *shared.lock();
            let taken = capture.take_snapshot(spare.take(), locked);
            // Only now: until the copy is done, the optimizer is waiting for it.
            threads::give_way();
            let saved = save(saver, taken.map(|()| &capture));
            *spare = capture.snapshot.take();
            saved
        }));
        // This blocks even in async code: until the locks are held, the borrow of the state must last.
        let _ = pollster::block_on(is_locked);
    }

    pub async fn wait(&mut self) -> Saved {
        let Some(task) = &mut self.in_flight else { return Ok(None) };
        let outcome = task.await;
        self.in_flight = None;
        outcome
    }
}

impl<S> Drop for Background<S> {
    fn drop(&mut self) {
        // The loop may be panicking already, and a second panic would abort the process.
        if let Ok(Err(error)) =
            panic::catch_unwind(AssertUnwindSafe(|| pollster::block_on(self.wait())))
        {
            tracing::error!("a background save failed: {error}");
        }
    }
}

/// The outcome of a run's end, from that of the save before it and that of the last.
pub fn conclude(earlier: Saved, last: Saved) -> Saved {
    match (earlier, last) {
        (Err(error), Ok(_)) => {
            Err(error.advise("that was an earlier save, and the final state has been saved"))
        }
        (Err(error), Err(last)) if error.kind() != last.kind() => {
            Err(error.advise(format_args!("the final save failed too: {last}")))
        }
        (_, last) => last,
    }
}
