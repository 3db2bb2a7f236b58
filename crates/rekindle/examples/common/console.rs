//! What the examples print.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;

/// Runs a program with rekindle's warnings shown, and prints its error on one line.
pub fn run(program: impl FnOnce() -> Result<ExitCode>) -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("rekindle=warn"));
    program().unwrap_or_else(|error| {
        // These errors quote their own cause already.
        if error.is::<rekindle::checkpoint::Error>() || error.is::<rekindle::weights::Error>() {
            note(format_args!("error: {error}"));
        } else {
            note(format_args!("error: {error:#}"));
        }
        ExitCode::FAILURE
    })
}

/// Prints a line that scripts read. A closed pipe is no reason to stop training.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Prints a line for people. Unlike `eprintln!`, it does not panic if nobody is listening.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
