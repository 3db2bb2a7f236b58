use std::{
    fmt, io,
    ops::Range,
    path::{Path, PathBuf},
};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What your own reading, augmentation and collation fail with. `?` turns any error into it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why data cannot be opened, or a batch cannot be made.
///
/// # Example
///
/// ```
/// use rekindle_data::{Error, Loader, from_fn};
///
/// let lines = ["1", "2", "three"];
/// let numbers = from_fn(3, move |index, _| Ok(lines[index].parse::<u32>()?));
/// let error = Loader::new(numbers).batch(3).next_batch().unwrap_err();
/// assert!(matches!(error, Error::Item { index: 2, .. }));
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A path or a pattern names no file.
    #[error("no file matches `{}`; check the path and the working directory", pattern.display())]
    #[non_exhaustive]
    NoFiles {
        /// As it was given.
        pattern: PathBuf,
    },

    /// A token file has no header, so nothing says how wide its tokens are.
    #[error(
        "`{}` has no header and no `.idx` beside it, so the width of its tokens is unknown; look up \
         which the tool that wrote it uses, and give that to `Tokens::open_with_width`: `Width::U32` \
         for a vocabulary of over 65,536, and often `Width::U16` for a smaller one",
        path.display()
    )]
    #[non_exhaustive]
    UnknownWidth {
        /// The file.
        path: PathBuf,
    },

    /// A file is empty or cut, does not hold tokens, or has changed since it was opened.
    #[error("`{}` {problem}", path.display())]
    #[non_exhaustive]
    BadFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it, and what to do.
        problem: String,
    },

    /// The system cannot read a file or a directory.
    #[error("cannot read `{}`: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },

    /// Reading an item failed or panicked. The batch has not counted.
    #[error("cannot read item {index} of source `{source_name}`, for batch {batch}: {cause}")]
    #[non_exhaustive]
    Item {
        /// Its source in the [`Mixture`](crate::Mixture), or `main` without one.
        source_name: String,
        /// Its index in that source.
        index: usize,
        /// The [number](crate::Loader::batches) of the batch.
        batch: u64,
        /// The data set's error, or the panic's message.
        cause: BoxError,
    },

    /// Collation failed or panicked. The batch has not counted.
    #[error("cannot collate batch {batch}, of the items {indices:?}: {cause}")]
    #[non_exhaustive]
    Collate {
        /// The [number](crate::Loader::batches) of the batch.
        batch: u64,
        /// Each item's index in its source.
        indices: Vec<usize>,
        /// The collation's error, or the panic's message.
        cause: BoxError,
    },

    /// Batches that are to be [skipped](crate::Loader::skip_batches) have been taken already.
    #[error(
        "cannot skip batches {batches:?}: the run is at batch {next_batch}, and has already taken \
         some or all of them; roll back to a checkpoint before them, or stop asking to skip them"
    )]
    #[non_exhaustive]
    AlreadyTaken {
        /// The range that was asked for.
        batches: Range<u64>,
        /// Where the run is.
        next_batch: u64,
    },

    /// A setting or an argument cannot be used as it is.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::Invalid(message.to_string())
    }

    pub(crate) fn bad_file(path: &Path, problem: impl fmt::Display) -> Self {
        Self::BadFile { path: path.to_owned(), problem: problem.to_string() }
    }

    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}
