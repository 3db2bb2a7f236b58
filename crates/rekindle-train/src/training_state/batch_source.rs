//! Where a training state takes its batches from.

use rekindle_data::Loader;
use rekindle_state::{Error, Restored, Result};

use crate::Sampler;

pub const SAMPLER: &str = "sampler";
pub const LOADER: &str = "data";

pub enum BatchSource<B> {
    /// The loop finds its batches by itself.
    None,
    Sampler(Sampler),
    Loader(Box<Loader<B>>),
    /// Both were given. The builder's methods cannot fail, so the first use does.
    Ambiguous,
}

impl<B> BatchSource<B> {
    pub fn with_sampler(self, sampler: Sampler) -> Self {
        match self {
            Self::None | Self::Sampler(_) => Self::Sampler(sampler),
            Self::Loader(_) | Self::Ambiguous => Self::Ambiguous,
        }
    }

    pub fn with_loader<C>(self, loader: Loader<C>) -> BatchSource<C> {
        match self {
            Self::None | Self::Loader(_) => BatchSource::Loader(Box::new(loader)),
            Self::Sampler(_) | Self::Ambiguous => BatchSource::Ambiguous,
        }
    }

    pub fn check(&self) -> Result<()> {
        if matches!(self, Self::Ambiguous) {
            return Err(Error::invalid(
                "the training state",
                "has both a sampler and a loader, and takes its batches from one; keep the other \
                 beside it with `Components::extending`",
            ));
        }
        Ok(())
    }

    pub fn epoch(&self) -> u64 {
        match self {
            Self::Sampler(sampler) => sampler.epoch(),
            Self::Loader(loader) => loader.epoch(),
            Self::None | Self::Ambiguous => 0,
        }
    }

    pub fn restore(&mut self, restored: &Restored<'_>) -> Result<()> {
        match self {
            Self::Sampler(sampler) => restored.component(SAMPLER, sampler),
            Self::Loader(loader) => restored.component(LOADER, loader.as_mut()),
            Self::None | Self::Ambiguous => Ok(()),
        }
    }
}
