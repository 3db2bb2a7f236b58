//! Programs that do not have the shape of the example, and have to fit without a rewrite.

use std::collections::BTreeMap;

use candle_nn::{BatchNormConfig, Init, VarBuilder, VarMap};
use rand::seq::SliceRandom;
use rekindle::{
    state::{self, Role},
    train::{self, StateNotSaved},
};

use super::*;

struct Replay(Tensor);

impl Stateful for Replay {
    fn state(&self) -> state::Result<State> {
        Ok(State::new().variable_tensor("rows", &self.0, Role::Buffer))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> state::Result<()> {
        self.0 = restored.tensor("rows")?;
        Ok(())
    }
}

struct Network {
    params: Params,
    layer: Linear,
}

impl Network {
    fn new(seed: u64) -> Result<Self> {
        let params = Params::seeded(seed, CPU);
        Ok(Self { layer: linear(2, 2, params.builder())?, params })
    }
}

struct Agent {
    actor: Network,
    critic: Network,
    target: Network,
    optimizers: [AdamW; 2],
    replay: Replay,
    rng: Rng,
    step: u64,
}

impl Agent {
    fn new() -> Result<Self> {
        let (actor, critic, target) = (Network::new(1)?, Network::new(2)?, Network::new(2)?);
        let config = AdamConfig::new(0.01);
        let optimizers = [AdamW::new(&actor.params, config)?, AdamW::new(&critic.params, config)?];
        let replay = Replay(Tensor::zeros((0, 2), DType::F32, CPU)?);
        Ok(Self { actor, critic, target, optimizers, replay, rng: Rng::seeded(1), step: 0 })
    }

    fn components(&mut self) -> Components<'_> {
        let [actor_optimizer, critic_optimizer] = &mut self.optimizers;
        Components::new()
            .with("actor", &mut self.actor.params)
            .with("critic", &mut self.critic.params)
            .with("target", &mut self.target.params)
            .with("actor_optimizer", actor_optimizer)
            .with("critic_optimizer", critic_optimizer)
            .with("replay", &mut self.replay)
            .with("rng", &mut self.rng)
            .with_step(&mut self.step)
    }

    fn learn(&mut self) -> Result<()> {
        let seen = self.rng.stream("world").randn((1, 2), DType::F32, CPU)?;
        self.replay.0 = Tensor::cat(&[&self.replay.0, &seen], 0)?;
        let rows = &self.replay.0;
        let critic_loss = mse(
            &rows.apply(&self.critic.layer)?,
            &(rows.apply(&self.target.layer)? + 1.)?.detach(),
        )?;
        self.optimizers[1]
            .step(&Gradients::of(&critic_loss, &self.critic.params)?, Rates::CONSTANT)?;
        let actor_loss =
            rows.apply(&self.actor.layer)?.apply(&self.critic.layer)?.mean_all()?.neg()?;
        self.optimizers[0]
            .step(&Gradients::of(&actor_loss, &self.actor.params)?, Rates::CONSTANT)?;
        for (name, target) in self.target.params.trainable() {
            target.set(
                &((target.as_tensor() + self.critic.params.get(&name).unwrap().as_tensor())? / 2.)?,
            )?;
        }
        self.step += 1;
        Ok(())
    }
}

#[test]
fn two_optimizers_a_target_network_and_a_growing_replay_buffer() -> Result<()> {
    let train = |store: &Store, until: u64| -> Result<_> {
        let mut agent = Agent::new()?;
        let mut run =
            Checkpointer::new(store, "test").every_steps(2).resume(&mut agent.components())?;
        while agent.step < until {
            agent.learn()?;
            run.save_if_due(&agent.components())?;
        }
        Ok(fingerprint(&agent.components())?)
    };
    let store = Store::memory();
    train(&store, 5)?;
    assert_eq!(store.head()?.unwrap().info().step, 4);
    assert_eq!(train(&store, 9)?, train(&Store::memory(), 9)?);
    Ok(())
}

/// Follows a running mean of the gradients, and makes its state as it meets each parameter.
#[derive(Default)]
struct OwnOptimizer {
    means: BTreeMap<String, Tensor>,
    rates_seen: Vec<f64>,
}

impl Optimizer for OwnOptimizer {
    fn step(&mut self, gradients: &Gradients, rates: Rates<'_>) -> train::Result<()> {
        self.rates_seen.push(rates.lr(1.));
        for (name, parameter, gradient) in gradients.iter() {
            assert!(values(gradient).iter().all(|value| value.abs() <= 0.01));
            let mean = ((self.means.get(name).unwrap_or(gradient) + gradient)? / 2.)?;
            parameter.set(&parameter.sub(&(&mean * rates.lr(1.))?)?)?;
            self.means.insert(name.into(), mean);
        }
        Ok(())
    }
}

impl Stateful for OwnOptimizer {
    fn state(&self) -> state::Result<State> {
        let state = State::new().kind("own").variable_names(CPU);
        Ok(self
            .means
            .iter()
            .fold(state, |state, (name, mean)| state.variable_tensor(name, mean, Role::Trainable)))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> state::Result<()> {
        self.means = restored.tensors().map(|(name, mean)| (name.into(), mean.clone())).collect();
        Ok(())
    }
}

#[test]
fn an_optimizer_of_its_own_gets_clipping_accumulation_and_schedules() -> Result<()> {
    let build = || {
        let regression = Regression::new(DType::F32, |_| Ok(OwnOptimizer::default()))?;
        let schedule = Schedule::exponential(0.5);
        Ok(regression.with(|s| {
            s.with_clipping(Clipping::Max(0.01)).with_accumulation(2).with_scheduler(schedule)
        }))
    };
    assert_resumes_exactly(6, build, Regression::step)?;
    let mut regression = build()?;
    (0..6).try_for_each(|_| regression.step())?;
    assert_eq!(regression.state.optimizer().rates_seen, [1., 0.5, 0.25]);
    Ok(())
}

#[test]
fn an_opaque_optimizer_resumes_with_its_state_not_saved() -> Result<()> {
    fn build<O: candle_nn::Optimizer>(config: O::Config) -> Result<Regression<StateNotSaved<O>>> {
        let vars = |params: &Params| params.trainable().into_values().collect();
        Regression::new(DType::F32, |params| Ok(StateNotSaved::new(O::new(vars(params), config)?)))
    }
    assert_resumes_exactly(4, || build::<candle_nn::SGD>(0.1), Regression::step)?;
    let with_moments = || build::<candle_nn::AdamW>(Default::default());
    let outcome = train::check_exact_resume(4, with_moments, Regression::step);
    assert!(matches!(outcome, Err(train::ExactnessError::Diverged { resumed_at: 1, step: 2, .. })));
    Ok(())
}

#[test]
fn weights_are_there_while_the_model_is_built_and_only_new_names_are_seeded() -> Result<()> {
    let mut pretrained = VarMap::new();
    let base = linear(4, 4, VarBuilder::from_varmap(&pretrained, DType::F32, CPU).pp("base"))?;
    let file = tempfile::NamedTempFile::new()?;
    pretrained.save(&file)?;
    let from_checkpoint = saved(&mut pretrained)?.head()?.unwrap().tensors("model", CPU)?;
    let fresh = || Params::seeded(1, CPU);
    for params in [
        fresh().starting_from(from_checkpoint),
        fresh().starting_from(candle_core::safetensors::load(&file, CPU)?),
    ] {
        params.freeze(|name| name.starts_with("base."));
        let layer = linear(4, 4, params.builder().pp("base"))?;
        let norm = |layer: &Linear| layer.weight().sqr()?.sum_all()?.to_scalar::<f32>();
        assert_eq!(norm(&layer)?, norm(&base)?);
        let adapter =
            params.builder().get_with_hints((4, 1), "lora", Init::Uniform { lo: 1., up: 2. })?;
        assert_eq!(params.report().seeded, ["lora"]);

        let optimizer = Sgd::new(&params, SgdConfig::new(0.1))?;
        let before = values(&adapter);
        TrainingState::new(params, optimizer, Rng::seeded(1))
            .backward_step(&layer.forward(&adapter.t()?)?.sum_all()?)?;
        assert_ne!(values(&adapter), before);
        assert_eq!(values(layer.weight()), values(base.weight()));
    }
    Ok(())
}

#[test]
fn a_tensor_asked_for_without_a_hint_is_reported_as_a_trainable_zero() -> Result<()> {
    let params = Params::seeded(1, CPU);
    assert_eq!(values(&params.builder().get((2, 2), "rot.freq_cis_real")?), [0.; 4]);
    candle_nn::batch_norm(2, BatchNormConfig::default(), params.builder().pp("norm"))?;
    assert_eq!(params.report().zeros, ["rot.freq_cis_real"]);
    assert_eq!(
        Vec::from_iter(params.trainable().into_keys()),
        ["norm.bias", "norm.weight", "rot.freq_cis_real"]
    );
    Ok(())
}

#[test]
fn shuffles_noise_and_batch_norm_resume_exactly() -> Result<()> {
    let build = || {
        let params = Params::seeded(1, CPU);
        candle_nn::batch_norm(2, BatchNormConfig::default(), params.builder())?;
        let optimizer = Sgd::new(&params, SgdConfig::new(0.1))?;
        Ok(TrainingState::new(params, optimizer, Rng::seeded(1)))
    };
    assert_resumes_exactly(4, build, |state| {
        let norm = candle_nn::batch_norm(2, BatchNormConfig::default(), state.params().builder())?;
        let (mut stream, mut numbers) = (state.rng().stream("data"), [1f32, 2., 3., 5., 8., 13.]);
        numbers.shuffle(&mut stream);
        let xs = Tensor::from_slice(&numbers, (3, 2), CPU)?;
        state.backward_step(&mse(&norm.forward_t(&xs, true)?, &stream.randn_like(&xs)?)?)?;
        assert_ne!(values(&state.params().get("running_mean").unwrap()), [0., 0.]);
        Ok(())
    })
}

#[test]
fn evaluating_between_steps_does_not_change_training() -> Result<()> {
    let (mut plain, mut evaluated) = (Regression::adamw()?, Regression::adamw()?);
    for _ in 0..4 {
        plain.step()?;
        evaluated.step()?;
        let probe = evaluated.state.rng().stream("evaluation").randn((2, 1), DType::F32, CPU)?;
        evaluated.dropout.forward_t(&probe.apply(&evaluated.layers[0])?, false)?;
    }
    assert_eq!(fingerprint(plain.state.params())?, fingerprint(evaluated.state.params())?);
    Ok(())
}

#[test]
fn a_changed_rate_has_to_be_named_and_then_wins_and_is_recorded() -> Result<()> {
    let with_rate =
        |lr| Regression::new(DType::F32, |params| Ok(AdamW::new(params, AdamConfig::new(lr))?));
    let (directory, mut first, mut halted) =
        (tempfile::tempdir()?, with_rate(0.01)?, with_rate(0.)?);
    let store = Store::open(&directory)?;
    first.step()?;
    Checkpointer::new(&store, "test").resume(&mut first)?.save(&first)?;
    assert_eq!(refusal(&store, &mut halted), ["optimizer.lr"]);
    let misspelt =
        Checkpointer::new(&store, "test").allow_change("optimizer.rate").resume(&mut first);
    assert_eq!(misspelt.unwrap_err().differences()[0].name, "optimizer.rate");

    let mut run =
        Checkpointer::new(&store, "test").allow_change("optimizer.lr").resume(&mut halted)?;
    assert_eq!(run.resumed().unwrap().report.changed[0].name, "optimizer.lr");
    halted.step()?;
    assert_eq!(fingerprint(halted.state.params())?, fingerprint(first.state.params())?);
    let id = run.save(&halted)?.id;
    let manifest =
        std::fs::read_to_string(directory.path().join(format!("checkpoints/{id}/manifest.json")))?;
    assert!(
        manifest.contains(r#""name": "optimizer.lr""#) && manifest.contains(r#""from": "0.01""#)
    );
    Checkpointer::new(&store, "test").resume(&mut with_rate(0.)?)?;
    Ok(())
}
