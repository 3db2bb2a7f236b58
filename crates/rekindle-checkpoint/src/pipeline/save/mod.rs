//! From live tensors to shards, and to the part of a manifest that describes them.

mod capture;
mod merge;
mod part;
mod read_back;
mod reuse;
mod shards;
mod snapshot;
mod unchanged;
mod write_plan;

pub use capture::{Blob, Capture, Loader, Name, Source};
pub use merge::{Contents, merge};
pub use part::Part;
pub use read_back::ReadBack;
pub use reuse::Baseline;
pub use write_plan::WritePlan;
