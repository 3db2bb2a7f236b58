use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Result};

/// Tells whether a state's tensors are whole. Clones share the answer.
///
/// A restore streams straight into the live tensors. It marks every `Integrity` named by
/// [`State::guarded_by`](crate::State::guarded_by) before its first write and clears it after its
/// last, so damage, a timeout or a panic in between leaves the mark. A marked state cannot be saved.
#[derive(Clone, Debug, Default)]
pub struct Integrity {
    doubt: Arc<Mutex<Doubt>>,
}

/// What may have been left half written.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Doubt {
    #[default]
    Nothing,
    /// These values and tensors, by the names of a restore's report.
    Only(Vec<String>),
    Everything,
}

impl Integrity {
    /// An unmarked guard.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns [`Error::Unusable`] while the mark is set. Call it before using the tensors.
    pub fn check(&self) -> Result<()> {
        if *self.doubt.lock() == Doubt::Nothing { Ok(()) } else { Err(Error::Unusable) }
    }

    /// Runs an update that must not stop halfway. If it fails or panics, the mark is left set.
    pub fn update<T, E: From<Error>>(&self, update: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.check()?;
        self.mark(&Doubt::Everything);
        update().inspect(|_| self.clear(&Doubt::Everything))
    }

    pub(crate) fn mark(&self, writing: &Doubt) {
        let mut doubt = self.doubt.lock();
        let is_all = *doubt == Doubt::Nothing || *doubt == *writing;
        *doubt = if is_all { writing.clone() } else { Doubt::Everything };
    }

    /// The mark stays if an earlier failure may have damaged something that was not written.
    pub(crate) fn clear(&self, written: &Doubt) {
        let mut doubt = self.doubt.lock();
        if *written == Doubt::Everything || *doubt == *written {
            *doubt = Doubt::Nothing;
        }
    }
}
