//! The user's all-gather, as a way to reach the [`Peers`]. docs/distributed.md gives the protocol.

use std::{error::Error as StdError, fmt, time::Duration};

use rekindle_runtime::{Collectives, Rank};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::peers::{Peers, rank_lost};
use crate::{Error, ErrorKind, Result, base::error::Failure};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

type AllGather<'a> =
    Box<dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Box<dyn StdError + Send + Sync>> + 'a>;

/// This process's rank, and its way to reach the others, for
/// [`Checkpointer::resume_with_ranks`](crate::Checkpointer::resume_with_ranks).
///
/// ```
/// use std::time::Duration;
///
/// use rekindle_checkpoint::{Checkpointer, Ranks, Store, Value, runtime::Rank};
///
/// // With one rank, an all-gather returns that rank's own bytes.
/// let all_gather = |bytes: &[u8]| Ok(vec![bytes.to_vec()]);
/// let ranks = Ranks::new(Rank::SOLO, all_gather).timeout(Duration::from_secs(600));
/// let run = Checkpointer::new(&Store::memory(), "demo").resume_with_ranks(ranks, &mut Value(0))?;
/// assert!(run.resumed().is_none());
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
#[must_use]
pub struct Ranks<'a> {
    rank: Rank,
    all_gather: AllGather<'a>,
    timeout: Duration,
    /// Once this is set, the all-gather is left alone: it might wait for ever.
    lost: Option<Error>,
}

/// What one rank sends in one all-gather.
#[derive(Serialize, Deserialize)]
struct Message<'a, T> {
    call: &'a str,
    rank: usize,
    payload: Result<T, Failure>,
}

impl<'a> Ranks<'a> {
    /// `all_gather` sends a few bytes to every rank, and returns what each has sent, in the order
    /// of the ranks. Their lengths differ. It is called only on the thread that calls the run.
    pub fn new(
        rank: Rank,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Box<dyn StdError + Send + Sync>> + 'a,
    ) -> Self {
        Self { rank, all_gather: Box::new(all_gather), timeout: DEFAULT_TIMEOUT, lost: None }
    }

    /// With the rank and the all-gather of `collectives`.
    pub fn over(collectives: impl Collectives + 'a) -> Self {
        Self::new(collectives.rank(), move |bytes| collectives.all_gather(bytes))
    }

    /// How long a rank may take to write its share of a save; 30 minutes by default. After that,
    /// nothing is committed and every rank gets [`RankLost`](ErrorKind::RankLost). The time starts
    /// again after an [outage](crate::Checkpointer::tolerate_outages).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let own_error = own.as_ref().err().cloned();
        let payload = own.map_err(|error| Failure::from(&error));
        let message = Message { call, rank: self.rank.index(), payload };
        let bytes = serde_json::to_vec(&message).map_err(Error::invalid)?;
        let received = (self.all_gather)(&bytes).map_err(|error| {
            rank_lost(format!("the all-gather has failed: {error}")).caused_by(error)
        })?;
        if received.len() != self.rank.world_size() {
            return Err(rank_lost(format_args!(
                "the all-gather returned {} messages for {} ranks",
                received.len(),
                self.rank.world_size()
            )));
        }

        // All are decoded first, since a rank that is out of step is worse than any failure.
        let mut payloads = Vec::new();
        for (sender, bytes) in received.iter().enumerate() {
            payloads.push(self.decode(call, sender, bytes)?);
        }
        let mut values = Vec::new();
        for (sender, payload) in payloads.into_iter().enumerate() {
            match payload {
                Ok(value) => values.push(value),
                Err(failure) => {
                    // A rank's own error still has its source.
                    let own_error = own_error.filter(|_| sender == self.rank.index());
                    return Err(own_error.unwrap_or(failure.into()).on_rank(sender));
                }
            }
        }
        Ok(values)
    }

    fn decode<T: DeserializeOwned>(
        &self,
        call: &str,
        sender: usize,
        bytes: &[u8],
    ) -> Result<Result<T, Failure>> {
        let garbled = |error| {
            rank_lost(format_args!(
                "the all-gather did not return the bytes of rank {sender} as they were sent ({error})"
            ))
        };
        let message: Message<&RawValue> = serde_json::from_slice(bytes).map_err(garbled)?;
        if message.rank != sender {
            return Err(rank_lost(format_args!(
                "the all-gather returned rank {} in the place of rank {sender}",
                message.rank
            )));
        }
        if message.call != call {
            return Err(rank_lost(format_args!(
                "rank {sender} is in `{}`, and rank {} in `{call}`, but all have to make the same \
                 calls",
                message.call,
                self.rank.index()
            )));
        }
        match message.payload {
            Ok(json) => serde_json::from_str(json.get()).map(Ok).map_err(garbled),
            Err(failure) => Ok(Err(failure)),
        }
    }
}

impl Peers for Ranks<'_> {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        if let Some(lost) = &self.lost {
            return Err(lost.clone());
        }
        self.gather(call, own).inspect_err(|error| self.note_failure(error))
    }

    fn note_failure(&mut self, error: &Error) {
        if error.kind() == ErrorKind::RankLost && self.lost.is_none() {
            self.lost = Some(error.clone());
        }
    }
}

impl fmt::Debug for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranks")
            .field("rank", &self.rank)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
