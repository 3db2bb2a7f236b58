//! Background saves, against everything that writes to a tensor.

use std::{sync::mpsc, thread, time::Duration};

use anyhow::Result;
use candle_core::{Device, Tensor, Var};
use candle_nn::{Init, VarMap};
use rekindle::{
    prelude::*,
    state::{self, Restored, Role, State},
};

/// Large enough for the optimizer to use its threads, and for a copy to take a while.
const SIZE: usize = 1 << 17;

/// Two views of a parameter's storage, which a save must not lock twice.
struct Halves(Var);

impl Stateful for Halves {
    fn state(&self) -> state::Result<State> {
        let halves = self.0.chunk(2, 0)?;
        Ok(State::new().tensor("a", &halves[0], Role::Buffer).tensor("z", &halves[1], Role::Buffer))
    }

    fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
        Ok(())
    }
}

struct Trainee {
    params: Params,
    optimizer: AdamW,
    average: VarMap,
    halves: Halves,
}

impl Trainee {
    fn new() -> Result<Self> {
        let (params, average) = (Params::seeded(1, &Device::Cpu), VarMap::new());
        params.tie("head", "embedding")?;
        for name in ["embedding", "head", "layer.0", "layer.1", "layer.2"] {
            params.builder().get_with_hints(SIZE, name, Init::Uniform { lo: -1., up: 1. })?;
        }
        average.get(SIZE, "embedding", Init::Const(0.), candle_core::DType::F32, &Device::Cpu)?;
        let (optimizer, halves) =
            (AdamW::new(&params, AdamConfig::new(0.1))?, Halves(params.get("head").unwrap()));
        Ok(Self { params, optimizer, average, halves })
    }

    fn state(&mut self) -> Components<'_> {
        Components::new()
            .with("model", &mut self.params)
            .with("optimizer", &mut self.optimizer)
            .with("average", &mut self.average)
            .with("halves", &mut self.halves)
    }
}

fn race() -> Result<()> {
    let (store, mut trainee, mut reader) = (Store::memory(), Trainee::new()?, Trainee::new()?);
    let mut run = Checkpointer::new(&store, "race").keep_last(1).resume(&mut trainee.state())?;
    let mut gradients = Gradients::default();
    for (name, parameter) in trainee.params.trainable() {
        gradients.insert(name, &parameter, &parameter.ones_like()?)?;
    }
    let (average, tied) = (trainee.average.all_vars().remove(0), trainee.halves.0.clone());
    for round in 0..30 {
        let (expected, new) =
            (fingerprint(&trainee.state())?, Tensor::full(round as f32, SIZE, &Device::Cpu)?);
        run.save_in_background(&trainee.state(), &SaveOptions::new())?;
        thread::scope(|scope| {
            let setter = scope.spawn(|| average.set(&new));
            if round % 2 == 0 {
                tied.set(&new)?;
            }
            trainee.optimizer.step(&gradients, Rates::CONSTANT)?;
            anyhow::Ok(setter.join().unwrap()?)
        })?;
        run.wait()?;
        store.head()?.unwrap().restore(&mut reader.state())?;
        assert_eq!(fingerprint(&reader.state())?, expected, "round {round}");
        assert_ne!(fingerprint(&trainee.state())?, expected);
    }
    Ok(())
}

#[test]
fn a_background_save_holds_the_values_at_the_call_and_never_deadlocks() -> Result<()> {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(race()));
    outcome.recv_timeout(Duration::from_secs(300))?
}
