//! What the file system says of a file, by which a change shows without reading it.

use std::{
    fs::Metadata,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// The kernel takes a file's times from a clock that ticks at least every 10 ms.
const TICK: Duration = Duration::from_millis(20);
/// Some file systems keep only whole seconds, and FAT every other one.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// Times are in nanoseconds since 1970. Any write changes a stamp, and so does a mere `touch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    modified: u64,
    /// The inode's `ctime`. Unlike `modified`, no program can set it back.
    changed: u64,
    inode: u64,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        let modified = metadata.modified().map_or(0, nanoseconds);
        let (changed, inode) = change_time_and_inode(metadata).unwrap_or((modified, 0));
        Self { size: metadata.len(), modified, changed, inode }
    }

    /// Whether this is another file with the same size and time, as `cp -p` and `rsync -a` make.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.inode != other.inode && self.size == other.size && self.modified == other.modified
    }

    /// Waits until a write would give the file another stamp. Only a file that has just been written
    /// needs that.
    pub fn wait_until_settled(&self) {
        let has_whole_seconds = self.changed.is_multiple_of(1_000_000_000);
        let tick = if has_whole_seconds { COARSE_TICK } else { TICK };
        if let Some(age) = nanoseconds(SystemTime::now()).checked_sub(self.changed) {
            thread::sleep(tick.saturating_sub(Duration::from_nanos(age)));
        }
    }
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

#[cfg(unix)]
fn change_time_and_inode(metadata: &Metadata) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    let seconds = u64::try_from(metadata.ctime()).ok()?;
    let changed = Duration::new(seconds, metadata.ctime_nsec() as u32);
    Some((changed.as_nanos() as u64, metadata.ino()))
}

#[cfg(not(unix))]
fn change_time_and_inode(_: &Metadata) -> Option<(u64, u64)> {
    None
}
