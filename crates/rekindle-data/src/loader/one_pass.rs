//! A finite pass over a loader's data, for validation.

use std::iter;

use parking_lot::Mutex;

use super::Loader;
use crate::{
    Error, Result,
    order::{Order, Skips},
};

impl<B: Send + 'static> Loader<B> {
    /// Hands out every item exactly once, and ends. The last batch may be smaller than the others.
    ///
    /// Each call gives the same batches, those of the first epoch, and the loader's own position stays
    /// where it is. A [rank](Self::for_rank) whose share of the last batch is empty gets one batch fewer.
    ///
    /// # Example
    ///
    /// ```
    /// use rekindle_data::{Loader, from_fn};
    ///
    /// let validation = Loader::new(from_fn(5, |index, _| Ok(index as u32))).batch(2);
    /// let mut batches = Vec::new();
    /// for batch in validation.one_pass()? {
    ///     batches.push(batch?.to_vec1::<u32>()?);
    /// }
    /// assert_eq!(batches, [vec![0, 1], vec![2, 3], vec![4]]);
    /// # Ok::<(), rekindle_data::candle_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a bad setting, or a mixture of several sources. A batch fails as with
    /// [`next_batch`](Self::next_batch), and that ends the pass.
    pub fn one_pass(&self) -> Result<impl Iterator<Item = Result<B>> + use<B>> {
        self.check()?;
        let [source] = self.order.sources.list.as_slice() else {
            return Err(Error::invalid(
                "a mixture's sources end at different times, so it has no single pass; make a loader \
                 for each",
            ));
        };
        let mut loader = Self {
            reader: self.reader.clone(),
            order: Order { end: Some(source.len), ..self.order.clone() },
            workers: self.workers,
            prefetch: self.prefetch,
            position: self.order.start(),
            skips: Skips::default(),
            requested_skips: Vec::new(),
            pool: Mutex::new(None),
        };
        let mut has_failed = false;
        Ok(iter::from_fn(move || {
            if has_failed || loader.order.share(&loader.position).is_empty() {
                return None;
            }
            let batch = loader.next_batch();
            has_failed = batch.is_err();
            Some(batch)
        }))
    }
}
