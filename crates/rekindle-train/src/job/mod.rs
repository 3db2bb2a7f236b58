//! What the ranks of a data-parallel job decide together. Each rank computes every decision from the
//! same messages in the same order, so all come to the same bits.

mod buckets;

use rekindle_runtime::{Collectives, Rank};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

pub struct Job(Box<dyn Collectives + Send + Sync>);

/// A number that stays exact in JSON, also if it is not finite.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Exact(u64);

/// What one rank sends in one all-gather.
#[derive(Serialize, Deserialize)]
struct Message<T> {
    /// What it is doing, which has to be what the others are.
    call: String,
    payload: Result<T, String>,
}

impl Job {
    pub fn new(collectives: impl Collectives + Send + Sync + 'static) -> Self {
        Self(Box::new(collectives))
    }

    pub fn rank(&self) -> Rank {
        self.0.rank()
    }

    /// Takes this rank's part in an exchange by telling the others its error, and returns that.
    pub fn share_error(&self, call: &str, error: Error) -> Error {
        // If the ranks cannot talk either, this rank's own error still says most.
        let _ = self.send::<()>(call, Err(&error));
        error
    }

    /// Every rank's value, in their order. If one rank has an error, all fail.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let received = self.send(call, own.as_ref());
        // A rank's own error says most, and still has its type.
        own?;
        let received = received?;
        let world_size = self.rank().world_size();
        if received.len() != world_size {
            let count = received.len();
            return Err(out_of_touch(format!(
                "the all-gather returned {count} messages for {world_size} ranks"
            )));
        }

        let mut values = Vec::new();
        for (rank, bytes) in received.iter().enumerate() {
            let message: Message<serde_json::Value> =
                serde_json::from_slice(bytes).map_err(|_| {
                    out_of_touch(format!(
                        "this rank is in `{call}`, and rank {rank} is making another call"
                    ))
                })?;
            if message.call != call {
                let theirs = message.call;
                return Err(out_of_touch(format!(
                    "this rank is in `{call}`, and rank {rank} in `{theirs}`"
                )));
            }
            let value = message.payload.map_err(|message| Error::OtherRank { rank, message })?;
            values.push(serde_json::from_value(value).map_err(out_of_touch)?);
        }
        Ok(values)
    }

    /// Sends this rank's message, and returns those of all ranks.
    fn send<T: Serialize>(&self, call: &str, own: Result<&T, &Error>) -> Result<Vec<Vec<u8>>> {
        let message = Message { call: call.into(), payload: own.map_err(Error::to_string) };
        let bytes = serde_json::to_vec(&message).map_err(out_of_touch)?;
        self.0.all_gather(&bytes).map_err(Error::Collectives)
    }
}

impl Exact {
    pub fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

fn out_of_touch(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Collectives(cause.into())
}
