//! The samples: texts with their labels.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;
use twox_hash::XxHash3_128;

use crate::common;

/// Reports of trouble with a training run, written and labelled by a language model. Their hash is
/// in the checkpoints of every run that has learnt them, so they must never change.
const BUILT_IN: &str = include_str!("default.jsonl");

#[derive(Serialize)]
pub struct Data {
    /// In the order of the classifier's logits.
    pub labels: Vec<String>,
    pub samples: Vec<Sample>,
}

#[derive(Serialize)]
pub struct Sample {
    tokens: Vec<u32>,
    label: String,
}

#[derive(Deserialize)]
struct Row {
    text: String,
    label: Label,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a label has to be a name or a whole number")]
enum Label {
    Name(String),
    Number(i64),
}

impl Data {
    /// `path` is `None` for the built-in reports. No sample is longer than `max_tokens`.
    pub fn load(path: Option<&Path>, tokenizer: &Tokenizer, max_tokens: usize) -> Result<Self> {
        let text = path.map_or_else(|| Ok(BUILT_IN.to_owned()), common::read_text)?;
        let name = path.unwrap_or(Path::new("the built-in data")).display();
        let form = r#"{"text": "…", "label": "…"}"#;
        let samples =
            common::parse_lines(&text, form, |row| Sample::new(row, tokenizer, max_tokens))
                .with_context(|| format!("in {name}"))?;

        let labels = BTreeSet::from_iter(samples.iter().map(|sample| sample.label.clone()));
        ensure!(labels.len() >= 2, "{name} has the labels {labels:?}, and needs at least two");
        Ok(Self { labels: Vec::from_iter(labels), samples })
    }

    /// A sample's tokens and the index of its label, as a batch of one.
    pub fn tensors(&self, index: usize, device: &Device) -> candle_core::Result<(Tensor, Tensor)> {
        let Sample { tokens, label } = &self.samples[index];
        let label = self.labels.partition_point(|other| other < label) as u32;
        Ok((Tensor::new(&tokens[..], device)?.unsqueeze(0)?, Tensor::new(&[label], device)?))
    }

    pub fn digest(&self) -> Result<String> {
        Ok(format!("{:032x}", XxHash3_128::oneshot(&serde_json::to_vec(self)?)))
    }
}

impl Sample {
    fn new(row: Row, tokenizer: &Tokenizer, max_tokens: usize) -> Result<Self> {
        let label = match row.label {
            Label::Name(name) => name.trim().to_owned(),
            Label::Number(number) => number.to_string(),
        };
        ensure!(!label.is_empty(), "its label is empty");
        ensure!(!row.text.trim().is_empty(), "its text is empty");
        let tokens = common::encode(tokenizer, &row.text, true)?;
        let count = tokens.len();
        ensure!(count <= max_tokens, "it has {count} tokens, and the model takes {max_tokens}");
        Ok(Self { tokens, label })
    }
}
