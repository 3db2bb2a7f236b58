//! What a checkpoint holds while a batch has been handed out, and not yet trained on.
//!
//! A loop may take a batch, see a stop request, and end. The resumed loop takes its first batch
//! again, so the data and the random streams are saved as they were before that batch.

use std::collections::BTreeMap;

use rekindle_data::{
    Loader,
    raw::{Position, position_of, state_at},
};
use rekindle_state::{Restored, Result, Rng, State, Stateful, raw::stream_positions};

use crate::Sampler;

pub struct Bookmark {
    pub sampler: Option<Sampler>,
    data: Option<Position>,
    streams: BTreeMap<String, u128>,
}

impl Bookmark {
    pub fn new<B>(sampler: Option<&Sampler>, data: Option<&Loader<B>>, rng: &Rng) -> Self {
        Self {
            sampler: sampler.cloned(),
            data: data.map(position_of),
            streams: stream_positions(rng),
        }
    }

    pub fn rng<'a>(&'a self, rng: &'a Rng) -> impl Stateful + 'a {
        Described(|| Ok(rng.state()?.value(&self.streams)))
    }

    pub fn data<'a, B>(&'a self, data: &'a Loader<B>) -> impl Stateful + 'a {
        Described(|| match &self.data {
            Some(position) => state_at(data, position),
            None => data.state(),
        })
    }
}

/// Lets a description stand as a component. Its owner restores the real thing.
struct Described<F>(F);

impl<F: Fn() -> Result<State>> Stateful for Described<F> {
    fn state(&self) -> Result<State> {
        (self.0)()
    }

    fn restore(&mut self, _: &Restored<'_>) -> Result<()> {
        Ok(())
    }
}
