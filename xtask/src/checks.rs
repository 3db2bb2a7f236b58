//! Checks that print one line each, and go on after a failure.

use anyhow::{Result, ensure};

#[derive(Default)]
pub struct Checks {
    failed: usize,
}

impl Checks {
    /// `check` returns a result, and what to say of it.
    pub fn run<T>(&mut self, name: &str, check: impl FnOnce() -> Result<(T, String)>) -> Option<T> {
        let outcome = check();
        match &outcome {
            Ok((_, detail)) => println!("ok    {name:<8} {detail}"),
            Err(error) => println!("FAIL  {name:<8} {error:#}"),
        }
        self.failed += usize::from(outcome.is_err());
        outcome.ok().map(|(result, _)| result)
    }

    /// For a check with nothing to pass on.
    pub fn say(&mut self, name: &str, check: impl FnOnce() -> Result<String>) {
        self.run(name, || check().map(|detail| ((), detail)));
    }

    pub fn conclude(self) -> Result<()> {
        ensure!(self.failed == 0, "{} of the checks failed", self.failed);
        Ok(())
    }
}
