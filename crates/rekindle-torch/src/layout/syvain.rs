//! A store of syvain-training-utils.

use rekindle_checkpoint::{Result, raw::Folder};
use serde::Deserialize;

use rekindle_weights::file_name::stays_in_folder;

use super::read_json;
use crate::{
    archive::{self, Content},
    file::File,
};

pub const POINTER: &str = "checkpoint-manifest-v1.json";

#[derive(Deserialize)]
struct Pointer {
    version: u64,
    checkpoint_key: String,
}

/// Follows the store's pointer to its checkpoint.
pub fn read(folder: &Folder, file: &File) -> Result<Content> {
    let Pointer { version, checkpoint_key } = read_json(file)?;
    if version != 1 {
        return Err(file.unsupported(format_args!("has version {version}, and only 1 is known")));
    }
    let Some(key) = relative_key(&checkpoint_key) else {
        return Err(file.corrupt(format_args!(
            "names {checkpoint_key:?}, which is not under `runs/`; name the .pt file itself"
        )));
    };
    let checkpoint = File::open(folder, &key)?;
    archive::read(&checkpoint)
}

/// The end of a key, from `runs/ID/checkpoints` on. The whole key starts at the root of a bucket,
/// and the folder may have been moved since.
fn relative_key(key: &str) -> Option<String> {
    let segments: Vec<&str> = key.split('/').collect();
    let start =
        segments.windows(3).rposition(|three| matches!(three, ["runs", _, "checkpoints"]))?;
    let relative = &segments[start..];
    if !relative.iter().all(|segment| stays_in_folder(segment)) {
        return None;
    }
    Some(relative.join("/"))
}
