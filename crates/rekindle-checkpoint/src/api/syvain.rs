//! The two calls of syvain-training-utils, over the same writer and reader as everything else.

use rekindle_runtime::Rank;
use rekindle_state::{RestoreOptions, Stateful, raw::Live};
use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorKind, Result, SaveOptions, Store,
    base::name::check_name,
    format::{self, Pointer, manifest::Curriculum},
    pipeline::{restore::RestorePlan, save::Capture},
    protocol::{
        claim::{Claimant, other_experiment},
        expiry::retry_if_expired,
        log::{History, survey},
    },
    session::{Leader, Saver},
};

/// Where a training loop stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrainingLoopState {
    /// Steps since the start of training.
    pub global_step: u64,
    /// The stage of the curriculum.
    pub curriculum_stage: u64,
    /// Steps since the start of that stage.
    pub curriculum_step: u64,
}

/// What [`save_model_checkpoint`] records beside the state, and
/// [`load_training_checkpoint_if_available`] gives back. No name may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResumeCheckpoint {
    /// The experiment that owns the store.
    pub experiment_slug: String,
    /// The process that saved; see `rekindle_runtime::generate_run_id`.
    pub run_id: String,
    /// The checkpoint's label, or its id if it was saved without one.
    pub checkpoint_label: String,
    /// The release of candle that it was saved with.
    pub candle_version: String,
    /// See [`TrainingLoopState::global_step`].
    pub global_step: u64,
    /// See [`TrainingLoopState::curriculum_stage`].
    pub curriculum_stage: u64,
    /// See [`TrainingLoopState::curriculum_step`].
    pub curriculum_step: u64,
}

impl ResumeCheckpoint {
    /// Describes a checkpoint that is about to be saved.
    pub fn new(
        experiment_slug: impl Into<String>,
        run_id: impl Into<String>,
        checkpoint_label: impl Into<String>,
        loop_state: TrainingLoopState,
    ) -> Self {
        let TrainingLoopState { global_step, curriculum_stage, curriculum_step } = loop_state;
        Self {
            experiment_slug: experiment_slug.into(),
            run_id: run_id.into(),
            checkpoint_label: checkpoint_label.into(),
            candle_version: rekindle_runtime::CANDLE_VERSION.into(),
            global_step,
            curriculum_stage,
            curriculum_step,
        }
    }

    /// Where the loop stood.
    pub fn loop_state(&self) -> TrainingLoopState {
        let Self { global_step, curriculum_stage, curriculum_step, .. } = *self;
        TrainingLoopState { global_step, curriculum_stage, curriculum_step }
    }
}

/// The small, versioned pointer to a store's head.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CheckpointManifest {
    /// The version of the stored format.
    pub version: u64,
    /// The key of the head's manifest, from the store's base.
    pub checkpoint_key: String,
}

impl CheckpointManifest {
    /// Reads the pointer from the commit log, or proves that there is no head.
    ///
    /// # Errors
    ///
    /// As [`Store::head`], for the log.
    pub fn read(store: &Store) -> Result<Option<Self>> {
        let Some(last) = survey::last_record(&store.storage)? else { return Ok(None) };
        let Pointer { format: version, checkpoint_key, .. } = Pointer::to(&last);
        Ok(checkpoint_key.map(|checkpoint_key| Self { version, checkpoint_key }))
    }
}

/// Saves `state`, commits it, and returns the key of its manifest. Every checkpoint is kept.
///
/// The first call through a [`Store`] or its clones takes the store over, and fences any earlier
/// writer. If the head is at a later step than `checkpoint`, the caller is the stale one, and gets
/// [`Fenced`](ErrorKind::Fenced).
///
/// # Errors
///
/// - [`Mismatch`](ErrorKind::Mismatch) if the store is another experiment's.
/// - [`InvalidInput`](ErrorKind::InvalidInput) if a name in `checkpoint` is blank or over 256 bytes
///   long.
/// - The errors of [`Run::save`](crate::Run::save) and, on the first call, of [`Store::head`].
///
/// # Example
///
/// ```
/// use rekindle_checkpoint::{
///     ResumeCheckpoint, Store, TrainingLoopState, Value, load_training_checkpoint_if_available,
///     save_model_checkpoint,
/// };
///
/// let store = Store::memory();
/// let position = TrainingLoopState { global_step: 100, ..TrainingLoopState::default() };
/// let checkpoint = ResumeCheckpoint::new("demo", "run-1", "step-100", position);
/// save_model_checkpoint(&store, &checkpoint, &Value(42))?;
///
/// let mut state = Value(0);
/// let loaded = load_training_checkpoint_if_available(&store, "demo", &mut state)?;
/// assert_eq!(loaded, Some(checkpoint));
/// assert_eq!(*state, 42);
/// # Ok::<(), rekindle_checkpoint::Error>(())
/// ```
pub fn save_model_checkpoint(
    store: &Store,
    checkpoint: &ResumeCheckpoint,
    state: &(impl Stateful + ?Sized),
) -> Result<String> {
    let ResumeCheckpoint { experiment_slug, run_id, checkpoint_label, candle_version, .. } =
        checkpoint;
    check_name("experiment_slug", experiment_slug)?;
    check_name("run_id", run_id)?;
    check_name("checkpoint_label", checkpoint_label)?;
    check_name("candle_version", candle_version)?;
    let capture = Capture { step: checkpoint.global_step, ..Capture::of(state)? };

    // The claim is kept in the store, so that later calls do not take it over again.
    let mut claim = store.claim.lock();
    let saver = match &mut *claim {
        Some(saver) => saver,
        None => claim.insert(take_over(store, checkpoint, &capture)?),
    };
    let leader = saver.leader();
    require_experiment(leader.writer.history(), experiment_slug)?;
    leader.run.run_id.clone_from(run_id);
    leader.run.candle_version.clone_from(candle_version);
    leader.run.curriculum =
        Some(Curriculum { stage: checkpoint.curriculum_stage, step: checkpoint.curriculum_step });
    let saved = saver.save_alone(&capture, &SaveOptions::new().label(checkpoint_label))?;
    Ok(format!("{}/{}/{}", format::CHECKPOINTS, saved.id, format::MANIFEST))
}

/// Restores the head into `state`, as [`Checkpoint::restore`](crate::Checkpoint::restore) does, or
/// proves that there is none. It only reads.
///
/// A missing directory is an error, so on a first run make the store with [`Store::create`].
///
/// # Errors
///
/// [`Mismatch`](ErrorKind::Mismatch) if the head is another experiment's. Otherwise, as
/// [`Store::head`] and [`Checkpoint::restore`](crate::Checkpoint::restore).
pub fn load_training_checkpoint_if_available(
    store: &Store,
    experiment_slug: &str,
    state: &mut (impl Stateful + ?Sized),
) -> Result<Option<ResumeCheckpoint>> {
    retry_if_expired(|| {
        let Some(head) = store.head()? else { return Ok(None) };
        let stored = head.stored;
        let manifest = &stored.manifest;
        let other = other_experiment(&manifest.experiment, experiment_slug);
        let live = Live::of(state)?;
        let plan = RestorePlan::new(&stored, Rank::SOLO, &live, &RestoreOptions::new(), other)?;
        pollster::block_on(plan.execute(state))?;
        let curriculum = manifest.curriculum.unwrap_or_default();
        Ok(Some(ResumeCheckpoint {
            experiment_slug: experiment_slug.into(),
            run_id: manifest.run_id.clone(),
            checkpoint_label: stored.entry.label.clone().unwrap_or_else(|| manifest.id.to_string()),
            candle_version: manifest.versions.get("candle").cloned().unwrap_or_default(),
            global_step: manifest.step,
            curriculum_stage: curriculum.stage,
            curriculum_step: curriculum.step,
        }))
    })
}

/// Claims the store, which fences any earlier writer.
fn take_over(store: &Store, checkpoint: &ResumeCheckpoint, capture: &Capture) -> Result<Saver> {
    // A state that cannot be saved must not fence a healthy run.
    let allow_non_finite = false;
    capture.check_savable(allow_non_finite)?;
    let experiment = &checkpoint.experiment_slug;
    let mut claimant = Claimant::new(&store.storage, Some(experiment.clone()))?;
    claimant.claim_if(|history| {
        require_experiment(history, experiment)?;
        require_not_behind(store, history, checkpoint.global_step)?;
        Ok(true)
    })?;
    let mut leader = Leader::new(claimant.log);
    leader.writer.go_on_from_head()?;
    Ok(Saver::standalone(leader, allow_non_finite))
}

fn require_not_behind(store: &Store, history: &History, step: u64) -> Result<()> {
    let Some(head) = history.head().filter(|head| head.id.step > step) else { return Ok(()) };
    let message = format_args!(
        "{store} is at step {}, ahead of this writer's {step}; load that checkpoint, or to go back on \
         purpose, run `rekindle rollback` first",
        head.id.step
    );
    Err(Error::new(ErrorKind::Fenced, message))
}

fn require_experiment(history: &History, experiment: &str) -> Result<()> {
    match other_experiment(&history.last.experiment, experiment) {
        Some(difference) => Err(Error::mismatch(vec![difference])),
        None => Ok(()),
    }
}
