//! What was stored by an earlier release has to keep loading.

use std::{fs, path::Path};

use rekindle_checkpoint::state::{fingerprint, rand::RngCore};

use crate::support::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

/// Its second checkpoint reuses a shard of the first.
fn state(step: u64) -> Components<'static> {
    let rng = Rng::seeded(7);
    (0..step).for_each(|_| _ = rng.stream("data").next_u64());
    let tied =
        Tensor::new(&[[step as f32, 1.], [2., 3.]], CPU).unwrap().to_dtype(DType::BF16).unwrap();
    Components::extending(Model::at(step))
        .with(
            "extra",
            Tensors(vec![
                ("a", tied.clone()),
                ("b", tied),
                ("empty", Tensor::zeros(0, DType::U8, CPU).unwrap()),
            ]),
        )
        .with("rng", rng)
        .with("config", Settings(("wide", 0.1)))
        .with("best", Value((step, Some(f64::INFINITY), u128::MAX)))
}

#[test]
fn format_1_loads_and_can_be_continued() -> Result<()> {
    let copy = tempdir()?;
    for (path, bytes) in files(FIXTURE) {
        let path = copy.path().join(path.strip_prefix(FIXTURE)?);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, bytes)?;
    }
    let (store, mut restored) = (Store::open(&copy)?, state(0));
    let mut run = writer(&store).keep_last(1).resume(&mut restored)?;
    assert_eq!(fingerprint(&restored)?, fingerprint(&state(2))?);
    let head = &run.resumed().unwrap().checkpoint;
    assert_eq!(
        (head.label.as_deref(), head.metrics["loss"], head.pinned),
        (Some("second"), 0.25, true)
    );

    run.save(&state(3))?;
    store.latest()?.unwrap().restore(&mut restored)?;
    assert_eq!(fingerprint(&restored)?, fingerprint(&state(3))?);
    Ok(())
}

#[test]
#[ignore = "writes the fixture for a new format version; never run it over a released one"]
fn write_fixture() -> Result<()> {
    assert!(!Path::new(FIXTURE).exists());
    let mut run = writer(&Store::open(FIXTURE)?).resume(&mut state(0))?;
    run.save(&state(1))?;
    run.save_with(&state(2), &SaveOptions::new().label("second").metric("loss", 0.25).pin())?;
    Ok(())
}
