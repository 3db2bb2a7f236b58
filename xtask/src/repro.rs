//! Makes a script for each kind of launch in some traces, and has Python compile or run them.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    checks::Checks,
    programs::{Python, Run, build_programs, command, workspace},
};

pub fn compile(python: PathBuf) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let scripts = write_scripts(&build_programs()?["rekindle"], scratch.path())?;
    command(python, "-m py_compile").args(scripts).run()
}

pub fn interpret() -> Result<()> {
    let (rekindle, scratch) = (&build_programs()?["rekindle"], tempfile::tempdir()?);
    let scripts = write_scripts(rekindle, scratch.path())?;
    let mut checks = Checks::default();
    checks.say("results", || {
        Python::TORCH.script("check_scripts.py")?.args(&scripts).run()?;
        Ok(format!("{} scripts agree with PyTorch", scripts.len()))
    });
    checks.say("execute", || {
        let mut repro = command(rekindle, "repro --execute --launch-index 2 --python");
        repro
            .arg(Python::TORCH.install()?)
            .arg(fixture())
            .arg("--out")
            .arg(scratch.path().join("run.py"));
        let said = repro.env("TRITON_INTERPRET", "1").read()?;
        ensure!(said.contains("source: from 8 to 27"), "it said {said}");
        Ok("a script runs by itself, on its saved tensors".into())
    });
    checks.conclude()
}

fn fixture() -> PathBuf {
    workspace().join("crates/rekindle-repro/tests/fixtures/trace.ndjson")
}

/// Every launch of our own trace, and the first of each group in the corpus.
fn write_scripts(rekindle: &Path, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut launches = Vec::from_iter((0..5).map(|index| (fixture(), index)));
    match env::var_os("REKINDLE_CORPUS") {
        Some(corpus) => {
            for entry in fs::read_dir(Path::new(&corpus).join("triton-traces"))? {
                let trace = entry?.path();
                if trace.to_str().is_some_and(|name| name.contains("_triton3")) {
                    launches.extend(
                        first_launches(rekindle, &trace)?
                            .into_iter()
                            .map(|index| (trace.clone(), index)),
                    );
                }
            }
        }
        None => eprintln!("public traces: SKIPPED, since REKINDLE_CORPUS is not set"),
    }
    let write = |(number, (trace, index)): (usize, (PathBuf, u64))| {
        let script = folder.join(format!("script_{number}.py"));
        let mut repro = command(rekindle, &format!("repro --launch-index {index} --out"));
        let output = repro.arg(&script).arg(trace).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(script)
    };
    launches.into_iter().enumerate().map(write).collect()
}

fn first_launches(rekindle: &Path, trace: &Path) -> Result<Vec<u64>> {
    let listing: Value =
        serde_json::from_str(&command(rekindle, "repro --list --json").arg(trace).read()?)?;
    let kernels = listing["kernels"].as_array().into_iter().flatten();
    let groups = kernels.flat_map(|kernel| kernel["groups"].as_array()).flatten();
    groups
        .map(|group| group["indices"][0]["start"].as_u64().context("a group has no launch"))
        .collect()
}
