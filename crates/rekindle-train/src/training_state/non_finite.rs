/// What a [`TrainingState`](crate::TrainingState) does with a batch whose loss or gradient holds a
/// NaN or an infinity. An `f32` gradient of 2^63 (9e18) or more counts as infinite, since its square
/// would overflow Adam's second moment.
///
/// A batch that is refused or skipped does not count. Weights, optimizer and the gradients that
/// earlier batches have accumulated stay as they are. Buffers, such as BatchNorm's statistics, go
/// back to what they were after the last batch. The sampler and the random streams have moved on,
/// so the next batch is another.
///
/// This is not among the saved settings: a run that has met a NaN may be resumed with another choice.
///
/// ```
/// use rekindle_train::candle_core::Device;
/// use rekindle_train::{NonFinite, Params, Rng, Sgd, SgdConfig, TrainingState, candle_nn::Init};
///
/// let params = Params::seeded(7, &Device::Cpu);
/// let weight = params.builder().get_with_hints(1, "weight", Init::Const(-1.))?;
/// let optimizer = Sgd::new(&params, SgdConfig::new(0.1))?;
/// let mut state = TrainingState::new(params, optimizer, Rng::seeded(7))
///     .with_non_finite(NonFinite::Skip { at_most_in_a_row: 1 });
///
/// let nan = weight.sqrt()?.sum_all()?;
/// state.backward_step(&nan)?;
/// assert_eq!((state.step(), state.skipped_batches()), (0, 1));
/// assert!(state.backward_step(&nan).is_err());
/// # Ok::<(), rekindle_train::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NonFinite {
    /// The step fails with [`Error::NonFinite`](crate::Error::NonFinite).
    #[default]
    Refuse,
    /// The batch is passed over, [counted](crate::TrainingState::skipped_batches) and logged.
    Skip {
        /// After this many with no sound batch between them, the next is refused.
        at_most_in_a_row: u64,
    },
    /// The batch is trained on like any other.
    Allow,
}
