//! Checks on the list of buffers that a backend hands back.

use crate::{ShapeError, ShapeErrorKind};

/// The only output buffer of a matmul.
pub fn expect_one_output<T>(
    outputs: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    context: &'static str,
) -> Result<T, ShapeError> {
    let mut outputs = outputs.into_iter();
    match (outputs.len(), outputs.next()) {
        (1, Some(output)) => Ok(output),
        (found, _) => Err(miscount(found, 1, context)),
    }
}

/// The two output buffers of a top-1, in their order.
pub fn expect_two_outputs<T>(
    outputs: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    context: &'static str,
) -> Result<(T, T), ShapeError> {
    let mut outputs = outputs.into_iter();
    match (outputs.len(), outputs.next(), outputs.next()) {
        (2, Some(first), Some(second)) => Ok((first, second)),
        (found, ..) => Err(miscount(found, 2, context)),
    }
}

fn miscount(found: usize, expected: usize, context: &'static str) -> ShapeError {
    ShapeError::new(context, ShapeErrorKind::OutputCount { found, expected })
}
