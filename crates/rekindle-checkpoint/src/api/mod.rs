//! The public types and calls. They are thin: the work is done in the layers below.

pub mod checkpoint;
pub mod checkpointer;
pub mod copy;
pub mod import;
pub mod inspect;
pub mod manage;
pub mod pick;
pub mod run;
pub mod store;
pub mod syvain;
