//! The promises of the crate, tested through its public calls.

mod background;
mod by_hand;
mod conformance;
mod damage;
mod fallback;
mod faults;
mod fork;
mod format;
mod inspect;
mod interleaving;
mod location;
mod manage;
mod metrics;
mod mishaps;
mod mixed;
mod outage;
mod picks;
mod ranks;
mod replaced;
mod reshard;
mod restore;
mod retention;
mod reuse;
mod support;
mod syvain;
mod tensors;
