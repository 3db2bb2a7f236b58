//! Many processes, one checkpoint. docs/distributed.md gives the protocol.

mod member;
mod merge;
mod part;
mod resume;
mod run;

use std::{error::Error as StdError, fmt, time::Duration};

use rekindle_runtime::Rank;
pub use run::RankedRun;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{Error, ErrorKind, Result, error::Failure};

type Transport<'a> =
    Box<dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Box<dyn StdError + Send + Sync>> + 'a>;

/// This process's rank, and its way to reach the others, for
/// [`Checkpointer::resume_with_ranks`](crate::Checkpointer::resume_with_ranks).
#[must_use]
pub struct Ranks<'a> {
    rank: Rank,
    all_gather: Transport<'a>,
    timeout: Duration,
    /// Once this is set, the transport is left alone: it might wait for ever.
    lost: Option<Error>,
}

/// What one rank says in one all-gather.
#[derive(Serialize, Deserialize)]
struct Word<'a, T> {
    call: &'a str,
    rank: usize,
    says: Result<T, Failure>,
}

impl<'a> Ranks<'a> {
    /// `all_gather` sends a few bytes to every rank, and returns what each has sent, in the order
    /// of the ranks. Their lengths differ. It is called only on the thread that calls the run.
    pub fn new(
        rank: Rank,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Box<dyn StdError + Send + Sync>> + 'a,
    ) -> Self {
        let all_gather = Box::new(all_gather);
        Self { rank, all_gather, timeout: Duration::from_secs(30 * 60), lost: None }
    }

    /// How long a rank may take to write its share of a save; 30 minutes by default. After that,
    /// nothing is committed and every rank gets [`RankLost`](ErrorKind::RankLost).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Shares `own` with all ranks. If any has an error, all get that of the first.
    pub(crate) fn agree<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.lost.clone().map_or(Ok(()), Err)?;
        let word = Word {
            call,
            rank: self.rank.index(),
            says: own.map_err(|error| Failure::from(&error)),
        };
        let bytes = serde_json::to_vec(&word).map_err(Error::invalid)?;
        let heard = (self.all_gather)(&bytes)
            .map_err(|error| format!("the all-gather has failed: {error}"));
        let said = heard.and_then(|heard| self.understand(call, &heard)).map_err(lost);
        let agreed = said.and_then(|said| {
            said.into_iter()
                .enumerate()
                .map(|(rank, says)| says.map_err(|f: Failure| f.on_rank(rank)))
                .collect()
        });
        self.notice(agreed)
    }

    /// Rank 0's word, which only rank 0 gives.
    fn hear_first<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        own: Result<Option<T>>,
    ) -> Result<T> {
        let first = self.agree(call, own)?.into_iter().next().flatten();
        first.ok_or_else(|| lost("rank 0 has sent no ticket"))
    }

    /// Like [`agree`](Self::agree), for a result that stays with this rank.
    fn all_succeed<T>(&mut self, call: &str, own: Result<T>) -> Result<T> {
        self.agree(call, own.as_ref().map(drop).map_err(Error::clone)).and(own)
    }

    /// Remembers the loss of a rank.
    fn notice<T>(&mut self, result: Result<T>) -> Result<T> {
        let loss = result.as_ref().err().filter(|error| error.kind() == ErrorKind::RankLost);
        self.lost = self.lost.take().or(loss.cloned());
        result
    }

    fn understand<T: DeserializeOwned>(
        &self,
        call: &str,
        heard: &[Vec<u8>],
    ) -> Result<Vec<Result<T, Failure>>, String> {
        let (found, expected) = (heard.len(), self.rank.world_size());
        if found != expected {
            return Err(format!("the all-gather returned {found} messages for {expected} ranks"));
        }
        let read = |(rank, bytes): (usize, &'_ Vec<u8>)| {
            let garbled = |error| {
                format!(
                    "the all-gather did not return the bytes of rank {rank} as they were sent ({error})"
                )
            };
            let word: Word<&RawValue> = serde_json::from_slice(bytes).map_err(garbled)?;
            if word.rank != rank {
                return Err(format!(
                    "the all-gather returned rank {} in the place of rank {rank}",
                    word.rank
                ));
            }
            if word.call != call {
                let own = self.rank.index();
                return Err(format!(
                    "rank {rank} is in `{}`, and rank {own} in `{call}`, but all have to make the same calls",
                    word.call
                ));
            }
            match word.says {
                Ok(says) => serde_json::from_str(says.get()).map(Ok).map_err(garbled),
                Err(failure) => Ok(Err(failure)),
            }
        };
        heard.iter().enumerate().map(read).collect()
    }

    /// Fails unless each rank has the same.
    pub(crate) fn require_alike<T: PartialEq + fmt::Debug>(what: &str, values: &[T]) -> Result<()> {
        let Some(rank) = values.iter().position(|value| *value != values[0]) else { return Ok(()) };
        let (first, other) = (&values[0], &values[rank]);
        let message = format_args!(
            "{what} is {first:?} on rank 0, and {other:?} on rank {rank}; all ranks need the same"
        );
        Err(Error::new(ErrorKind::Drifted, message))
    }
}

fn lost(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::RankLost, format_args!("{cause}; end this job, and start it again"))
}

impl fmt::Debug for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranks")
            .field("rank", &self.rank)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
