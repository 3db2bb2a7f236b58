//! The Python reader, which knows only docs/format.md, against a frozen store.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::programs::{Run, command, workspace};

/// Sliced along an inner dimension, so its slices interleave.
const EXPECTED: &str = "model:columns F32 [2, 7, 3] ced32eca18876c90a4eb3161499c7e40";

pub fn check(python: PathBuf) -> Result<()> {
    let (package, copy) = (workspace().join("crates/rekindle-checkpoint"), tempfile::tempdir()?);
    let read = |store: &Path| {
        command(&python, "-B").arg(package.join("examples/read_checkpoint.py")).arg(store).read()
    };
    let store = copy.path().join("store");
    command("cp", "-R").arg(package.join("tests/fixtures/format-1-ranks")).arg(&store).run()?;
    let tensors = read(&store)?;
    ensure!(tensors.lines().any(|line| line == EXPECTED), "the reader found:\n{tensors}");

    for checkpoint in fs::read_dir(store.join("checkpoints"))? {
        for file in fs::read_dir(checkpoint?.path())? {
            let path = file?.path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                let mut bytes = fs::read(&path)?;
                *bytes.last_mut().context("a shard is empty")? ^= 1;
                fs::write(path, bytes)?;
            }
        }
    }
    ensure!(read(&store).is_err(), "the reader took damaged shards for sound");
    Ok(())
}
