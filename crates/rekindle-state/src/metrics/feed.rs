use std::{fmt, mem, sync::Arc};

use parking_lot::Mutex;

use super::{Change, Metrics, Restore, Unsaved};

/// Hears each change as it is made, on the thread that makes it. A restore comes as a
/// [`Change::Rewind`]. It must not use the metrics.
pub type Listener = Arc<dyn Fn(Change<'_>) + Send + Sync>;

/// How a run hears what a state's [`Metrics`] are told. Each run has its own, so a state that is
/// saved to two stores has its whole history in both.
#[derive(Debug, Default)]
pub struct Feed {
    inboxes: Vec<(Metrics, Arc<Inbox>)>,
    listener: Arc<SharedListener>,
}

#[derive(Default)]
struct SharedListener(Mutex<Option<Listener>>);

/// Where one [`Metrics`] leave their changes for one run.
#[derive(Debug)]
pub(super) struct Inbox {
    /// It tells apart the `loss` of two components.
    prefix: String,
    unread: Mutex<Unsaved>,
    listener: Arc<SharedListener>,
}

impl Feed {
    /// Starts to follow those of a state's metrics that are new to it. Each comes after the path of
    /// its component.
    pub fn follow(&mut self, declared: &[(String, Metrics)]) {
        for (path, metrics) in declared {
            if self.inboxes.iter().any(|(known, _)| known.is_same(metrics)) {
                continue;
            }
            let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };
            let listener = self.listener.clone();
            let inbox =
                metrics.open_inbox(|backlog| Inbox { prefix, unread: backlog.into(), listener });
            self.inboxes.push((metrics.clone(), inbox));
        }
    }

    /// Has `listener` hear every change from now on, under the names that are stored.
    pub fn listen(&self, listener: Listener) {
        *self.listener.0.lock() = Some(listener);
    }

    /// Whether it follows no metrics.
    pub fn is_empty(&self) -> bool {
        self.inboxes.is_empty()
    }

    /// What has changed since the last call.
    pub fn take(&mut self) -> Unsaved {
        let mut combined = Unsaved::default();
        let mut rewinds = Vec::new();
        let mut restores = Vec::new();
        for (_, inbox) in &self.inboxes {
            let unread = mem::take(&mut *inbox.unread.lock());
            combined.earlier.add_with_prefix(&inbox.prefix, &unread.earlier.added);
            combined.later.add_with_prefix(&inbox.prefix, &unread.later.added);
            rewinds.push(unread.earlier.rewound_to);
            restores.push(unread.restore);
        }
        // If only one component has gone back, the others' curves must not be cut.
        if !rewinds.contains(&None) {
            combined.earlier.rewound_to = rewinds.into_iter().flatten().max();
        }
        if restores.iter().all(Option::is_some) {
            combined.restore = restores.into_iter().flatten().max_by_key(|restore| restore.step);
        } else {
            combined.earlier.append(&mem::take(&mut combined.later));
        }
        // A state that has been replaced records no more.
        self.inboxes.retain(|(metrics, _)| metrics.has_other_handles());
        combined
    }
}

impl Inbox {
    pub fn apply(&self, change: Change<'_>) {
        self.unread.lock().apply(change);
        match change {
            Change::Value { step, name, value } if !self.prefix.is_empty() => {
                let name = &format!("{}{name}", self.prefix);
                self.listener.tell(Change::Value { step, name, value });
            }
            change => self.listener.tell(change),
        }
    }

    pub fn note_restore(&self, restore: Restore) {
        self.listener.tell(Change::Rewind { step: restore.step });
        self.unread.lock().note_restore(restore);
    }
}

impl SharedListener {
    fn tell(&self, change: Change<'_>) {
        if let Some(listener) = &*self.0.lock() {
            listener(change);
        }
    }
}

impl fmt::Debug for SharedListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedListener").finish_non_exhaustive()
    }
}
