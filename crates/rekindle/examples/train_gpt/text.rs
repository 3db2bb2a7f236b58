//! The training data: every window of a text is one sample.

use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use twox_hash::XxHash3_128;

/// Its hash is in the checkpoints of every run that has learnt it, so it must never change.
const BUILT_IN: &str = include_str!("default.txt");

pub struct Text {
    bytes: Vec<u8>,
    window: usize,
}

impl Text {
    /// Reads `path`, or without one takes the built-in text.
    pub fn load(path: Option<&Path>, window: usize) -> Result<Self> {
        let text = match path {
            Some(path) => rekindle::weights::text::read(path)?,
            None => BUILT_IN.to_owned(),
        };
        // A copy saved on Windows is the same text, and resumes the same run.
        let bytes = text.replace("\r\n", "\n").into_bytes();
        ensure!(
            bytes.len() >= window,
            "the text has {} bytes, and needs at least {window}",
            bytes.len()
        );
        Ok(Self { bytes, window })
    }

    pub fn samples(&self) -> usize {
        self.bytes.len() - self.window + 1
    }

    pub fn batch(&self, starts: &[usize], device: &Device) -> candle_core::Result<Tensor> {
        let bytes = starts.iter().flat_map(|&start| &self.bytes[start..start + self.window]);
        Tensor::from_iter(bytes.map(|&byte| u32::from(byte)), device)?
            .reshape((starts.len(), self.window))
    }

    pub fn opening(&self) -> Vec<u8> {
        self.bytes[..self.window.min(8)].to_vec()
    }

    /// Stands for the text in the run's configuration.
    pub fn digest(&self) -> String {
        format!("{} bytes, xxh3 {:032x}", self.bytes.len(), XxHash3_128::oneshot(&self.bytes))
    }
}
