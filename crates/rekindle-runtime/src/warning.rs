//! Warnings that reach the user, whether or not the program has set up logging.

use std::{
    fmt::Display,
    io::{self, Write},
};

use log::LevelFilter;
use tracing::{Dispatch, Level, dispatcher, subscriber::NoSubscriber};

/// Reports a warning, as all of rekindle's crates do.
///
/// It goes to the program's `tracing` subscriber, or else to its `log` logger. With neither, it is
/// printed on standard error.
pub fn warn(message: impl Display) {
    if has_subscriber() || has_logger() {
        tracing::event!(Level::WARN, "{message}");
        return;
    }
    // One write keeps the lines of several threads or ranks apart.
    let line = format!("rekindle: warning: {message}\n");
    // A closed standard error is no reason to stop training.
    let _ = io::stderr().write_all(line.as_bytes());
}

fn has_subscriber() -> bool {
    !dispatcher::get_default(Dispatch::is::<NoSubscriber>)
}

/// `log` cannot be asked directly. Until a logger is set, the level is off and the logger has no
/// fields. The second test lets `RUST_LOG=off` silence a real logger.
fn has_logger() -> bool {
    log::max_level() != LevelFilter::Off || size_of_val(log::logger()) > 0
}
