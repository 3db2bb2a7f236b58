//! A model's files, from a folder or from the Hugging Face hub.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";

/// `model` itself if it is a folder. Otherwise it is a name on the hub, and is downloaded once.
pub fn folder(model: &Path, downloads: &Path) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.to_owned());
    }
    let name = model.to_string_lossy();
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(name.split('/').all(is_word), "{name:?} is neither a folder nor a name on the hub");
    let folder = downloads.join(model);
    for file in [CONFIG, TOKENIZER, WEIGHTS].into_iter().filter(|file| !folder.join(file).exists())
    {
        let (url, partial) =
            (format!("https://huggingface.co/{name}/resolve/main/{file}"), folder.join("partial"));
        eprintln!("Downloading {url}");
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--progress-bar", "--create-dirs", &url, "--output"]);
        let status = curl
            .arg(&partial)
            .status()
            .context("cannot start curl; install it, or give a folder")?;
        ensure!(status.success(), "{name:?} is not a folder, and {url} cannot be downloaded");
        fs::rename(partial, folder.join(file))?;
    }
    Ok(folder)
}
