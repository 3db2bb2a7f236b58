//! Answers `cargo xtask bench repro`: on each line a trace and a folder, and for each the seconds.

use std::{env, fs, io, path::Path, time::Instant};

use anyhow::{Context, Result};
use rekindle_repro::Trace;

fn main() -> Result<()> {
    if !env::args().any(|argument| argument == "--serve") {
        eprintln!("run this beside its peer: cargo xtask bench repro");
        return Ok(());
    }
    println!("ready");
    for line in io::stdin().lines() {
        let (line, started) = (line?, Instant::now());
        let (trace, folder) = line.split_once('\t').context("that is not a request")?;
        Trace::open(trace)?.script(0)?.write(Path::new(folder).join("script.py"))?;
        println!("{}", started.elapsed().as_secs_f64());
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        status
            .lines()
            .filter(|line| line.starts_with("VmHWM"))
            .for_each(|peak| eprintln!("{peak}"));
    }
    Ok(())
}
