//! The `rekindle` command. It only reads arguments and prints; the libraries do the work.

mod machine;
mod output;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use output::Output;

/// Diagnoses a training machine, and looks after checkpoints.
#[derive(Parser)]
#[command(
    name = "rekindle",
    version,
    after_help = "Exit codes: 0 fine, 1 could not run, 2 a check failed."
)]
struct Cli {
    /// Print one JSON value on standard output
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Describe this machine, with a fix for each problem
    Doctor(machine::Doctor),
    /// Do the same, and check that each device computes the right numbers
    Smoke(machine::Smoke),
}

fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(Cli { json, command }) => {
            let output = Output { json };
            command.run(output).unwrap_or_else(|error| output.fail(&error))
        }
        // clap's own code for bad flags is 2, which here means that a check failed.
        Err(error) if error.use_stderr() => {
            let message = error.render().to_string();
            let output = Output { json: std::env::args_os().any(|argument| argument == "--json") };
            output.fail(&anyhow::anyhow!("{}", message.trim_start_matches("error: ").trim_end()))
        }
        Err(help) => help.exit(),
    }
}

impl Command {
    fn run(self, output: Output) -> Result<ExitCode> {
        match self {
            Self::Doctor(doctor) => doctor.run(output),
            Self::Smoke(smoke) => smoke.run(output),
        }
    }
}
