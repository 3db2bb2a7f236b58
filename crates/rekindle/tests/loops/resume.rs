//! The ways in which a resume has gone wrong for users of other tools.

use rekindle::{
    checkpoint::ErrorKind,
    train::{self, OneCycle, Plateau},
};

use super::*;

#[test]
fn optimizer_state_comes_back_and_weights_alone_would_not_do() -> Result<()> {
    assert_resumes_exactly(9, Regression::adamw, Regression::step)?;

    let (mut unbroken, mut control) = (Regression::adamw()?, Regression::adamw()?);
    (0..4).try_for_each(|_| unbroken.step())?;
    let checkpoint = saved(&mut unbroken)?.head()?.unwrap();
    checkpoint.restore_with(&mut control, &RestoreOptions::new().weights_only())?;
    let weights = |run: &Regression| fingerprint(run.state.params());
    assert_eq!((weights(&control)?, control.state.step()), (weights(&unbroken)?, 0));
    unbroken.step()?;
    control.step()?;
    assert_ne!(weights(&control)?, weights(&unbroken)?);
    Ok(())
}

#[test]
fn every_optimizer_and_schedule_resumes_from_every_step() -> Result<()> {
    let sgd =
        |params: &Params| Ok(Sgd::new(params, SgdConfig::new(0.05).momentum(0.9).dampening(0.1))?);
    let cycled = || {
        Ok(Regression::new(DType::F32, sgd)?.with(|state| state.with_scheduler(OneCycle::new(8))))
    };
    assert_resumes_exactly(8, cycled, Regression::step)?;

    let amsgrad = |params: &Params| Ok(Adam::new(params, AdamConfig::new(0.01).amsgrad(true))?);
    let schedule = || Schedule::warmup_cosine(2, 6, 0.);
    let half =
        || Ok(Regression::new(DType::F16, amsgrad)?.with(|state| state.with_scheduler(schedule())));
    assert_resumes_exactly(8, half, Regression::step)?;

    let plateau = || {
        Ok(Regression::adamw()?
            .with(|state| state.with_scheduler(Plateau::minimizing().patience(1))))
    };
    assert_resumes_exactly(8, plateau, |run| {
        run.state.observe(1.);
        run.step()
    })
}

#[test]
fn a_save_in_mid_accumulation_holds_the_pending_gradients() -> Result<()> {
    let build = || {
        Ok(Regression::adamw()?
            .with(|state| state.with_accumulation(3).with_clipping(Clipping::L2(0.1))))
    };
    assert_resumes_exactly(8, build, Regression::step)?;

    let (store, mut regression) = (Store::memory(), build()?);
    let mut run = Checkpointer::new(&store, "test").resume(&mut regression)?;
    run.save(&regression)?;
    regression.step()?;
    assert_eq!(run.finish(&regression)?.map(|saved| saved.step), Some(0));
    Ok(())
}

#[test]
fn a_tied_weight_is_stored_once_and_updated_once_a_step() -> Result<()> {
    let build = || -> Result<_> {
        let params = Params::seeded(1, CPU);
        params.tie("head.weight", "embedding.weight")?;
        let weight = |name| {
            params.builder().pp(name).get_with_hints(1000, "weight", candle_nn::Init::Const(1.))
        };
        let (embedding, head) = (weight("embedding")?, weight("head")?);
        let optimizer = Sgd::new(&params, SgdConfig::new(0.25))?;
        Ok((embedding, head, TrainingState::new(params, optimizer, Rng::seeded(1))))
    };
    let (embedding, head, mut state) = build()?;
    state.backward_step(&(&embedding + &head)?.sum_all()?)?;
    assert_eq!(values(&head), [0.5; 1000]);

    let checkpoint = saved(&mut state)?.head()?.unwrap();
    assert!((4000..5000).contains(&checkpoint.info().size));
    assert_eq!(checkpoint.tensors("model", CPU)?.len(), 2);
    let (embedding, head, mut state) = build()?;
    checkpoint.restore(&mut state)?;
    assert_eq!([values(&embedding), values(&head)], [[0.5; 1000]; 2]);
    Ok(())
}

#[test]
fn parameters_made_in_another_order_keep_their_own_moments() -> Result<()> {
    let build = |names: [&str; 2]| -> Result<_> {
        let params = Params::seeded(1, CPU);
        names.iter().try_for_each(|name| linear(2, 2, params.builder().pp(name)).map(drop))?;
        let optimizer = AdamW::new(&params, AdamConfig::new(0.1))?;
        Ok(TrainingState::new(params, optimizer, Rng::seeded(1)))
    };
    let step = |state: &mut TrainingState<AdamW>| -> Result<()> {
        let squares = state.params().trainable().into_values().map(|var| var.sqr()?.sum_all());
        Ok(state.backward_step(
            &Tensor::stack(&squares.collect::<Result<Vec<_>, _>>()?, 0)?.sum_all()?,
        )?)
    };
    let (mut first, mut reordered) = (build(["a", "b"])?, build(["b", "a"])?);
    step(&mut first)?;
    Checkpointer::new(&saved(&mut first)?, "test").resume(&mut reordered)?;
    step(&mut first)?;
    step(&mut reordered)?;
    assert_eq!(fingerprint(&first)?, fingerprint(&reordered)?);
    Ok(())
}

#[test]
fn another_optimizer_or_scheduler_is_refused_before_any_weight_changes() -> Result<()> {
    let scheduled = |schedule| {
        Ok::<_, anyhow::Error>(Regression::adamw()?.with(|s| s.with_scheduler(schedule)))
    };
    let mut trained = scheduled(Schedule::exponential(0.9))?;
    trained.step()?;
    let store = saved(&mut trained)?;

    assert_eq!(refusal(&store, &mut Regression::adamw()?), ["scheduler"]);
    assert_eq!(refusal(&store, &mut scheduled(Schedule::exponential(0.8))?), ["scheduler.gamma"]);
    assert!(
        refusal(&store, &mut scheduled(Schedule::step(2, 0.9))?).contains(&"scheduler.kind".into())
    );
    let adam = Regression::new(DType::F32, |params| Ok(Adam::new(params, AdamConfig::new(0.01))?))?;
    let mut both = adam.with(|state| state.with_scheduler(Plateau::minimizing()));
    assert_eq!(refusal(&store, &mut both), ["optimizer", "scheduler"]);
    Ok(())
}

#[test]
fn a_state_that_met_damage_neither_steps_nor_saves_until_it_is_restored() -> Result<()> {
    let (directory, mut regression) = (tempfile::tempdir()?, Regression::adamw()?);
    let mut run = Checkpointer::open(&directory, "test")?.resume(&mut regression)?;
    let id = run.save(&regression)?.id;
    let shard = directory.path().join(format!("checkpoints/{id}/model-r0000-00.safetensors"));
    let sound = std::fs::read(&shard)?;
    let damaged = [&sound[..sound.len() - 1], &[!sound[sound.len() - 1]]].concat();
    std::fs::write(&shard, &damaged)?;

    let checkpoint = Store::open(&directory)?.head()?.unwrap();
    assert_eq!(checkpoint.restore(&mut regression).unwrap_err().kind(), ErrorKind::Corrupt);
    assert_eq!(run.save(&regression).unwrap_err().kind(), ErrorKind::Unusable);
    let refused = regression.step().unwrap_err();
    assert!(matches!(
        refused.downcast_ref(),
        Some(train::Error::State(rekindle::state::Error::Unusable))
    ));

    std::fs::write(&shard, &sound)?;
    let weights_only = |regression: &mut Regression| {
        checkpoint.restore_with(regression, &RestoreOptions::new().weights_only())
    };
    // The optimizer's tensors are still in doubt.
    assert_eq!(weights_only(&mut regression).unwrap_err().kind(), ErrorKind::Unusable);
    checkpoint.restore(&mut regression)?;
    regression.step()?;

    std::fs::write(&shard, &damaged)?;
    assert_eq!(weights_only(&mut regression).unwrap_err().kind(), ErrorKind::Corrupt);
    std::fs::write(&shard, &sound)?;
    weights_only(&mut regression)?;
    regression.step()
}

#[test]
fn a_step_that_the_optimizer_refuses_leaves_a_state_that_can_be_saved() -> Result<()> {
    let mut regression =
        Regression::adamw()?.with(|state| state.with_scheduler(Schedule::linear(1., -1., 1)));
    regression.step()?;
    assert!(regression.step().unwrap_err().to_string().contains("`lr` is -0.01"));
    saved(&mut regression).map(drop)
}

/// A loop that takes its batch first, and only then looks for a stop request.
fn train_until_stopped(store: &Store, from_loader: bool, stop_at: u64) -> Result<String> {
    let params = Params::seeded(1, CPU);
    let model = linear(1, 1, params.builder())?;
    let optimizer = AdamW::new(&params, AdamConfig::new(0.1))?;
    let points = rekindle::data::from_fn(10, |index, _| Ok(vec![index as f32]));
    let state = TrainingState::new(params, optimizer, Rng::seeded(1));
    if from_loader {
        let state = state.with_data(rekindle::data::Loader::new(points).batch(3).shuffled(1));
        return stop_with_a_batch(store, state, &model, stop_at, |state| Ok(state.next_batch()?));
    }
    let state = state.with_sampler(Sampler::shuffled(10, 3, 1)?);
    stop_with_a_batch(store, state, &model, stop_at, |state| {
        let indices = state.next_indices()?.into_iter().map(|index| index as f32);
        Ok(Tensor::from_iter(indices, CPU)?.unsqueeze(1)?)
    })
}

fn stop_with_a_batch<B>(
    store: &Store,
    mut state: TrainingState<AdamW, B>,
    model: &impl Module,
    stop_at: u64,
    next_inputs: impl Fn(&mut TrainingState<AdamW, B>) -> Result<Tensor>,
) -> Result<String> {
    let mut run = Checkpointer::new(store, "test").resume(&mut state)?;
    loop {
        let inputs = next_inputs(&mut state)?;
        let noise = state.rng().stream("noise").randn(inputs.shape(), DType::F32, CPU)?;
        if state.step() == stop_at {
            break;
        }
        state.backward_step(&mse(&model.forward(&inputs)?, &noise)?)?;
    }
    run.finish(&state)?;
    Ok(fingerprint(&state)?.to_string())
}

#[test]
fn a_batch_that_was_taken_and_not_trained_on_comes_again() -> Result<()> {
    for from_loader in [true, false] {
        let store = Store::memory();
        for stop_at in [0, 2, 2, 5] {
            train_until_stopped(&store, from_loader, stop_at)?;
        }
        let unbroken = train_until_stopped(&Store::memory(), from_loader, 8)?;
        assert_eq!(train_until_stopped(&store, from_loader, 8)?, unbroken);
    }
    Ok(())
}

#[test]
fn restoring_only_the_weights_leaves_the_batch_that_the_loop_holds() -> Result<()> {
    let mut program = Regression::adamw()?;
    let checkpoint = saved(&mut program)?.checkpoint(&Pick::Head)?;
    let held = program.state.next_indices()?;
    checkpoint.restore_with(&mut program, &RestoreOptions::new().weights_only())?;
    assert_ne!(program.state.next_indices()?, held);
    checkpoint.restore(&mut program)?;
    assert_eq!(program.state.next_indices()?, held);
    Ok(())
}

#[test]
fn a_state_with_both_a_sampler_and_a_loader_is_refused() -> Result<()> {
    let params = Params::seeded(1, CPU);
    linear(1, 1, params.builder())?;
    let optimizer = AdamW::new(&params, AdamConfig::new(0.1))?;
    let points = rekindle::data::from_fn(10, |index, _| Ok(vec![index as f32]));
    let mut state = TrainingState::new(params, optimizer, Rng::seeded(1))
        .with_sampler(Sampler::sequential(10, 3)?)
        .with_data(rekindle::data::Loader::new(points));

    let resumed = Checkpointer::new(&Store::memory(), "test").resume(&mut state);
    assert!(resumed.unwrap_err().to_string().contains("both a sampler and a loader"));
    assert!(state.next_batch().is_err());
    assert!(state.next_indices().is_err());
    Ok(())
}
