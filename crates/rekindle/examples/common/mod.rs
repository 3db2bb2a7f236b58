//! What the fine-tuning examples have in common.

pub mod console;
pub mod hub;

use std::{fs, path::Path};

use anyhow::{Context, Error, Result};
use tokenizers::Tokenizer;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// A copy that was saved on Windows is the same text, and resumes the same run.
pub fn decode(bytes: &[u8]) -> String {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        console::note("A file is not all UTF-8; the bytes that are not were replaced.");
    }
    text.replace("\r\n", "\n")
}

pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join(hub::TOKENIZER);
    let mut tokenizer = Tokenizer::from_bytes(read(&path)?)
        .map_err(Error::msg)
        .with_context(|| format!("{} is not a tokenizer", path.display()))?;
    // The file may hold what its makers used, and would then cut a long text in silence.
    tokenizer.with_truncation(None).map_err(Error::msg)?.with_padding(None);
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, false).map_err(Error::msg)?.get_ids().to_vec())
}
