#![doc = include_str!("../README.md")]

mod archive;
mod file;
mod item;
mod layout;
mod optimizer;
mod parts;
mod pickle;
mod progress;
mod source;
mod tensor;
mod weights;

pub use rekindle_checkpoint as checkpoint;
pub use source::Source;

use rekindle_checkpoint::{Error, ErrorKind, raw::error};

/// For what the caller can settle with an option.
fn undecided(message: impl std::fmt::Display) -> Error {
    error(ErrorKind::InvalidInput, message)
}

/// The first few names, for a message.
fn some_of(names: impl IntoIterator<Item = impl std::fmt::Debug>) -> String {
    const SHOWN: usize = 6;
    let mut names = names.into_iter();
    let shown =
        Vec::from_iter(names.by_ref().take(SHOWN).map(|name| format!("{name:?}"))).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
