use std::sync::Arc;

use parking_lot::Mutex;

/// How far a transfer has come. See [`Store::on_progress`](crate::Store::on_progress).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Whether bytes are being written to the store, and not read from it.
    pub writing: bool,
    /// The bytes moved so far.
    pub done: u64,
    /// The bytes to move in all.
    pub total: u64,
}

pub type Observer = Arc<dyn Fn(Progress) + Send + Sync>;

/// Counts one transfer's bytes across its threads, and reports them in order.
pub struct Meter(Option<(Observer, Mutex<Progress>)>);

impl Meter {
    pub fn start(observer: Option<&Observer>, writing: bool, total: u64) -> Self {
        let start = Progress { writing, done: 0, total };
        let meter = Self(observer.map(|observer| (observer.clone(), Mutex::new(start))));
        meter.advance(0);
        meter
    }

    pub fn advance(&self, bytes: u64) {
        if let Some((observer, progress)) = &self.0 {
            let mut progress = progress.lock();
            // A shard that is sent again counts twice.
            progress.done = progress.total.min(progress.done + bytes);
            observer(*progress);
        }
    }
}
