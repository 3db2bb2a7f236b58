//! Saves, restores and optimizer steps. The state is GPT-2 small with AdamW's moments.

use std::process::Command;

use anyhow::{Context, Result};

use super::{Bench, Worker};
use crate::{
    programs::{Python, Run, cargo, command, target},
    servers::{BUCKET, Minio, s3_at},
};

const ROUNDS: u16 = 5;
const SAVERS: [(&str, &str); 4] =
    [("safetensors", "safetensors"), ("torch", "torch.save"), ("dcp", "DCP"), ("orbax", "Orbax")];

fn worker() -> Result<Command> {
    let built = cargo("bench --no-run -p rekindle --features aws --bench speed").executables()?;
    Ok(command(&built["speed"], "--serve"))
}

pub fn train(bench: &mut Bench) -> Result<()> {
    let ours = &Worker::start(&mut worker()?)?;
    let torch = &Worker::start(&mut Python::TORCH.script("adamw.py")?)?;
    let peers = [("PyTorch fused", torch, "step"), ("candle", ours, "candle-step 30M -")];
    bench.case("adamw step", 21, (ours, "step 30M -"), &peers)
}

pub fn checkpoint(bench: &mut Bench) -> Result<()> {
    let (mut rust, mut python) = (worker()?, Python::TORCH.script("checkpoints.py")?);
    // /tmp is often in memory.
    let (directory, minio) = (tempfile::tempdir_in(target())?, Minio::start()?);
    let local = directory.path().to_str().context("the target directory is not UTF-8")?;
    let s3 = &format!("s3://{BUCKET}");
    let python = Worker::start(s3_at(minio.port, &mut python))?;
    let rust = s3_at(minio.port, &mut rust);

    for (kind, place, savers) in [("local", local, &SAVERS[..]), ("s3", s3, &SAVERS[..3])] {
        let ours = &Worker::start(rust)?;
        let limits = match kind {
            "local" => [("raw write and fsync", "write"), ("memcpy", "memcpy")],
            _ => [("raw parallel transfer", "put"), ("raw parallel transfer", "get")],
        };
        for (action, (limit, raw)) in ["save", "restore"].into_iter().zip(limits) {
            let mut peers = vec![(limit, ours, format!("raw {raw} {place}"))];
            let mapped = (kind, action) == ("local", "restore");
            for (saver, name) in
                savers.iter().chain(mapped.then_some(&("torch-mmap", "torch.load, mmap")))
            {
                let name =
                    if (action, *saver) == ("restore", "torch") { "torch.load" } else { name };
                peers.push((name, &python, format!("{action} {saver} {place}")));
            }
            bench.case(
                &format!("{kind} {action}"),
                ROUNDS,
                (ours, format!("{action} gpt2 {place}")),
                &peers,
            )?;
        }
    }

    let (ours, place) = (&Worker::start(rust)?, &format!("{local}/background"));
    let memcpy = || ("memcpy", ours, "raw memcpy -".to_owned());
    let request = |action| (ours, format!("{action} gpt2 {place}"));
    bench.once("background wait, first save", request("wait"), &[memcpy()])?;
    let peers =
        SAVERS[2..].iter().map(|(saver, name)| (*name, &python, format!("call {saver} {local}")));
    bench.case("background call", ROUNDS, request("call"), &Vec::from_iter(peers))?;
    bench.case("background wait", 2 * ROUNDS, request("wait"), &[memcpy()])?;
    let peers = [memcpy(), ("a step alone", ours, request("step").1)];
    bench.case("background call and step", 2 * ROUNDS, request("call-and-step"), &peers)?;
    drop(python);

    let growth = [
        ("7GB", "per byte at 7 GB", "gpt2", "at 1.49 GB"),
        ("50000", "per tensor at 50,000", "5000", "at 5,000"),
    ];
    for (large, case, small, peer) in growth {
        let ours = &Worker::start(rust)?;
        for action in ["save", "restore"] {
            let request = |model| format!("{action} {model} {local}/growth");
            bench.case(
                &format!("{action} {case}"),
                ROUNDS,
                (ours, request(large)),
                &[(peer, ours, request(small))],
            )?;
        }
    }
    Ok(())
}

/// A store on MinIO that has kept 10,000 checkpoints, beside a new one.
pub fn history(bench: &mut Bench) -> Result<()> {
    let (mut rust, minio) = (worker()?, Minio::start()?);
    let ours = &Worker::start(s3_at(minio.port, &mut rust))?;
    let request = |action, store| format!("{action} tiny s3://{BUCKET}/{store}");
    (0..10_000).try_for_each(|_| ours.ask(&request("append", "old")).map(drop))?;
    for (case, action) in [("save", "append"), ("find the head", "find"), ("resume", "resume")] {
        let peer = [("in a new store", ours, request(action, "new"))];
        bench.case(
            &format!("{case} after 10,000 saves"),
            11,
            (ours, request(action, "old")),
            &peer,
        )?;
    }
    let log = minio.objects("old/tiny/log/")?;
    println!("the log takes {:.1} MB", log.iter().map(|(_, size)| size).sum::<u64>() as f64 / 1e6);
    Ok(())
}
