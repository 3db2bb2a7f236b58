//! The promises of the crate, tested through its public calls.

mod background;
mod compat;
mod conformance;
mod damage;
mod faults;
mod format;
mod interleaving;
mod restore;
mod support;
mod tensors;
