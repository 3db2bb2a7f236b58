//! A script from a trace of 1 GB: a real one, over and over.

use std::{env, fs::File, io::Write, path::Path};

use anyhow::{Context, Result};

use super::{Bench, Worker};
use crate::programs::{Python, Run, cargo, command, target};

pub fn run(bench: &mut Bench) -> Result<()> {
    let corpus = env::var_os("REKINDLE_CORPUS")
        .context("set REKINDLE_CORPUS to a folder that has triton-traces")?;
    let sample = Path::new(&corpus).join("triton-traces/autotune_sm90_triton36.ndjson.gz");
    let sample = command("gzip", "-dc").arg(sample).read()?;
    let directory = tempfile::tempdir_in(target())?;
    let path = directory.path().join("trace.ndjson");
    let mut trace = File::create(&path)?;
    (0..1_000_000_000_usize.div_ceil(sample.len()))
        .try_for_each(|_| trace.write_all(sample.as_bytes()))?;

    let built = cargo("bench --no-run -p rekindle-repro --bench script").executables()?;
    let ours = &Worker::start(&mut command(&built["script"], "--serve"))?;
    let peer = &Worker::start(&mut Python::TORCH.script("tritonparse_script.py")?)?;
    let request = &*format!("{}\t{}", path.display(), directory.path().display());
    bench.case("script from 1 GB", 3, (ours, request), &[("tritonparse", peer, request)])
}
