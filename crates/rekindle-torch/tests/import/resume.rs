//! An import resumes in a `TrainingState`, and goes on as PyTorch did.

use candle_nn::{BatchNormConfig, batch_norm, linear};

use crate::*;

const NAMES: [&str; 6] = ["0.weight", "0.bias", "1.weight", "1.bias", "2.weight", "2.bias"];

fn model() -> Result<Params> {
    let params = Params::seeded(1, CPU);
    linear(3, 4, params.builder().pp(0))?;
    batch_norm(4, BatchNormConfig::default(), params.builder().pp(1))?;
    linear(4, 4, params.builder().pp(2))?;
    Ok(params)
}

fn adamw(bias_decay: f64) -> Result<TrainingState<AdamW>> {
    let (params, config) = (model()?, AdamConfig::new(0.05));
    let biases =
        Group::new("biases", config.weight_decay(bias_decay), |name| name.ends_with("bias"));
    let optimizer = AdamW::with_groups(&params, config, [biases])?;
    Ok(TrainingState::new(params, optimizer, Rng::seeded(1)))
}

fn goes_on_as_pytorch(
    case: &str,
    store: &Store,
    mut state: TrainingState<impl Optimizer>,
) -> Result<()> {
    let mut run = Checkpointer::new(store, "moved").resume(&mut state)?;
    assert_eq!(state.step(), 3);
    while state.step() < 6 {
        let mut gradients = Gradients::default();
        for (name, parameter) in state.params().trainable() {
            gradients.insert(
                name,
                &parameter,
                &parameter.affine((state.step() + 1) as f64, 0.)?.cos()?,
            )?;
        }
        state.apply_gradients(gradients, 0.)?;
        state.observe(1.);
    }
    let expected = expected(case)?;
    assert_eq!(expected.len(), state.params().trainable().len());
    for (name, expected) in expected {
        let found = distance(&state.params().get(&name).unwrap(), &expected)?;
        assert!(found < 1e-5, "{case} {name}: {found}");
    }
    run.finish(&state)?;
    assert!(store.head()?.unwrap().restore(&mut state)?.missing.is_empty());
    Ok(())
}

#[test]
fn adamw_with_groups_and_recorded_names() -> Result<()> {
    let (store, imported) = import(source("adamw.pt"))?;
    assert!(imported.left_out[0].contains("random state") && imported.left_out[1] == r#""args""#);
    assert_eq!(store.head()?.unwrap().describe().origin.unwrap().extras["epoch"], 1);
    let mut state = adamw(0.)?
        .with_scheduler(Schedule::cosine(10, 0.))
        .with_sampler(Sampler::sequential(4, 2)?)
        .with_config(&"any");
    let report = store.head()?.unwrap().restore(&mut state)?;
    assert_eq!(report.missing, ["config", "rng", "sampler"]);
    assert_eq!(report.unused, ["model:1.num_batches_tracked"]);
    goes_on_as_pytorch("adamw", &store, state)
}

#[test]
fn sgd_needs_the_names_and_checks_them() -> Result<()> {
    let named = |names: &[&str]| import(source("sgd.pt").parameter_names(names.to_vec()));
    fails(import(source("sgd.pt")), ErrorKind::InvalidInput, "--weights-only");
    fails(named(&NAMES[1..]), ErrorKind::InvalidInput, "there are 5, and it has 6");
    let changed = |index: usize, name| {
        let mut names = NAMES;
        names[index] = name;
        named(&names)
    };
    fails(changed(0, "2.weight"), ErrorKind::InvalidInput, "parameter 0 has [4, 3]");
    fails(changed(3, "0.bias"), ErrorKind::InvalidInput, "twice");
    fails(changed(3, "bias"), ErrorKind::InvalidInput, r#"no "bias""#);

    let params = model()?;
    let optimizer = Sgd::new(&params, SgdConfig::new(0.1).momentum(0.9).dampening(0.2))?;
    let state = TrainingState::new(params, optimizer, Rng::seeded(1));
    goes_on_as_pytorch("sgd", &named(&NAMES)?.0, state.with_scheduler(OneCycle::new(20)))
}

#[test]
fn a_syvain_store_whose_shapes_settle_the_names() -> Result<()> {
    let (store, imported) = import(source("syvain"))?;
    assert_eq!(imported.checkpoint.label.as_deref(), Some("warm"));
    let params = Params::seeded(1, CPU);
    linear(3, 4, params.builder().pp(0))?;
    let optimizer = Adam::new(&params, AdamConfig::new(0.05).weight_decay(0.1).amsgrad(true))?;
    let plateau = Plateau::minimizing().factor(0.5).patience(3);
    let mut state = TrainingState::new(params, optimizer, Rng::seeded(1)).with_scheduler(plateau);
    let run =
        rekindle_checkpoint::load_training_checkpoint_if_available(&store, "moved", &mut state)?
            .unwrap();
    assert_eq!(
        (&*run.run_id, run.curriculum_stage, run.curriculum_step),
        ("20260102-030405", 1, 2)
    );
    fails(Checkpointer::new(&store, "other").resume(&mut state), ErrorKind::Mismatch, "moved");
    goes_on_as_pytorch("adam", &store, state)
}

#[test]
fn what_the_source_recorded_is_still_checked() -> Result<()> {
    let (store, _) = import(source("adamw.pt"))?;
    let resume = || Checkpointer::new(&store, "moved");
    let mut state = adamw(0.3)?.with_scheduler(Schedule::cosine(10, 0.)).with_config(&1);
    let setting = "optimizer.groups.biases.weight_decay";
    fails(resume().resume(&mut state), ErrorKind::Mismatch, setting);
    fails(resume().resume(&mut adamw(0.)?), ErrorKind::Mismatch, "scheduler");
    let params = model()?;
    linear(4, 4, params.builder().pp("new"))?;
    let optimizer = Sgd::new(&params, SgdConfig::new(0.05))?;
    let mut other = TrainingState::new(params, optimizer, Rng::seeded(1));
    fails(resume().resume(&mut other), ErrorKind::Mismatch, "kind `adamw`");
    fails(resume().resume(&mut other), ErrorKind::Mismatch, "model:new.weight");
    let run = resume().allow_change(setting).allow_change("config").resume(&mut state)?;
    assert_eq!(run.resumed().unwrap().report.changed.len(), 1);
    Ok(())
}

#[test]
fn weights_alone_start_a_fresh_optimizer_at_step_0() -> Result<()> {
    let (store, mut state) = (Store::memory(), adamw(0.)?);
    source("sgd.pt").import(&store, &ImportOptions::new().weights_only())?;
    let run = Checkpointer::new(&store, "any").resume(&mut state)?;
    assert_eq!(run.resumed().unwrap().report.missing, ["loop", "optimizer", "rng"]);
    let stored = store.head()?.unwrap().tensors("model", CPU)?;
    assert_eq!(
        (state.step(), distance(&stored["2.bias"], &state.params().get("2.bias").unwrap())?),
        (0, 0.)
    );
    Ok(())
}
