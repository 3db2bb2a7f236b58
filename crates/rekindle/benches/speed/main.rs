//! Answers `cargo xtask bench`: on each line an action, a model and a place, and for each the seconds.

mod limits;
mod subject;

use std::{collections::HashMap, env, io, time::Instant};

use anyhow::{Result, bail};
use limits::Limits;
use subject::Subject;

fn main() -> Result<()> {
    if !env::args().any(|argument| argument == "--serve") {
        eprintln!("run this beside its peers: cargo xtask bench checkpoint");
        return Ok(());
    }
    let (mut subjects, mut limits) = (HashMap::new(), Limits::default());
    println!("ready");
    for line in io::stdin().lines() {
        let line = line?;
        let seconds = match Vec::from_iter(line.splitn(3, ' '))[..] {
            ["raw", action, place] => limits.time(action, place)?,
            [action, model, place] => {
                let key = (model.to_owned(), place.to_owned());
                if !subjects.contains_key(&key) {
                    subjects.insert(key.clone(), Subject::new(model, place)?);
                }
                subjects.get_mut(&key).expect("it was just made").time(action)?
            }
            _ => bail!("{line:?} is not a request"),
        };
        println!("{seconds}");
    }
    Ok(())
}

fn time<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    let started = Instant::now();
    work().map_err(Into::into)?;
    Ok(started.elapsed().as_secs_f64())
}
