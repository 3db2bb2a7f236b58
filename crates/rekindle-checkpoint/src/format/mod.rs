//! What is stored, as docs/format.md describes it: no I/O, and no candle. None of it is public.

mod ancestry;
mod copy_marker;
mod dtype;
mod entry;
mod envelope;
mod hash;
mod id;
pub mod manifest;
mod pointer;
pub mod private;
pub mod record;
mod rule;
pub mod sealed;
pub mod segment;
pub mod shard;
mod validate;

pub use ancestry::Ancestry;
pub use copy_marker::CopyMarker;
pub use dtype::Dtype;
pub use entry::Entry;
pub use envelope::Envelope;
pub use hash::Hash;
pub use id::Id;
pub use manifest::Manifest;
pub use pointer::Pointer;
pub use record::{Kind, Record};
pub use rule::Rule;
pub use segment::Segment;

pub const LOG: &str = "log";
pub const CHECKPOINTS: &str = "checkpoints";
pub const HISTORY: &str = "history";
pub const RANKS: &str = "ranks";
pub const MANIFEST: &str = "manifest.json";
pub const COPY_MARKER: &str = "copy.json";
pub const POINTER: &str = "latest.json";

/// Has a type stored as the text of its `Display` and `FromStr`.
macro_rules! stored_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
use stored_as_text;
