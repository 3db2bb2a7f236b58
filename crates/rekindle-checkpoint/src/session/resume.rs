//! Takes over a store and restores its head, in an order that harms no healthy run:
//!
//! 1. Rank 0 offers a checkpoint.
//! 2. Every rank checks that it fits. A job that is set up wrongly ends here.
//! 3. Rank 0 claims the store, which fences any earlier writer.
//! 4. Every rank fills its tensors, and once all have, takes its values.
//!
//! If the head moves or turns out to be damaged, it starts over with another offer.

use std::{collections::HashSet, sync::Arc};

use rekindle_device::Identity;
use rekindle_runtime::Rank;
use rekindle_state::{
    Difference, RestoreOptions, Stateful,
    raw::{Feed, Live},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Config,
    leader::{Claim, Leader},
    peers::{Peers, require_alike},
    resumed::{Restored, Resumed},
};
use crate::{
    Error, Result,
    base::{
        gate::{CloseOnDrop, Gate},
        name::check_name,
        threads::Task,
    },
    format::Entry,
    pipeline::restore::{RestorePlan, Stored},
    protocol::{
        claim::{Claimant, Offer, other_experiment},
        info::CheckpointInfo,
        log::Anchor,
        retention::Keep,
    },
    storage::Storage,
};

/// How a run starts on one rank.
pub struct Start {
    /// Only rank 0 has one.
    pub leader: Option<Leader>,
    /// `None` on a fresh start.
    pub restored: Option<Restored>,
    pub feed: Feed,
    /// Those of the state that was resumed, which every save has to have too.
    pub components: Vec<String>,
    /// The step that the state is at now, if it has one.
    pub step: Option<u64>,
}

/// The whole of a resume. Every rank calls it.
pub async fn run(
    peers: &mut impl Peers,
    config: &Config,
    state: &mut (impl Stateful + ?Sized),
) -> Result<Start> {
    let live = Arc::new(agree_on_setup(peers, config, state)?);
    let gate = Gate::default();
    // A claim that nobody waits for any more would fence the caller's next try.
    let _close = CloseOnDrop(gate.clone());

    let mut claimant = Ok(None);
    if peers.rank().index() == 0 {
        let storage = config.storage.clone();
        let experiment = Some(config.experiment.clone());
        let may_fall_back = config.may_fall_back;
        let rules = Keep::to_rules(&config.keep)?;
        let open = Task::spawn(move || {
            Ok(Claimant::new(&storage, experiment)?.for_run(rules, may_fall_back))
        });
        claimant = open.await.map(Some);
    }
    let claimant = peers.all_succeed("open", claimant)?;
    let checker = Checker {
        storage: config.storage.clone(),
        experiment: config.experiment.clone(),
        options: config.restore.clone(),
        rank: peers.rank(),
        live: live.clone(),
        overwritten: HashSet::new(),
    };
    let mut resume = Resume { peers, claimant, checker, gate };
    let restored = resume.restore_head(state).await?;

    for inputs in live.components.values().filter_map(|component| component.inputs.as_ref()) {
        inputs.start();
    }

    let components = live.components.keys().cloned().collect();
    let step = live.step.and(Some(state.current_step()?));
    let mut leader = Ok(None);
    if let Some(claimant) = resume.claimant {
        let claim = Claim { log: claimant.log, step };
        let restored = restored.clone();
        let stop = config.triggers.stop.clone();
        let start = Task::spawn(move || Leader::resuming(claim, restored.as_ref(), stop));
        leader = start.await.map(Some);
    }
    let leader = peers.all_succeed("start", leader)?;

    let mut feed = Feed::default();
    feed.follow(&live.metrics);
    if restored.is_some() {
        // The checkpoint's history replaces whatever the state had recorded.
        feed.take();
    }
    Ok(Start { leader, restored, feed, components, step })
}

fn agree_on_setup(
    peers: &mut impl Peers,
    config: &Config,
    state: &(impl Stateful + ?Sized),
) -> Result<Live> {
    let live = validate(config, state);
    let setup = match &live {
        Ok(_) => Ok((config.experiment.clone(), config.tolerance.is_any())),
        Err(error) => Err(error.clone()),
    };
    let setups = peers.exchange("resume", setup)?;
    require_alike("the experiment", setups.iter().map(|(experiment, _)| experiment))?;
    require_alike("`tolerate_outages`", setups.iter().map(|(_, is_tolerant)| is_tolerant))?;
    live
}

fn validate(config: &Config, state: &(impl Stateful + ?Sized)) -> Result<Live> {
    check_name("the experiment's name", &config.experiment)?;
    Keep::to_rules(&config.keep)?;
    if config.triggers.steps == Some(0) {
        return Err(Error::invalid("cannot save every 0 steps; give 1 or more"));
    }
    let live = Live::of(state)?;
    if config.triggers.steps.is_some() && live.step.is_none() {
        return Err(Error::invalid(
            "`every_steps` would never save, since this state has no step; add a counter with \
             `Components::with_step`, or use `State::step`",
        ));
    }
    Ok(live)
}

/// A resume that is under way on one rank.
struct Resume<'a, P> {
    peers: &'a mut P,
    /// Only rank 0 has one.
    claimant: Option<Claimant>,
    checker: Checker,
    gate: Gate,
}

impl<P: Peers> Resume<'_, P> {
    /// Goes through the module's four steps, offer after offer. Returns `None` on a fresh start.
    async fn restore_head(
        &mut self,
        state: &mut (impl Stateful + ?Sized),
    ) -> Result<Option<Restored>> {
        let (offer, plan) = loop {
            let offer = self.on_leader("offer", |claimant| claimant.offer()).await?;
            let mut plan = match self.check(&offer).await {
                Ok(plan) => plan,
                Err(error) => {
                    self.reject(&offer, error).await?;
                    continue;
                }
            };
            if !self.claim().await? {
                continue;
            }
            match self.fill(&offer, plan.as_mut()).await {
                Ok(()) => break (offer, plan),
                Err(error) => self.reject(&offer, error).await?,
            }
        };
        let Some(plan) = plan else { return Ok(None) };

        let stored = plan.stored.clone();
        let report = self.peers.all_succeed("restore", plan.finish(state))?;
        // This does nothing unless damaged checkpoints were skipped.
        let id = stored.entry.id;
        self.on_leader("roll back", move |claimant| claimant.roll_back_to(id)).await?;
        let mut skipped = Vec::new();
        for (entry, failure) in offer.skipped {
            skipped.push((CheckpointInfo::new(&entry), failure.into()));
        }
        let checkpoint = CheckpointInfo::with_manifest(&stored.entry, &stored.manifest);
        let resumed = Resumed { checkpoint, report, skipped };
        Ok(Some(Restored { stored, resumed }))
    }

    async fn check(&mut self, offer: &Offer) -> Result<Option<RestorePlan>> {
        let checker = self.checker.clone();
        let offer = offer.clone();
        let plan = Task::spawn(move || checker.check(&offer)).await;
        self.peers.all_succeed("check", plan)
    }

    /// Has rank 0 claim the store, and the others find that claim in theirs. Returns whether the
    /// offer still stands.
    async fn claim(&mut self) -> Result<bool> {
        let has_followers = self.peers.rank().world_size() > 1;
        let gate = self.gate.clone();
        let claim = self.on_leader("claim", move |claimant| claimant.claim(has_followers, &gate));
        let Some(anchor) = claim.await? else { return Ok(false) };
        let checker = self.checker.clone();
        let found = Task::spawn(move || checker.require_same_store(&anchor)).await;
        self.peers.all_succeed("find the claim", found)?;
        Ok(true)
    }

    /// Streams this rank's tensors in. With no plan, on a fresh start, there are none.
    async fn fill(&mut self, offer: &Offer, plan: Option<&mut RestorePlan>) -> Result<()> {
        let Some(plan) = plan else { return Ok(()) };
        // Damage would leave tensors half written that the next checkpoint does not replace. The
        // price of finding it first is that every byte is read twice.
        let checker = self.checker.clone();
        let targets = plan.target_identities();
        let fallback = offer.fallback.clone();
        let must_verify = Task::spawn(move || {
            Ok(fallback.is_some_and(|fallback| !checker.would_replace(&fallback, &targets)))
        });
        let verified = match must_verify.await {
            Ok(true) => plan.verify().await,
            other => other.map(drop),
        };
        self.peers.all_succeed("verify", verified)?;

        self.checker.overwritten.extend(plan.target_identities());
        let filled = plan.fill().await;
        self.peers.all_succeed("fill", filled)
    }

    /// Fails unless rank 0 has another offer to make.
    async fn reject(&mut self, offer: &Offer, error: Error) -> Result<()> {
        let Some(entry) = offer.checkpoint.clone() else { return Err(error) };
        self.on_leader("reject", move |claimant| claimant.reject(entry, error)).await
    }

    /// Has rank 0 do blocking work, and tells every rank the result.
    async fn on_leader<T: Serialize + DeserializeOwned + Send + 'static>(
        &mut self,
        call: &str,
        work: impl FnOnce(&mut Claimant) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut own = Ok(None);
        if let Some(mut claimant) = self.claimant.take() {
            let task = Task::spawn(move || Ok((work(&mut claimant), claimant)));
            own = task.await.and_then(|(result, claimant)| {
                self.claimant = Some(claimant);
                // In JSON, a bare `()` or `None` would read as no value at all.
                result.map(|value| Some([value]))
            });
        }
        let [value] = self.peers.broadcast(call, own)?;
        Ok(value)
    }
}

/// Tells whether a checkpoint suits this rank. It changes nothing.
#[derive(Clone)]
struct Checker {
    storage: Storage,
    experiment: String,
    options: RestoreOptions,
    rank: Rank,
    live: Arc<Live>,
    /// The tensors that a damaged checkpoint may have been written into.
    overwritten: HashSet<Identity>,
}

impl Checker {
    /// Returns `None` for a fresh start.
    fn check(&self, offer: &Offer) -> Result<Option<RestorePlan>> {
        if let Some(anchor) = &offer.anchor {
            self.require_same_store(anchor)?;
        }
        let other_experiment = other_experiment(&offer.experiment, &self.experiment);
        let Some(entry) = &offer.checkpoint else {
            if let Some(difference) = other_experiment {
                return Err(Error::mismatch(vec![difference]));
            }
            self.live.check_usable()?;
            return Ok(None);
        };
        let stored = Stored::open(&self.storage, entry)?;
        let plan =
            RestorePlan::new(&stored, self.rank, &self.live, &self.options, other_experiment)?;
        if !self.overwritten.is_subset(&plan.target_identities()) {
            let live = "more, which the damaged checkpoint has overwritten";
            return Err(Error::mismatch(vec![Difference::new("tensors", "only some", live)]));
        }
        plan.check_usable_afterwards()?;
        Ok(Some(plan))
    }

    /// Whether restoring `entry` would fill all of these tensors.
    fn would_replace(&self, entry: &Arc<Entry>, tensors: &HashSet<Identity>) -> bool {
        let Ok(stored) = Stored::open(&self.storage, entry) else { return false };
        let plan = RestorePlan::new(&stored, self.rank, &self.live, &self.options, None);
        plan.is_ok_and(|plan| tensors.is_subset(&plan.target_identities()))
    }

    /// A path may be a disk of its own on each machine, which the first save would find only by
    /// its timeout.
    fn require_same_store(&self, anchor: &Anchor) -> Result<()> {
        if self.rank.index() == 0 || anchor.is_in(&self.storage)? {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "{} is not the store that rank 0 has claimed or is about to; give all ranks one \
             bucket, or one directory on a file system that they share",
            self.storage
        )))
    }
}
