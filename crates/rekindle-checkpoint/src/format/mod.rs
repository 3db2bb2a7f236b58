//! What is stored, as docs/format.md describes it. None of these types is public.

mod hash;
mod id;
pub mod manifest;
pub mod private;
pub mod sealed;
pub mod shard;

use std::{
    hash::{BuildHasher, RandomState},
    time::SystemTime,
};

pub use hash::Hash;
pub use id::Id;
pub use manifest::Manifest;

/// The version that this release writes, and the newest that it reads.
pub const VERSION: u64 = 1;

pub const LOG: &str = "log";
pub const CHECKPOINTS: &str = "checkpoints";
pub const RANKS: &str = "ranks";
pub const MANIFEST: &str = "manifest.json";
pub const POINTER: &str = "latest.json";

/// A number that no other writer picks, whatever the program has seeded.
pub fn nonce() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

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
