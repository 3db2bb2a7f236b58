//! What the model has learnt: its loss on samples that it has not seen, and an answer to read.

use anyhow::{Error, Result};
use candle_core::{Device, Tensor};
use tokenizers::Tokenizer;

use crate::{
    common::console::note,
    data::{Data, Sample},
    model::Llama,
};

const MAX_ANSWER_TOKENS: usize = 48;
/// How much of a plain text the model is given to go on from.
const OPENING_TOKENS: usize = 12;

/// The mean over all their tokens.
pub fn loss(model: &Llama, samples: &[Sample], device: &Device) -> Result<f64> {
    let mut sum = 0.;
    for sample in samples {
        let (tokens, labels) = sample.tensors(device)?;
        let mean = model.loss(&tokens, &labels)?.to_scalar::<f32>()?;
        sum += f64::from(mean) * sample.learnt() as f64;
    }
    Ok(sum / samples.iter().map(Sample::learnt).sum::<usize>() as f64)
}

/// Shows how the model goes on from the first sample's prompt, always by its likeliest token.
pub fn show_answer(
    title: &str,
    model: &Llama,
    data: &Data,
    tokenizer: &Tokenizer,
    device: &Device,
) -> Result<()> {
    let sample = &data.training[0];
    let given = if data.is_chat { sample.given } else { OPENING_TOKENS.min(sample.tokens.len()) };
    let end_of_turn = sample.tokens.last().filter(|_| data.is_chat);

    let mut tokens = sample.tokens[..given].to_vec();
    for _ in 0..MAX_ANSWER_TOKENS {
        let inputs = Tensor::new(tokens.as_slice(), device)?.unsqueeze(0)?;
        let next: u32 =
            model.logits(&inputs, tokens.len() - 1)?.flatten_all()?.argmax(0)?.to_scalar()?;
        if Some(&next) == end_of_turn {
            break;
        }
        tokens.push(next);
    }
    note(title);
    for line in tokenizer.decode(&tokens, true).map_err(Error::msg)?.lines() {
        note(format_args!("  | {}", line.replace(char::is_control, " ")));
    }
    Ok(())
}
