use std::{
    error::Error as StdError,
    fmt, io,
    path::{Path, PathBuf},
};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model's files could not be read, written or downloaded.
///
/// The message says what was found, what was expected and what to do.
///
/// ```
/// use rekindle_weights::{Base, Error};
///
/// let empty = tempfile::tempdir()?;
/// assert!(matches!(Base::open(&empty), Err(Error::Invalid(_))));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is damaged, an argument cannot be used, or an export would not be the trained model.
    #[error("{0}")]
    Invalid(String),

    /// The base is not the one that the model was trained on.
    #[error("{0}")]
    Mismatch(String),

    /// There is no such model, or it lacks what was asked for.
    #[error("{0}")]
    NotFound(String),

    /// A weight would overflow in the dtype of the export.
    #[error("{0}")]
    NonFinite(String),

    /// The hub could not be reached, has refused, or has sent something other than the file.
    #[error("{0}")]
    Hub(String),

    /// The operating system could not read or write a file.
    #[error("cannot {action} {path:?}: {source}")]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `read`.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// Why it failed.
        source: io::Error,
    },

    /// The [`TensorSource`](crate::TensorSource) of an export has failed.
    #[error(transparent)]
    Source(Box<dyn StdError + Send + Sync>),

    /// A tensor operation failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl Error {
    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::Invalid(message.to_string())
    }

    /// The message is the file's path, and then `problem`.
    pub(crate) fn invalid_file(path: &Path, problem: impl fmt::Display) -> Self {
        Self::Invalid(format!("{path:?} {problem}"))
    }

    pub(crate) fn unreadable(path: &Path, source: io::Error) -> Self {
        Self::Io { action: "read", path: path.to_owned(), source }
    }

    pub(crate) fn unwritable(path: &Path, source: io::Error) -> Self {
        Self::Io { action: "write", path: path.to_owned(), source }
    }
}

#[doc(hidden)]
impl From<rekindle_device::Error> for Error {
    fn from(error: rekindle_device::Error) -> Self {
        Self::Candle(error.into())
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
