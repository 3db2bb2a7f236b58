//! Standard output holds the result: for people, or with `--json` one value.

use std::{
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::Result;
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

    pub fn fail(self, error: &anyhow::Error) -> ExitCode {
        eprintln!("error: {error:#}");
        if self.json {
            let _ = self.show(&json!({ "ok": false, "error": format!("{error:#}") }), "");
        }
        ExitCode::FAILURE
    }
}
