//! Just enough of Python: to write its literals, and to cut its source into statements.

mod literal;
mod source;

pub use literal::{literal, quote, tuple};
pub use source::{Statement, dedent, statements};
