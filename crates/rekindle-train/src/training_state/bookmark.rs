//! What a checkpoint holds while a batch has been handed out, and not yet trained on.
//!
//! A loop may take a batch, see a stop request, and end. The resumed loop takes its first batch
//! again, so the data and the random streams are saved as they were before that batch.

use std::collections::BTreeMap;

use rekindle_data::Position;
use rekindle_state::{Restored, Result, Rng, State, Stateful};

use super::batch_source::{BatchSource, LOADER, SAMPLER};
use crate::Sampler;

pub struct Bookmark {
    place: Option<Place>,
    streams: BTreeMap<String, u128>,
}

/// Where the source of batches stood.
enum Place {
    Sampler(Sampler),
    Loader(Position),
}

impl Bookmark {
    pub fn new<B>(batches: &BatchSource<B>, rng: &Rng) -> Self {
        let place = match batches {
            BatchSource::Sampler(sampler) => Some(Place::Sampler(sampler.clone())),
            BatchSource::Loader(loader) => Some(Place::Loader(loader.position())),
            BatchSource::None | BatchSource::Ambiguous => None,
        };
        Self { place, streams: rng.positions() }
    }

    /// Adds the random streams and the source of batches to `state`, as they were at the bookmark.
    pub fn describe<B>(&self, state: State, batches: &BatchSource<B>, rng: &Rng) -> State {
        let state = state.component("rng", &Described(|| Ok(rng.state()?.value(&self.streams))));
        match (&self.place, batches) {
            (Some(Place::Sampler(sampler)), _) => state.component(SAMPLER, sampler),
            (Some(Place::Loader(position)), BatchSource::Loader(loader)) => {
                state.component(LOADER, &Described(|| loader.state_at(position)))
            }
            _ => state,
        }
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
