//! The Python reader, which knows only docs/format.md, against frozen stores.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    programs::{Run, command, workspace},
    servers::files,
};

/// Each store, the directory in it to damage, and a line that the reader has to print.
const CASES: [(&str, &str, &str); 4] = [
    // Sliced along an inner dimension, so its slices interleave.
    (
        "format-1-ranks",
        "checkpoints",
        "model:columns F32 [2, 7, 3] ced32eca18876c90a4eb3161499c7e40",
    ),
    // The run went back from step 20.
    ("format-2", "history", "'loss' has 8 values, and is 0.125 at step 8"),
    ("format-2", "checkpoints", "'val/loss' has 3 values, and is 0.5 at step 7"),
    // Only the log holds the last value.
    ("format-3", "history", "'val/loss' has 2 values, and is 0.25 at step 6"),
];

pub fn check(python: PathBuf) -> Result<()> {
    let package = workspace().join("crates/rekindle-checkpoint");
    let read = |store: &Path| {
        command(&python, "-B").arg(package.join("examples/read_checkpoint.py")).arg(store).read()
    };
    for (fixture, directory, expected) in CASES {
        let copy = tempfile::tempdir()?;
        let store = copy.path().join("store");
        command("cp", "-R").arg(package.join("tests/fixtures").join(fixture)).arg(&store).run()?;
        let found = read(&store)?;
        ensure!(found.lines().any(|line| line == expected), "the reader found:\n{found}");

        damage_tensors(&store.join(directory))?;
        ensure!(read(&store).is_err(), "the reader took damage in {directory} for sound");
    }
    Ok(())
}

fn damage_tensors(directory: &Path) -> Result<()> {
    for name in files(directory).iter().filter(|name| name.ends_with(".safetensors")) {
        let path = directory.join(name);
        let mut bytes = fs::read(&path)?;
        *bytes.last_mut().context("a file is empty")? ^= 1;
        fs::write(path, bytes)?;
    }
    Ok(())
}
