//! Standard output holds the result: for people, or with `--json` one value.

use std::{
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::Result;
use rekindle::checkpoint::{self, ErrorKind};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// `for_people` is in colour where it has an alternate form, and a terminal will show it.
    pub fn show(self, value: &impl Serialize, for_people: impl Display) -> Result<()> {
        let mut out = io::stdout().lock();
        let written = if self.json {
            let mut value = serde_json::to_value(value)?;
            value.sort_all_objects();
            writeln!(out, "{value:#}")
        } else if out.is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        {
            writeln!(out, "{for_people:#}")
        } else {
            writeln!(out, "{for_people}")
        };
        match written {
            // `head` has seen enough.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }

    /// [`show`](Self::show), for a command that checks nothing.
    pub fn done(self, value: &impl Serialize, for_people: impl Display) -> Result<ExitCode> {
        self.show(value, for_people.to_string().trim_end()).map(|()| ExitCode::SUCCESS)
    }

    pub fn fail(self, error: &anyhow::Error) -> ExitCode {
        eprintln!("error: {error:#}");
        let kind = error.downcast_ref().map(checkpoint::Error::kind);
        if self.json {
            let _ =
                self.show(&json!({ "ok": false, "error": format!("{error:#}"), "kind": kind }), "");
        }
        match kind {
            Some(ErrorKind::Corrupt | ErrorKind::Incomplete) => verdict(false),
            _ => ExitCode::FAILURE,
        }
    }
}

/// The exit code of a check.
pub fn verdict(has_passed: bool) -> ExitCode {
    ExitCode::from(if has_passed { 0 } else { 2 })
}
