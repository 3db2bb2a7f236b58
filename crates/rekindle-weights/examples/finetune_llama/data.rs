//! The samples: windows of a text, or prompts with their completions.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;
use twox_hash::XxHash3_128;

use crate::{chat::Chat, common};

/// Its hash is in the checkpoints of every run that has learnt it, so it must never change.
const BUILT_IN: &str = include_str!("default.jsonl");
/// The tokens that a window of plain text predicts.
const WINDOW: usize = 128;
/// One sample in so many is kept back for validation.
const VALIDATION_SHARE: usize = 10;
const MAX_VALIDATION_SAMPLES: usize = 16;
/// The loss ignores this label.
const IGNORED: i64 = -100;

#[derive(Serialize)]
pub struct Sample {
    pub tokens: Vec<u32>,
    /// How many of the tokens are given, and not learnt. At least the first is.
    pub given: usize,
}

#[derive(Serialize)]
pub struct Data {
    pub training: Vec<Sample>,
    pub validation: Vec<Sample>,
    pub is_chat: bool,
}

#[derive(Deserialize)]
struct Pair {
    prompt: String,
    completion: String,
}

impl Data {
    /// `path` is `None` for the built-in pairs. No sample is longer than `max_tokens`.
    pub fn load(
        path: Option<&Path>,
        folder: &Path,
        tokenizer: &Tokenizer,
        max_tokens: usize,
    ) -> Result<Self> {
        let text = match path {
            Some(path) => common::read_text(path)?,
            None => BUILT_IN.to_owned(),
        };
        let is_chat = is_json_lines(path, &text);
        let samples = if is_chat {
            let name = path.unwrap_or(Path::new("the built-in data")).display();
            pairs(&text, &Chat::new(folder, tokenizer)?, max_tokens)
                .with_context(|| format!("in {name}"))?
        } else {
            windows(&common::encode(tokenizer, &text, false)?, WINDOW.min(max_tokens))
        };
        ensure!(
            samples.len() >= 2,
            "the text gives {} sample(s), and needs one to learn and one to validate",
            samples.len()
        );

        let spacing =
            VALIDATION_SHARE.min(samples.len()).max(samples.len() / MAX_VALIDATION_SAMPLES);
        let mut data = Self { training: Vec::new(), validation: Vec::new(), is_chat };
        for (number, sample) in (1..).zip(samples) {
            if number % spacing == 0 {
                data.validation.push(sample);
            } else {
                data.training.push(sample);
            }
        }
        Ok(data)
    }

    pub fn digest(&self) -> Result<String> {
        Ok(format!("{:032x}", XxHash3_128::oneshot(&serde_json::to_vec(self)?)))
    }
}

impl Sample {
    /// How many tokens its loss is the mean over.
    pub fn learnt(&self) -> usize {
        self.tokens.len() - self.given
    }

    /// The model's input and its labels, as a batch of one.
    pub fn tensors(&self, device: &Device) -> candle_core::Result<(Tensor, Tensor)> {
        let mut labels = vec![IGNORED; self.given - 1];
        labels.extend(self.tokens[self.given..].iter().map(|&token| i64::from(token)));
        let inputs = Tensor::new(&self.tokens[..labels.len()], device)?;
        Ok((inputs.unsqueeze(0)?, Tensor::new(labels, device)?.unsqueeze(0)?))
    }
}

fn is_json_lines(path: Option<&Path>, text: &str) -> bool {
    let extension = path.and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
    let first_line = text.trim_start().lines().next().unwrap_or_default();
    matches!(extension.to_str(), Some("jsonl" | "ndjson" | "json"))
        || (first_line.starts_with('{') && first_line.contains("\"prompt\""))
}

fn pairs(text: &str, chat: &Chat, max_tokens: usize) -> Result<Vec<Sample>> {
    let form = r#"{"prompt": "…", "completion": "…"}"#;
    common::parse_lines(text, form, |row| pair(row, chat, max_tokens))
}

fn pair(Pair { prompt, completion }: Pair, chat: &Chat, max_tokens: usize) -> Result<Sample> {
    ensure!(!completion.trim().is_empty(), "its completion is empty");
    let (mut tokens, answer) = chat.encode(&prompt, &completion)?;
    let given = tokens.len();
    ensure!(given > 0, "its prompt is empty");
    tokens.extend(answer);
    ensure!(
        tokens.len() <= max_tokens,
        "it has {} tokens, and the model takes {max_tokens}",
        tokens.len()
    );
    Ok(Sample { tokens, given })
}

/// Each window starts on the last token of the one before, so that every token is learnt once. A
/// short text is halved.
fn windows(tokens: &[u32], length: usize) -> Vec<Sample> {
    let predicted = tokens.len().saturating_sub(1);
    let length = length.min(predicted.div_ceil(2)).max(1);
    let window = |start: usize| Sample {
        tokens: tokens[start..=predicted.min(start + length)].to_vec(),
        given: 1,
    };
    (0..predicted).step_by(length).map(window).collect()
}
