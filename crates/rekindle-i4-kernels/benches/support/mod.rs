//! Answers `cargo xtask bench i4`: a request on each line, and a number for each.

use std::time::{Duration, Instant};

pub const SIDE: usize = 4096;

pub fn serve(mut answer: impl FnMut(&str) -> f64) {
    if !std::env::args().any(|argument| argument == "--serve") {
        return eprintln!("run this beside its peers: cargo xtask bench i4");
    }
    println!("ready");
    std::io::stdin().lines().for_each(|line| println!("{}", answer(&line.unwrap())));
}

/// The median of a short burst of calls, in seconds.
pub fn time(mut call: impl FnMut()) -> f64 {
    let (mut samples, burst) = (Vec::new(), Instant::now());
    while burst.elapsed() < Duration::from_millis(100) || samples.len() < 5 {
        let started = Instant::now();
        call();
        samples.push(started.elapsed());
    }
    samples.sort();
    samples[samples.len() / 2].as_secs_f64()
}
