use std::fmt;

use crate::WrongGradient;

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why training cannot be set up, or cannot take a step.
///
/// # Example
///
/// ```
/// use rekindle_train::{Error, Sampler};
///
/// let error = Sampler::sequential(100, 0).unwrap_err();
/// assert!(matches!(error, Error::Invalid(_)));
/// assert_eq!(error.to_string(), "`batch_size` is 0, and must be 1 or more");
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Trainable parameters that the loss does not reach. No weight has changed.
    #[error(
        "{} got no gradient, and would never train. Most likely the path to the loss crosses an \
         operation that candle cannot differentiate: its LayerNorm, RmsNorm, `softmax_last_dim`, \
         `rope` or `sdpa`. Take those from `rekindle::nn`, and train with `train_step`, which also \
         finds parameters that get only part of their gradient. If it is meant to be so, use \
         `Params::freeze` or `Params::allow_missing_gradients`",
        list_names(parameters)
    )]
    #[non_exhaustive]
    MissingGradient {
        /// Their names, in order.
        parameters: Vec<String>,
    },

    /// A [gradient check](crate::check_gradients) has found gradients that are wrong. No weight has changed.
    #[error(
        "the backward pass disagrees with finite differences: {}{}. {likely_cause}. Take such operations \
         from `rekindle::nn`, and use `nn::stop_gradient` where a gradient is meant to stop",
        list_wrong(parameters),
        note_unexamined(*unexamined)
    )]
    #[non_exhaustive]
    WrongGradients {
        /// In the order of their names.
        parameters: Vec<WrongGradient>,
        /// How many other parameters were left unexamined, to save time on a large model.
        unexamined: usize,
        /// A sentence on where the fault lies, and which operation it is likely to be.
        likely_cause: String,
    },

    /// [`check_gradients`](crate::check_gradients) cannot tell whether the gradients are right.
    #[error("the gradients could not be checked: {reason}")]
    #[non_exhaustive]
    InconclusiveCheck {
        /// Why not, and what to do.
        reason: String,
    },

    /// An optimizer has changed a weight between the forward pass and the backward pass. No weight has
    /// changed since.
    #[error(
        "{} was updated after the forward pass that used it, so the gradients would be wrong. Compute \
         each loss after the step before it, and pass what you keep from an earlier step through \
         `nn::stop_gradient`",
        parameter.as_ref().map_or("a weight of another model".into(), |name| format!("`{name}`"))
    )]
    #[non_exhaustive]
    StaleGraph {
        /// Its name, if it is among the parameters whose gradients were asked for.
        parameter: Option<String>,
    },

    /// A batch's loss or gradient holds a NaN or an infinity. The batch has not counted.
    #[error(
        "{} after step {step}, so the batch was refused and no weight has changed{}",
        describe_non_finite(*loss, parameter.as_deref()),
        advise_on_non_finite(*skipped_in_a_row)
    )]
    #[non_exhaustive]
    NonFinite {
        /// How many updates had been made.
        step: u64,
        /// The batch's loss.
        loss: f64,
        /// The first, by name, whose gradient is not finite.
        parameter: Option<String>,
        /// How many batches just before it were [skipped](crate::NonFinite::Skip).
        skipped_in_a_row: u64,
    },

    /// Another rank could not take its part in the step. No weight has changed.
    #[error("rank {rank} has failed: {message}")]
    #[non_exhaustive]
    OtherRank {
        /// The first that has.
        rank: usize,
        /// Its error.
        message: String,
    },

    /// The ranks could not talk, or are not making the same calls. No weight has changed.
    #[error("the ranks are out of touch: {0}; end the job, and start it again")]
    Collectives(#[source] Box<dyn std::error::Error + Send + Sync>),

    /// A setting or an argument cannot be used as it is.
    #[error("{0}")]
    Invalid(String),

    /// The state is unusable, or cannot be described.
    #[error(transparent)]
    State(#[from] rekindle_state::Error),

    /// The pretrained model cannot be read.
    #[error(transparent)]
    Weights(#[from] rekindle_weights::Error),

    /// The loader cannot make a batch.
    #[error(transparent)]
    Data(#[from] rekindle_data::Error),

    /// A tensor operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

#[doc(hidden)]
impl From<rekindle_device::Error> for Error {
    fn from(error: rekindle_device::Error) -> Self {
        Self::State(error.into())
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            error => Self::wrap(error),
        }
    }
}

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Error::Invalid(message.to_string())
}

/// Fails unless `is_valid`, with "`name` is `value`, and must be `expected`".
pub(crate) fn require(
    is_valid: bool,
    name: &str,
    value: impl fmt::Display,
    expected: &str,
) -> Result<()> {
    if is_valid {
        Ok(())
    } else {
        Err(invalid(format_args!("`{name}` is {value}, and must be {expected}")))
    }
}

pub(crate) fn require_non_negative(name: &str, value: f64) -> Result<()> {
    require((0.0..f64::INFINITY).contains(&value), name, value, "finite and at least 0")
}

pub(crate) fn list_names(names: &[String]) -> String {
    list(names.iter().map(|name| format!("`{name}`")))
}

fn list_wrong(parameters: &[WrongGradient]) -> String {
    list(parameters.iter().map(WrongGradient::to_string))
}

/// The first few items, and how many more there are.
fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let more = items.len().saturating_sub(SHOWN);
    let shown = Vec::from_iter(items.take(SHOWN)).join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

fn note_unexamined(count: usize) -> String {
    if count == 0 { String::new() } else { format!("; {count} others were not examined") }
}

fn describe_non_finite(loss: f64, parameter: Option<&str>) -> String {
    match parameter {
        Some(name) => {
            format!(
                "the gradient of `{name}` holds a NaN, an infinity or a value too large to square, at a loss of {loss},"
            )
        }
        None => format!("the loss is {loss}"),
    }
}

fn advise_on_non_finite(skipped_in_a_row: u64) -> String {
    match skipped_in_a_row {
        0 => "; check the batch and the learning rate, or skip such batches with `with_non_finite`"
            .into(),
        count => format!(
            "; the {count} before it were skipped, which is the limit; check the data, or go on from an \
             earlier checkpoint with a lower learning rate"
        ),
    }
}
