//! Waiting for a store that is away. The saving thread retries, and the training thread decides
//! when to give up, since the saving thread may be stuck in a request.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rekindle_runtime::warn;

use crate::{Error, ErrorKind, Result, protocol::mailbox::LastOutage, storage::Storage};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A server that has answered nothing for this long counts as away, though no call has failed yet.
const SILENCE: Duration = Duration::from_secs(10);

/// How long a store may be away.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// Zero means that a save fails at its first error.
    pub limit: Duration,
    pub after_stop: Duration,
}

impl Default for Tolerance {
    fn default() -> Self {
        // Kubernetes, SLURM and torchrun all kill a process 30 s after they ask it to stop.
        Self { limit: Duration::from_secs(3600), after_stop: Duration::from_secs(20) }
    }
}

impl Tolerance {
    pub const NONE: Self = Self { limit: Duration::ZERO, after_stop: Duration::ZERO };

    pub fn is_any(&self) -> bool {
        !self.limit.is_zero()
    }
}

/// What the two threads know of the store's condition.
pub struct Outage {
    storage: Storage,
    tolerance: Tolerance,
    /// When any rank was last known to be held up.
    pub last_seen: Arc<LastOutage>,
    status: Mutex<Status>,
}

#[derive(Default)]
struct Status {
    /// When the operation that is being retried began to fail.
    since: Option<Instant>,
    /// Its last error, until the next try starts. That try may be going well.
    error: Option<Error>,
    is_cancelled: bool,
}

impl Outage {
    pub fn new(storage: &Storage, tolerance: Tolerance) -> Self {
        Self {
            storage: storage.clone(),
            tolerance,
            last_seen: Arc::default(),
            status: Mutex::default(),
        }
    }

    pub fn is_tolerated(&self) -> bool {
        self.tolerance.is_any()
    }

    /// Runs `operation` until it meets no outage, or the save is cancelled. It runs just once if
    /// outages are not tolerated.
    pub fn retry<T>(&self, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            let error = match operation() {
                Err(error) if error.is_outage() && self.is_tolerated() && !self.is_cancelled() => {
                    error
                }
                result => {
                    self.record_end(result.is_ok());
                    return result;
                }
            };
            let away_for = self.record_failure(error);
            thread::sleep((away_for / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            self.status.lock().error = None;
        }
    }

    /// Whether the save in flight is held up by an outage that is being tolerated.
    pub fn is_ongoing(&self) -> bool {
        self.is_tolerated() && (self.status.lock().since.is_some() || self.is_silent())
    }

    /// Fails if the store is away right now, and has been for longer than is tolerated.
    pub fn check_deadline(&self, stop_requested: Option<Instant>) -> Result<()> {
        if !self.is_tolerated() {
            return Ok(());
        }
        let tolerance = self.tolerance;
        let status = self.status.lock();
        // A save that was given up ends at its next try, and its last error says nothing of now.
        let is_failing = status.error.is_some() && !status.is_cancelled;
        if !is_failing && !self.is_silent() {
            return Ok(());
        }
        let retried_for = status.since.map(|since| since.elapsed()).unwrap_or_default();
        let away_for = retried_for.max(self.storage.backend.unanswered_for());
        let stopping_for = stop_requested.map(|since| since.elapsed().min(away_for));
        let reason = if away_for >= tolerance.limit {
            format!("the limit is {:?}", tolerance.limit)
        } else if stopping_for.is_some_and(|time| time >= tolerance.after_stop) {
            format!("after a stop request the limit is {:?}", tolerance.after_stop)
        } else {
            return Ok(());
        };
        let cause = status.error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        let message = format_args!(
            "{} has been away for {away_for:.0?}, and {reason}, so the save was given up{cause}; \
             once the store is back, start again from its head",
            self.storage
        );
        // A request that is still under way may yet commit it.
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    }

    /// Tells the saving thread that nobody waits for it any more, or undoes that.
    pub fn set_cancelled(&self, is_cancelled: bool) {
        self.status.lock().is_cancelled = is_cancelled;
    }

    pub fn is_cancelled(&self) -> bool {
        self.status.lock().is_cancelled
    }

    fn is_silent(&self) -> bool {
        self.storage.backend.unanswered_for() >= SILENCE
    }

    /// Returns how long the store has been away.
    fn record_failure(&self, error: Error) -> Duration {
        self.last_seen.set_to_now();
        let mut status = self.status.lock();
        if status.since.is_none() {
            warn(format_args!("the save is retried until the store is back: {error}"));
        }
        let first_failure = Instant::now() - self.storage.backend.unanswered_for();
        status.error = Some(error);
        status.since.get_or_insert(first_failure).elapsed()
    }

    fn record_end(&self, has_succeeded: bool) {
        let since = self.status.lock().since.take();
        if let Some(since) = since.filter(|_| has_succeeded) {
            warn(format_args!("{} is back after {:.0?}", self.storage, since.elapsed()));
        }
    }
}
