//! The workspace's checks. They only start other programs, so this builds in seconds.

mod ci;
mod programs;
mod smoke;
mod trainer;

use clap::Parser;

/// The workspace's checks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Train, kill, resume and compare
    Smoke(smoke::Args),
    /// Everything that CI checks
    Ci,
}

fn main() -> anyhow::Result<()> {
    let task = Task::parse();
    std::env::set_current_dir(programs::workspace())?;
    match task {
        Task::Smoke(args) => smoke::run(&args),
        Task::Ci => ci::run(),
    }
}
