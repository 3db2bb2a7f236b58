use std::fmt;

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why training cannot be set up, or cannot take a step.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Trainable parameters that the loss does not reach. No weight has changed.
    #[error(
        "{} got no gradient, and would never train. Most likely the path to the loss crosses an \
         operation that candle cannot differentiate: its LayerNorm or RmsNorm (use rekindle's), \
         `softmax_last_dim` (use `softmax`), `rope` (use `rope_slow`) or `sdpa`. If it is meant \
         to be so, use `Params::freeze` or `Params::allow_missing_gradients`",
        some_of(parameters)
    )]
    #[non_exhaustive]
    MissingGradient {
        /// Their names, in order.
        parameters: Vec<String>,
    },

    /// A setting or an argument cannot be used as it is.
    #[error("{0}")]
    Invalid(String),

    /// The state is unusable, or cannot be described.
    #[error(transparent)]
    State(#[from] rekindle_state::Error),

    /// A tensor operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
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

fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
