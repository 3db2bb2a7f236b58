//! Standard output holds the result: for people, or with `--json` one value.

use std::{
    env,
    fmt::Display,
    io::{self, BufWriter, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::Result;
use rekindle::checkpoint::{self, ErrorKind};
use serde::Serialize;
use serde_json::json;

use crate::text::printable;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// `for_people` is in colour where it has an alternate form, and a terminal will show it.
    pub fn show(self, value: &impl Serialize, for_people: impl Display) -> Result<()> {
        stream(|out| {
            if self.json {
                let mut value = serde_json::to_value(value)?;
                value.sort_all_objects();
                writeln!(out, "{value:#}")
            } else if shows_colour() {
                writeln!(out, "{for_people:#}")
            } else {
                writeln!(out, "{for_people}")
            }
        })?;
        Ok(())
    }

    /// [`show`](Self::show), for a command that checks nothing.
    pub fn done(self, value: &impl Serialize, for_people: impl Display) -> Result<ExitCode> {
        self.show(value, for_people.to_string().trim_end()).map(|()| ExitCode::SUCCESS)
    }

    pub fn fail(self, error: &anyhow::Error) -> ExitCode {
        let message = describe(error);
        // It may quote stored text, and a terminal would obey the control characters in that.
        let lines = Vec::from_iter(message.lines().map(printable));
        note(format_args!("error: {}", lines.join("\n")));
        let kind = error.downcast_ref().map(checkpoint::Error::kind);
        if self.json {
            let _ = self.show(&json!({ "ok": false, "error": message, "kind": kind }), "");
        }
        match kind {
            Some(ErrorKind::Corrupt | ErrorKind::Incomplete) => verdict(false),
            _ => ExitCode::FAILURE,
        }
    }
}

#[derive(PartialEq, Eq)]
pub enum Delivery {
    Whole,
    /// `head` has seen enough, which is no error.
    PipeClosed,
}

/// Has `write` print on standard output, through a buffer.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Delivery> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Ok(()) => Ok(Delivery::Whole),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Delivery::PipeClosed),
        Err(error) => Err(error.into()),
    }
}

pub fn shows_colour() -> bool {
    io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// The error and its causes on one line. A checkpoint's error quotes its own cause already.
fn describe(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Shows the libraries' warnings, or what `RUST_LOG` asks for.
pub fn show_warnings() {
    let filter = env_logger::Env::new().default_filter_or("rekindle=warn");
    env_logger::init_from_env(filter);
}

/// The exit code of a check.
pub fn verdict(has_passed: bool) -> ExitCode {
    ExitCode::from(if has_passed { 0 } else { 2 })
}
