use serde::{Deserialize, Serialize};

use super::sealed::Document;

/// Lies in a store while a copy into it is under way, or has been interrupted.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CopyMarker {
    pub format: u64,
    /// The last log record from before that copy, or 0. The files of later ones may be missing.
    pub complete_to: u64,
}

impl Document for CopyMarker {
    const NAME: &str = "the marker of a copy";
    const NEWEST_VERSION: u64 = 1;
    const SIZE_LIMIT: u64 = 64 << 10;
}
