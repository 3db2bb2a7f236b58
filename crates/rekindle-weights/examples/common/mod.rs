//! What the fine-tuning examples have in common.

#[path = "../../../rekindle/examples/common/console.rs"]
pub mod console;
pub mod source;

use std::path::Path;

use anyhow::{Context, Error, Result};
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

/// A copy that was saved on Windows is the same text, and resumes the same run.
pub fn read_text(path: &Path) -> Result<String> {
    Ok(rekindle::weights::text::read(path)?.replace("\r\n", "\n"))
}

/// Turns each line of JSON Lines into a sample. `form` shows what a line should look like.
pub fn parse_lines<Row: DeserializeOwned, Sample>(
    text: &str,
    form: &str,
    mut make_sample: impl FnMut(Row) -> Result<Sample>,
) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let row = serde_json::from_str(line).map_err(|error| {
            // serde_json is given one line, so its own line number would mislead.
            let problem = error.to_string().replace("at line 1 column", "at column");
            anyhow::anyhow!("expected {form} on one line, but: {problem}")
        });
        samples.push(row.and_then(&mut make_sample).with_context(|| format!("line {number}"))?);
    }
    Ok(samples)
}

pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut tokenizer = Tokenizer::from_bytes(rekindle::weights::text::read(&path)?)
        .map_err(Error::msg)
        .with_context(|| format!("{} is not a tokenizer", path.display()))?;
    // The file may hold what its makers used, and would then cut a long text in silence.
    tokenizer.with_truncation(None).map_err(Error::msg)?.with_padding(None);
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, adds_special_tokens).map_err(Error::msg)?.get_ids().to_vec())
}
