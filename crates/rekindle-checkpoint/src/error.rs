use std::fmt;

use rekindle_state::Difference;
use serde::{Deserialize, Serialize};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint could not be saved, restored or managed.
///
/// The message says what was found, what was expected and what to do. Programs match on
/// [`kind`](Self::kind).
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    differences: Vec<Difference>,
}

/// The kinds of [`Error`] that call for different handling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The checkpoint does not fit the program; see [`Error::differences`]. Nothing has changed.
    Mismatch,
    /// Stored bytes are damaged or missing.
    Corrupt,
    /// The store is part of a larger one, such as a copy that has not finished.
    Incomplete,
    /// A newer writer has taken over the store. This one can never save again, and should exit.
    Fenced,
    /// The store could not be reached, or refused. Nothing was committed; trying again is safe.
    Unavailable,
    /// The store failed while committing, so the checkpoint may or may not be there. The next save
    /// finds out.
    OutcomeUnknown,
    /// The checkpoint was dropped while it was in use. Take the newest, or pin it first.
    Expired,
    /// The store holds no such checkpoint, or the checkpoint no such component.
    NotFound,
    /// Weights or optimizer state hold a NaN or an infinity, and were not saved.
    NonFinite,
    /// Ranks differ in something that they should all have alike. Nothing was committed.
    Drifted,
    /// A rank is dead or late, or the all-gather has failed. This job cannot save again, and should
    /// exit.
    RankLost,
    /// A restore or an update stopped halfway through the live tensors. Restore again.
    Unusable,
    /// The store needs a newer release, a Cargo feature, or something that its server lacks.
    Unsupported,
    /// An argument, or part of the state, cannot be used as it is.
    InvalidInput,
    /// candle or the operating system failed, for instance for lack of memory.
    System,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), differences: Vec::new() }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn mismatch(differences: Vec<Difference>) -> Self {
        rekindle_state::Error::Mismatch(differences).into()
    }

    /// Adds what the caller knows about the consequence or the way on.
    pub(crate) fn advise(mut self, advice: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Every difference behind an [`ErrorKind::Mismatch`]. Empty for other kinds.
    pub fn differences(&self) -> &[Difference] {
        &self.0.differences
    }
}

/// An error on its way to another rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: ErrorKind,
    message: String,
    differences: Vec<[String; 3]>,
}

impl Failure {
    /// The error, as one that `rank` has had.
    pub fn on_rank(mut self, rank: usize) -> Error {
        // One that is only passed on keeps the rank that it came from.
        if !self.message.starts_with("on rank ") {
            self.message.insert_str(0, &format!("on rank {rank}: "));
        }
        self.into()
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let Details { kind, message, differences } = *error.0.clone();
        let differences = differences.into_iter().map(|d| [d.name, d.stored, d.live]).collect();
        Self { kind, message, differences }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, message, differences }: Failure) -> Self {
        let differences = differences.into_iter().map(|[name, a, b]| Difference::new(name, a, b));
        Self(Box::new(Details { kind, message, differences: differences.collect() }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `fn main() -> Result<()>` prints this form, so it is meant for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<rekindle_state::Error> for Error {
    fn from(error: rekindle_state::Error) -> Self {
        use rekindle_state::Error as State;
        let message = error.to_string();
        let (kind, differences) = match error {
            State::Mismatch(differences) => (ErrorKind::Mismatch, differences),
            State::Unusable => (ErrorKind::Unusable, Vec::new()),
            State::Invalid { .. } => (ErrorKind::InvalidInput, Vec::new()),
            _ => (ErrorKind::System, Vec::new()),
        };
        Self(Box::new(Details { kind, message, differences }))
    }
}

impl From<rekindle_runtime::Error> for Error {
    fn from(error: rekindle_runtime::Error) -> Self {
        Self::new(ErrorKind::System, error)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::new(ErrorKind::System, error)
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}
