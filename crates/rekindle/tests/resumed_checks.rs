//! Gradient checks across stops and resumes. A stop request holds for the whole process, so this has one
//! of its own.

#![cfg(unix)]

use std::{
    path::Path,
    process::{self, Command},
    thread,
};

use anyhow::Result;
use rekindle::{
    candle_core::{DType, Device, Module, Tensor},
    nn,
    prelude::*,
};

/// Resumes the run, and returns each step that called its loss more than once, with how often it did.
fn train(store: &Path, last_step: u64, on_call: impl Fn()) -> Result<Vec<(u64, usize)>> {
    let params = Params::seeded(7, &Device::Cpu);
    let model = nn::linear(4, 2, params.builder())?;
    let optimizer = AdamW::new(&params, AdamConfig::new(1e-3))?;
    let mut state = TrainingState::new(params, optimizer, Rng::seeded(7));
    let mut run = Checkpointer::open(store, "checks")?.resume(&mut state)?;

    let inputs = Tensor::ones((3, 4), DType::F32, &Device::Cpu)?;
    let mut checks = Vec::new();
    for step in state.step()..last_step {
        let mut calls = 0;
        state.train_step(|| {
            calls += 1;
            on_call();
            model.forward(&inputs)?.sqr()?.mean_all()
        })?;
        if calls > 1 {
            checks.push((step, calls));
        }
    }
    run.finish(&state)?;
    Ok(checks)
}

#[test]
fn a_resume_neither_repeats_nor_skips_a_check_and_a_stop_request_leaves_one_due() -> Result<()> {
    let store = tempfile::tempdir()?;
    let mut checked_steps = Vec::new();
    for last_step in [1, 2, 20, 21, 30] {
        checked_steps
            .extend(train(store.path(), last_step, || ())?.into_iter().map(|(step, _)| step));
    }
    assert_eq!(checked_steps, [0, 20]);

    let stop = StopSignal::install()?;
    let request_stop = || {
        let own_id = process::id().to_string();
        assert!(Command::new("sh").args(["-c", "kill $0", &own_id]).status().unwrap().success());
        while !stop.requested() {
            thread::yield_now();
        }
    };
    let folder = tempfile::tempdir()?;
    // The check's first evaluation, and the one that is trained on.
    assert_eq!(train(folder.path(), 1, request_stop)?, [(0, 2)]);
    let position: serde_json::Value =
        Store::open(folder.path())?.checkpoint(&Pick::Head)?.value("loop")?;
    assert_eq!((position["step"].as_u64(), position.get("checks_done")), (Some(1), None));
    Ok(())
}
