use std::mem;

use super::{Change, Delta};

/// What has been recorded since some save, and where a restore has taken the state meanwhile.
///
/// A restore takes nothing back by itself. A program may restore its best checkpoint to evaluate it,
/// and then restore the newest again, so only the last restore says where the history goes on.
#[derive(Debug, Default)]
pub struct Unsaved {
    /// What came before the last restore. Without one, it is everything.
    pub earlier: Delta,
    /// The last restore.
    pub restore: Option<Restore>,
    /// What came after it.
    pub later: Delta,
}

/// Where a restore has taken a state.
#[derive(Clone, Debug)]
pub struct Restore {
    /// The checkpoint's id, if the state is now at that checkpoint's step.
    pub checkpoint: Option<String>,
    /// The state's step afterwards.
    pub step: u64,
}

impl Unsaved {
    /// Adds what came after this.
    pub fn append(&mut self, next: Self) {
        self.latest().append(&next.earlier);
        if let Some(restore) = next.restore {
            self.note_restore(restore);
            self.later = next.later;
        }
    }

    pub(super) fn apply(&mut self, change: Change<'_>) {
        self.latest().apply(change);
    }

    pub(super) fn note_restore(&mut self, restore: Restore) {
        let since_previous = mem::take(&mut self.later);
        if let Some(previous) = self.restore.replace(restore) {
            if since_previous.reaches_past(previous.step) {
                self.earlier.rewind(previous.step);
            }
            self.earlier.append(&since_previous);
        }
    }

    fn latest(&mut self) -> &mut Delta {
        if self.restore.is_some() { &mut self.later } else { &mut self.earlier }
    }
}
