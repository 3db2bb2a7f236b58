//! The thread that a rank's [`Saver`] works on, one job at a time.
//!
//! A job here is one piece of work, such as a save, and not a training job. Each gets a new thread.

use std::{
    panic::{self, AssertUnwindSafe},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future};
use parking_lot::{Mutex, MutexGuard};
use rekindle_device::Lender;

use super::{outage::Outage, saver::Saver};
use crate::{
    Result,
    base::threads::{self, Task},
    protocol::info::CheckpointInfo,
};

/// What a job has done.
pub enum Outcome {
    Committed(CheckpointInfo),
    Checked(bool),
    Closed,
}

pub struct Background {
    saver: Arc<Mutex<Saver>>,
    outage: Arc<Outage>,
    job: Option<Job>,
    /// Kept until it is asked for, so that what a caller is told never depends on timing.
    outcome: Option<Outcome>,
    lender: Lender,
}

struct Job {
    task: Task<Outcome>,
    is_wanted: bool,
}

impl Background {
    pub fn new(saver: Saver) -> Self {
        let outage = saver.outage().clone();
        Self {
            saver: Arc::new(Mutex::new(saver)),
            outage,
            job: None,
            outcome: None,
            lender: Lender::default(),
        }
    }

    /// A function that has late values committed at once, on a thread of its own. It waits there for
    /// any save in flight.
    pub fn late_value_writer(&self) -> impl Fn() + Send + Sync + use<> {
        let saver = Arc::downgrade(&self.saver);
        move || {
            let Some(saver) = saver.upgrade() else { return };
            drop(Task::spawn(move || {
                saver.lock().commit_late_values();
                Ok(())
            }));
        }
    }

    pub fn outage(&self) -> &Outage {
        &self.outage
    }

    /// What a job has borrowed from it is let go of at the next look at that job.
    pub fn lender(&self) -> &Lender {
        &self.lender
    }

    /// Blocks while a job is running.
    pub fn saver(&self) -> MutexGuard<'_, Saver> {
        self.saver.lock()
    }

    pub fn is_busy(&self) -> bool {
        self.job.is_some()
    }

    /// The job before has to have been joined.
    pub fn start(&mut self, work: impl FnOnce(&mut Saver) -> Result<Outcome> + Send + 'static) {
        self.outage.set_cancelled(false);
        let saver = self.saver.clone();
        let task = Task::spawn(move || work(&mut saver.lock()));
        self.job = Some(Job { task, is_wanted: true });
    }

    /// Waits for the job, and passes on its error or its panic.
    pub async fn join(&mut self) -> Result<()> {
        self.lender.collect();
        let Some(job) = &mut self.job else { return Ok(()) };
        let ended = AssertUnwindSafe(&mut job.task).catch_unwind().await;
        self.lender.collect();
        let is_wanted = job.is_wanted;
        // Cleared first, so that the run can go on if its caller catches the panic.
        self.job = None;
        let result = ended.unwrap_or_else(|payload| panic::resume_unwind(payload));
        if is_wanted {
            self.outcome = Some(result?);
        }
        Ok(())
    }

    /// [`join`](Self::join), if the job has ended already.
    pub fn try_join(&mut self) -> Result<()> {
        self.join().now_or_never().unwrap_or(Ok(()))
    }

    /// [`join`](Self::join), if the job ends within `timeout`.
    pub async fn join_within(&mut self, timeout: Duration) -> Result<()> {
        match future::select(pin!(self.join()), threads::sleep(timeout)).await {
            future::Either::Left((joined, _)) => joined,
            future::Either::Right(_) => Ok(()),
        }
    }

    pub fn take_outcome(&mut self) -> Option<Outcome> {
        self.outcome.take()
    }

    /// Lets the job run on, but forgets how it ends.
    pub fn discard(&mut self) {
        self.outcome = None;
        if let Some(job) = &mut self.job {
            job.is_wanted = false;
        }
    }
}
