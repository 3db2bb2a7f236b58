//! A `TrainingState` that an earlier release has stored has to mean the same.

use rekindle::{
    checkpoint::ImportOptions,
    state::rand::RngCore,
    train::{OneCycle, Plateau},
};

use crate::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

type Any = Regression<Box<dyn Optimizer>>;

/// Between them, every built-in optimizer, scheduler and kind of tensor.
fn programs() -> Result<[(&'static str, Any); 3]> {
    let adamw = Any::new(DType::F16, |params| {
        let biases = Group::new("biases", AdamConfig::new(0.02).weight_decay(0.), |name| {
            name.ends_with("bias")
        });
        Ok(Box::new(AdamW::with_groups(params, AdamConfig::new(0.01), [biases])?))
    })?;
    let adam = Any::new(DType::F32, |params| {
        Ok(Box::new(Adam::new(params, AdamConfig::new(0.01).amsgrad(true))?))
    })?;
    let sgd = Any::new(DType::F32, |params| {
        Ok(Box::new(Sgd::new(params, SgdConfig::new(0.1).momentum(0.9))?))
    })?;
    let schedule = Schedule::warmup_cosine(2, 50, 1e-4);
    Ok([
        (
            "adamw",
            adamw.with(|state| {
                state.with_scheduler(schedule).with_accumulation(2).with_config(&("wide", 3))
            }),
        ),
        (
            "adam",
            adam.with(|state| {
                state
                    .with_scheduler(Plateau::minimizing().patience(2))
                    .with_clipping(Clipping::L2(1.))
            }),
        ),
        ("sgd", sgd.with(|state| state.with_scheduler(OneCycle::new(50)))),
    ])
}

/// The state, and what it is about to do.
fn outlook(program: &mut Any) -> Result<String> {
    let (state, rate) = (fingerprint(program)?, program.state.rates().lr(0.01));
    let (rows, draw) =
        (program.state.next_indices()?, program.state.rng().stream("dropout").next_u64());
    Ok(format!("{state} {rate:.9} {rows:?} {draw}\n"))
}

#[test]
fn format_1_resumes_where_it_stood() -> Result<()> {
    for (name, mut program) in programs()? {
        let copy = Store::memory();
        Store::open(format!("{FIXTURES}/{name}"))?
            .checkpoint(&Pick::Head)?
            .fork(&copy, &ImportOptions::new())?;
        Checkpointer::new(&copy, name).resume(&mut program)?;
        assert_eq!(
            outlook(&mut program)?,
            std::fs::read_to_string(format!("{FIXTURES}/{name}.txt"))?
        );
        program.step()?;
    }
    Ok(())
}

#[test]
#[ignore = "writes the fixtures for a new format version; never run it over released ones"]
fn write_training_fixtures() -> Result<()> {
    assert!(!std::fs::exists(FIXTURES)?);
    for (name, mut program) in programs()? {
        let mut run =
            Checkpointer::open(format!("{FIXTURES}/{name}"), name)?.resume(&mut program)?;
        for _ in 0..7 {
            program.step()?;
            program.state.observe(1.);
        }
        run.finish(&program)?;
        std::fs::write(format!("{FIXTURES}/{name}.txt"), outlook(&mut program)?)?;
    }
    Ok(())
}
