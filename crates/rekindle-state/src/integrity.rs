use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crate::{Error, Result};

/// Tells whether a state's tensors are whole. Clones share the answer.
///
/// A restore streams straight into the live tensors. It marks every `Integrity` named by
/// [`State::guarded_by`](crate::State::guarded_by) before its first write and clears it after its
/// last, so damage, a timeout or a panic in between leaves the mark. A marked state cannot be saved.
#[derive(Clone, Debug, Default)]
pub struct Integrity {
    unusable: Arc<AtomicBool>,
}

impl Integrity {
    /// An unmarked guard.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns [`Error::Unusable`] while the mark is set. Call it before using the tensors.
    pub fn check(&self) -> Result<()> {
        if self.unusable.load(Ordering::Acquire) { Err(Error::Unusable) } else { Ok(()) }
    }

    /// Runs an update that must not stop halfway. If it fails or panics, the mark is left set.
    pub fn update<T, E: From<Error>>(&self, update: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.check()?;
        self.set_unusable(true);
        update().inspect(|_| self.set_unusable(false))
    }

    pub(crate) fn set_unusable(&self, unusable: bool) {
        self.unusable.store(unusable, Ordering::Release);
    }
}
