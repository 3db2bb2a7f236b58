use std::{
    error::Error as StdError,
    fmt, io,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use rekindle_state::Difference;
use serde::{Deserialize, Serialize};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint could not be saved, restored or managed.
///
/// The message says what was found, what was expected and what to do. Programs match on
/// [`kind`](Self::kind). Where the system, a server or candle has failed, the message quotes that
/// failure, and [`source`](StdError::source) returns it. Neither holds a secret.
///
/// ```
/// use std::{error::Error, io};
///
/// use rekindle_checkpoint::{ErrorKind, Store};
///
/// let error = Store::open("no/such/store")?.head().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Unavailable);
/// let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
/// assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::NotFound));
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    differences: Vec<Difference>,
    rank: Option<usize>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    /// Whether the store may only be away for a while.
    is_outage: bool,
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
        Self(Box::new(Details {
            kind,
            message: message.to_string(),
            differences: Vec::new(),
            rank: None,
            source: None,
            is_outage: false,
        }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn mismatch(differences: Vec<Difference>) -> Self {
        rekindle_state::Error::Mismatch(differences).into()
    }

    /// For a mismatch to which the usual advice does not apply.
    pub(crate) fn with_message(mut self, message: impl fmt::Display) -> Self {
        self.0.message = message.to_string();
        self
    }

    /// Keeps the failure that the message has quoted.
    pub(crate) fn caused_by(mut self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        self.0.source = Some(Arc::from(source.into()));
        self
    }

    /// An error that is only passed on keeps the rank that it came from.
    pub(crate) fn on_rank(mut self, rank: usize) -> Self {
        self.0.rank.get_or_insert(rank);
        self
    }

    /// Adds what the caller knows about the consequence or the way on.
    pub(crate) fn advise(mut self, advice: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    /// The same failure as another kind, after what it means to the caller.
    pub(crate) fn reword(mut self, kind: ErrorKind, meaning: impl fmt::Display) -> Self {
        self.0.kind = kind;
        self.0.message = format!("{meaning}: {}", self.0.message);
        self
    }

    pub(crate) fn mark_as_outage(mut self) -> Self {
        self.0.is_outage = true;
        self
    }

    /// Whether waiting may help, which it does not with a full disk or a wrong key.
    pub(crate) fn is_outage(&self) -> bool {
        self.0.is_outage
    }

    pub(crate) fn is_storage_full(&self) -> bool {
        let cause = self.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        let kind = cause.map(io::Error::kind);
        matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    /// Whether it is about what is stored, and not about the way there.
    pub(crate) fn is_damage(&self) -> bool {
        matches!(self.kind(), ErrorKind::Corrupt | ErrorKind::Incomplete)
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Every difference behind an [`ErrorKind::Mismatch`]. Empty for other kinds.
    pub fn differences(&self) -> &[Difference] {
        &self.0.differences
    }

    /// The rank on which it happened, if the ranks of a job have told each other of it. The other
    /// ranks get its kind and message, but not its source.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }
}

// A source is only ever read, so a panic cannot leave one half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rank) = self.0.rank {
            write!(f, "on rank {rank}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

// `fn main() -> Result<()>` prints this form, so it is meant for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        let source = self.0.source.as_deref()?;
        Some(source)
    }
}

impl From<rekindle_state::Error> for Error {
    fn from(error: rekindle_state::Error) -> Self {
        use rekindle_state::Error as State;
        let message = error.to_string();
        match error {
            State::Mismatch(differences) => {
                let mut error = Self::new(ErrorKind::Mismatch, message);
                error.0.differences = differences;
                error
            }
            State::Unusable => Self::new(ErrorKind::Unusable, message),
            State::Invalid { .. } => Self::invalid(message),
            State::Candle(source) => Self::new(ErrorKind::System, message).caused_by(source),
            source => Self::new(ErrorKind::System, message).caused_by(source),
        }
    }
}

#[doc(hidden)]
impl From<rekindle_device::Error> for Error {
    fn from(error: rekindle_device::Error) -> Self {
        use rekindle_device::Error as Device;
        let message = error.to_string();
        match error {
            Device::Invalid { .. } => Self::invalid(message),
            Device::OutOfMemory { source, .. } => {
                Self::new(ErrorKind::System, message).caused_by(source)
            }
            Device::Candle(source) => source.into(),
        }
    }
}

impl From<rekindle_weights::Error> for Error {
    fn from(error: rekindle_weights::Error) -> Self {
        use rekindle_weights::Error as Weights;
        let message = error.to_string();
        match error {
            Weights::Invalid(_) => Self::invalid(message),
            Weights::Mismatch(_) => Self::new(ErrorKind::Mismatch, message),
            Weights::NotFound(_) => Self::new(ErrorKind::NotFound, message),
            Weights::NonFinite(_) => Self::new(ErrorKind::NonFinite, message),
            Weights::Hub(_) => Self::new(ErrorKind::Unavailable, message),
            Weights::Io { source, .. } => Self::new(ErrorKind::System, message).caused_by(source),
            Weights::Source(source) => match source.downcast::<Self>() {
                Ok(own) => *own,
                Err(source) => Self::new(ErrorKind::System, message).caused_by(source),
            },
            source => Self::new(ErrorKind::System, message).caused_by(source),
        }
    }
}

impl From<rekindle_runtime::Error> for Error {
    fn from(error: rekindle_runtime::Error) -> Self {
        Self::new(ErrorKind::System, &error).caused_by(error)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::new(ErrorKind::System, &error).caused_by(error)
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

/// An error on its way to another rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: ErrorKind,
    message: String,
    /// Each as its name, what is stored, and what is live.
    differences: Vec<[String; 3]>,
    rank: Option<usize>,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let mut differences = Vec::new();
        for difference in error.differences().iter().cloned() {
            differences.push([difference.name, difference.stored, difference.live]);
        }
        let message = error.0.message.clone();
        Self { kind: error.kind(), message, differences, rank: error.rank() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let mut error = Self::new(failure.kind, failure.message);
        error.0.rank = failure.rank;
        for [name, stored, live] in failure.differences {
            error.0.differences.push(Difference::new(name, stored, live));
        }
        error
    }
}
