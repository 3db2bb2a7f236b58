//! Everything that CI checks, the quickest first.

use std::{path::PathBuf, time::Instant};

use anyhow::Result;

use crate::{
    programs::{Run, cargo, command, tools},
    smoke,
};

pub fn run() -> Result<()> {
    stage("rustfmt", || cargo("fmt --all --check").run())?;
    with_tool("actionlint", "lint/bin/actionlint", |actionlint| command(actionlint, "").run())?;
    stage("clippy", || cargo("clippy --workspace --all-targets --locked -- -D warnings").run())?;
    stage("rustdoc", || {
        cargo("doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()
    })?;
    stage("tests", || cargo("test --workspace").run())?;
    stage("smoke", || smoke::run(&smoke::Args::default()))?;
    // A workspace build unifies features, and so hides one that a crate forgot to ask for.
    stage("rekindle-checkpoint alone", || cargo("test -p rekindle-checkpoint").run())
}

fn stage(name: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    eprintln!("== {name}");
    check().inspect(|()| eprintln!("== {name}: passed in {:.0?}", started.elapsed()))
}

/// Runs a stage that needs a program of `.ci/run`'s, or says that it is skipped.
fn with_tool(name: &str, tool: &str, check: impl FnOnce(PathBuf) -> Result<()>) -> Result<()> {
    let tool = tools().join(tool);
    if !tool.exists() {
        eprintln!("== {name}: SKIPPED, since {} is missing; .ci/run installs it", tool.display());
        return Ok(());
    }
    stage(name, || check(tool))
}
