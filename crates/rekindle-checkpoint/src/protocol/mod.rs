//! Who may write to a store, what it holds, and what may be deleted. It knows no tensors.

pub mod claim;
pub mod documents;
pub mod expiry;
pub mod info;
pub mod log;
pub mod mailbox;
pub mod recorder;
pub mod retention;
mod segment_writer;
pub mod segments;
pub mod sweep;
pub mod unlisted;
pub mod writer;
