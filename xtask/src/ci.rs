//! Everything that CI checks, the quickest first.

use std::{env, path::PathBuf, process::Command, time::Instant};

use anyhow::Result;

use crate::{
    cuda, dependencies, finetune, layers, mpi,
    programs::{Run, cargo, command, document, prepend_path, script, target, tools},
    reader, released_docs, repro, servers, slurm, smoke, torture,
};

pub fn run() -> Result<()> {
    stage("rustfmt", || cargo("fmt --all --check").run())?;
    with_tool("actionlint", "lint/bin/actionlint", |actionlint| command(actionlint, "").run())?;
    with_tool("shellcheck", "lint/bin/shellcheck", |shellcheck| {
        let scripts = ["empty-compiler", "nvcc-without-archives", "run-on-gpu"].map(script);
        let recipes =
            ["slurm.sbatch", "mpirun.sh", "torchrun.sh"].map(|name| format!("docs/recipes/{name}"));
        command(shellcheck, ".ci/run").args(scripts).args(recipes).run()
    })?;
    with_tool("ruff", "lint/bin/ruff", |ruff| {
        command(&ruff, "check --no-cache").run()?;
        command(&ruff, "format --no-cache --check").run()
    })?;
    with_tool("mypy", "lint/bin/mypy", |mypy| {
        let mut mypy =
            command(mypy, "--strict --ignore-missing-imports xtask/peers crates --cache-dir");
        mypy.arg(target().join("mypy")).run()
    })?;
    stage("dependency rules", dependencies::check)?;
    stage("layers", layers::check)?;
    stage("clippy", || cargo("clippy --workspace --all-targets --locked -- -D warnings").run())?;
    stage("clippy for cuda", cuda_clippy)?;
    with_tool("clippy for metal", "cross/bin/cargo-clippy", |_| metal_clippy())?;
    stage("rustdoc", document)?;
    stage("tests", || cargo("test --workspace").run())?;
    if cfg!(target_os = "linux") {
        stage("tests on the stand-in for CUDA", cuda::test_on_stand_in)?;
        stage("tests on a disk", || cargo("test --workspace --lib -- --ignored direct_io").run())?;
    }
    match env::var_os("REKINDLE_CORPUS") {
        Some(_) => stage("tests on the corpus", || {
            cargo("test --workspace --tests -- --ignored corpus").run()
        })?,
        None => eprintln!("== tests on the corpus: SKIPPED, since REKINDLE_CORPUS is not set"),
    }
    with_tool("reader in Python", "lint/bin/python", reader::check)?;
    with_tool("real TensorBoard", "tensorboard/bin/python", |_| {
        cargo("test --workspace --tests -- --ignored real_tensorboard").run()
    })?;
    with_tool("fine-tuning beside PEFT", "peft/bin/python", |_| {
        finetune::run(&finetune::Args { tiny: true })
    })?;
    with_tool("scripts of repro", "lint/bin/python", repro::compile)?;
    with_tool("tests on MinIO and Azurite", "azurite", |_| {
        servers::run_with_both(&mut cargo("test --workspace --tests -- --ignored minio azurite"))
    })?;
    with_tool("torture", "minio", |_| torture::run(&torture::Args::SHORT))?;
    if mpi::is_installed() {
        with_tool("ranks under Open MPI", "minio", |_| mpi::run())?;
    } else {
        eprintln!("== ranks under Open MPI: SKIPPED, since mpirun is missing; .ci/run installs it");
    }
    if mpi::is_installed() && slurm::is_possible() {
        with_tool("recipes under SLURM", "peft/bin/python", |_| {
            slurm::run(&slurm::Args::default())
        })?;
    } else {
        eprintln!("== recipes under SLURM: SKIPPED, since they need root, SLURM and Open MPI");
    }
    if released_docs::is_in_history() {
        stage("released docs", released_docs::run)?;
    } else {
        eprintln!("== released docs: SKIPPED, since this clone lacks the released commit");
    }
    with_tool("NEON under qemu", "cross/bin/cargo", |_| neon())?;
    stage("smoke", || smoke::run(&smoke::Args::default()))?;
    // A workspace build unifies features, and so hides one that a crate forgot to ask for.
    stage("rekindle-checkpoint alone", || cargo("test -p rekindle-checkpoint").run())
}

fn cuda_clippy() -> Result<()> {
    cuda::cargo_without_toolkit("clippy --all-targets").args(["--", "-D", "warnings"]).run()
}

/// The cross toolchain is the oldest Rust that is supported, so this checks that too.
fn metal_clippy() -> Result<()> {
    let words = "clippy -p rekindle-cli --no-default-features --features metal --target aarch64-apple-darwin";
    let mut clippy = cross_cargo(words)?;
    let compilers = ["CC_aarch64_apple_darwin", "AR_aarch64_apple_darwin"]
        .map(|name| (name, script("empty-compiler")));
    clippy.args(["--", "-D", "warnings"]).envs(compilers).run()
}

fn neon() -> Result<()> {
    if command("qemu-aarch64", "--version").read().is_err() {
        eprintln!(
            "== NEON under qemu: SKIPPED, since qemu-aarch64 is missing; .ci/run installs it"
        );
        return Ok(());
    }
    const PACKAGE: &str = "-p rekindle-i4-kernels --target aarch64-unknown-linux-gnu";
    cross_cargo(&format!("clippy {PACKAGE} -- -D warnings"))?.run()?;
    for (cpu, kernels) in [("max", "neon-dotprod,neon,portable"), ("cortex-a53", "neon,portable")] {
        cross_cargo(&format!("test {PACKAGE} --test exact"))?
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
            .env(
                "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER",
                "qemu-aarch64 -L /usr/aarch64-linux-gnu",
            )
            .envs([("QEMU_CPU", cpu), ("REKINDLE_EXPECTED_KERNELS", kernels)])
            .run()?;
    }
    Ok(())
}

fn cross_cargo(words: &str) -> Result<Command> {
    let programs = tools().join("cross/bin");
    let mut cargo = command(programs.join("cargo"), words);
    cargo
        .env("PATH", prepend_path(&programs)?)
        .env("CARGO_TARGET_DIR", target().join("cross"))
        .env_remove("CARGO");
    Ok(cargo)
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
