//! Edits the source trees that checks lay out under `target`.

use std::{fs, path::Path};

use anyhow::Result;
use toml_edit::DocumentMut;

/// Makes an empty folder, in place of whatever was there.
pub fn recreate_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

pub fn read_toml(path: impl AsRef<Path>) -> Result<DocumentMut> {
    Ok(fs::read_to_string(path)?.parse()?)
}
