//! The other ranks of a job, as the training thread reaches them.

use std::{fmt, time::Duration};

use rekindle_runtime::Rank;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, ErrorKind, Result};

/// The processes that share a [`Run`](crate::Run): [`Solo`], or the [`Ranks`](crate::Ranks) of a job.
///
/// Use it as the bound of a function that takes a run of either kind:
///
/// ```
/// use rekindle_checkpoint::{Processes, Result, Run, Stateful};
///
/// fn end_epoch<P: Processes>(run: &mut Run<P>, state: &impl Stateful) -> Result<()> {
///     run.save(state)?;
///     Ok(())
/// }
/// ```
pub trait Processes: Peers {}

impl<P: Peers> Processes for P {}

pub trait Peers {
    fn rank(&self) -> Rank;

    /// How long a rank may take to write its part of a save.
    fn timeout(&self) -> Duration;

    /// Shares `own` with all ranks, which have to be in the same `call`. If any has an error, all
    /// get that of the first.
    fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        own: Result<T>,
    ) -> Result<Vec<T>>;

    /// Hears of an error that did not come through [`exchange`](Self::exchange).
    fn note_failure(&mut self, error: &Error);

    /// Like [`exchange`](Self::exchange), for a result that stays with this rank.
    fn all_succeed<T>(&mut self, call: &str, own: Result<T>) -> Result<T> {
        let status = own.as_ref().map(drop).map_err(Error::clone);
        self.exchange(call, status)?;
        own
    }

    /// Like [`exchange`](Self::exchange), for a value that only rank 0 has.
    fn broadcast<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        own: Result<Option<T>>,
    ) -> Result<T> {
        let first = self.exchange(call, own)?.into_iter().next().flatten();
        first.ok_or_else(|| rank_lost(format_args!("rank 0 has sent nothing in `{call}`")))
    }
}

/// Marks the [`Run`](crate::Run) of a single process, which has no other rank to ask.
#[derive(Debug)]
#[non_exhaustive]
pub struct Solo;

impl Peers for Solo {
    fn rank(&self) -> Rank {
        Rank::SOLO
    }

    fn timeout(&self) -> Duration {
        Duration::MAX
    }

    fn exchange<T>(&mut self, _: &str, own: Result<T>) -> Result<Vec<T>> {
        Ok(vec![own?])
    }

    fn note_failure(&mut self, _: &Error) {}
}

/// Fails unless each rank has the same value.
pub fn require_alike<T: PartialEq + fmt::Debug>(
    what: &str,
    values: impl IntoIterator<Item = T>,
) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let Some((_, first)) = values.next() else { return Ok(()) };
    let Some((rank, other)) = values.find(|(_, value)| *value != first) else { return Ok(()) };
    let message = format_args!(
        "{what} is {first:?} on rank 0, and {other:?} on rank {rank}; all ranks need the same"
    );
    Err(Error::new(ErrorKind::Drifted, message))
}

pub fn rank_lost(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::RankLost, format_args!("{cause}; end this job, and start it again"))
}
