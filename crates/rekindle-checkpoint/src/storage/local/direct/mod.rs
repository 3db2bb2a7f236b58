//! Direct I/O, which goes past the page cache.
//!
//! Filling that cache takes most of a save's CPU time, and pushes the training data out of it.
//! In return, each request needs an aligned offset, size and buffer.

mod cache;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::{fs::File, io, ops::Range};

use memmap2::MmapMut;
pub use read::Reader;
use rustix::fs::{Advice, OFlags};
pub use write::write;

/// A multiple of the block size of nearly every disk.
const ALIGNMENT: usize = 4096;

/// Below this, setting up a buffer takes longer than the page cache does.
const SMALLEST_TRANSFER: u64 = 1 << 20;

/// Turns direct I/O on if it pays and the file system has it. Returns whether it did.
pub fn enable_for_write(file: &File, size: u64) -> bool {
    size >= SMALLEST_TRANSFER && set_direct(file, true).is_ok()
}

/// Likewise. Memory is faster than any disk, so what is cached is read from there.
pub fn enable_for_read(file: &File, range: &Range<u64>) -> bool {
    if range.end - range.start < SMALLEST_TRANSFER {
        // Reading ahead would make the next range look cached, and so on through the file.
        let _ = rustix::fs::fadvise(file, 0, None, Advice::Random);
        return false;
    }
    !cache::holds_most_of(file, range) && set_direct(file, true).is_ok()
}

fn set_direct(file: &File, is_direct: bool) -> io::Result<()> {
    let mut flags = rustix::fs::fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, is_direct);
    Ok(rustix::fs::fcntl_setfl(file, flags)?)
}

/// Some file systems accept the flag and then refuse each request, as does a disk with larger
/// blocks. The request is then made through the page cache, like all that follow it.
fn or_buffered<T>(file: &File, mut request: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match request() {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            set_direct(file, false)?;
            request()
        }
        result => result,
    }
}

/// Memory that starts on a page.
fn aligned_buffer(size: usize) -> io::Result<MmapMut> {
    let buffer = MmapMut::map_anon(size)?;
    // A `fork` would make these pages copy-on-write, and a request under way could then fill the
    // child's copy. open(2) names this advice as the remedy.
    buffer.advise(memmap2::Advice::DontFork)?;
    // Huge pages are quicker to pin, and reach the disk in fewer pieces.
    let _ = buffer.advise(memmap2::Advice::HugePage);
    Ok(buffer)
}
