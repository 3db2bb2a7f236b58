//! Asking a language model to mend a script, and telling what it has touched.

use std::{error::Error, fmt, process::Command, sync::Arc, time::Duration};

use crate::{
    process::Limits,
    python::{Statement, dedent, statements},
};

/// The cause is at the end of a traceback.
const ERROR_CHARACTERS: usize = 4000;

/// A language model, or anything else that answers a prompt. Closures are providers too.
pub trait Provider {
    /// The script is taken from the reply's fenced Python block, or is all of it if it has none.
    /// The provider keeps its own deadline.
    fn reply(&mut self, prompt: &str) -> Result<String, Box<dyn Error + Send + Sync>>;
}

impl<F: FnMut(&str) -> Result<String, Box<dyn Error + Send + Sync>>> Provider for F {
    fn reply(&mut self, prompt: &str) -> Result<String, Box<dyn Error + Send + Sync>> {
        self(prompt)
    }
}

/// A model's command-line client, which reads the prompt on standard input and prints its reply.
#[derive(Clone)]
#[must_use]
pub struct CommandProvider {
    command: String,
    limits: Limits,
}

impl CommandProvider {
    /// `command` is run by `sh`. The prompt never becomes part of it.
    pub fn new(command: impl Into<String>) -> Self {
        Self { command: command.into(), limits: Limits::new(Duration::from_secs(300)) }
    }

    /// How long one reply may take; 5 minutes by default. Then its process group is killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// Like [`Runner::stop_when`](crate::Runner::stop_when).
    pub fn stop_when(mut self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.limits.should_stop = Arc::new(should_stop);
        self
    }
}

impl Provider for CommandProvider {
    fn reply(&mut self, prompt: &str) -> Result<String, Box<dyn Error + Send + Sync>> {
        let ended = self.limits.run(Command::new("sh").arg("-c").arg(&self.command), prompt)?;
        let error = last_characters(ended.error.trim());
        match ended.exit_code {
            Some(0) => Ok(ended.output),
            Some(code) => Err(format!("it exited with {code}: {error}").into()),
            None => Err(error.into()),
        }
    }
}

impl fmt::Debug for CommandProvider {
    // The command may hold a key.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommandProvider")
            .field("timeout", &self.limits.timeout)
            .finish_non_exhaustive()
    }
}

pub fn prompt(script: &str, error: &str) -> String {
    let (script, error) = (script.trim_end(), last_characters(error.trim()));
    format!(
        "This script repeats one launch of a Triton kernel, and it fails. Mend what keeps it from \
         running, such as a missing import. Leave the kernel, its arguments, its grid and its options \
         as they are: a fault in those may be the very bug that is being looked for. Answer with the \
         whole script, in one fenced Python block.\n\n```python\n{script}\n```\n\nIt ends with:\n\n```text\n{error}\n```\n"
    )
}

/// The longest Python block, since a reply may also quote a line or an error.
pub fn script_in(reply: &str) -> Option<String> {
    let (mut blocks, mut open) = (Vec::new(), None::<(&str, &str, String)>);
    for line in reply.lines() {
        let language = line.trim().trim_start_matches('`');
        let fence = line.trim().strip_suffix(language).filter(|fence| fence.len() >= 3);
        match (&mut open, fence) {
            (None, Some(fence)) => open = Some((fence, language.trim(), String::new())),
            (Some((opening, ..)), Some(fence))
                if language.is_empty() && fence.len() >= opening.len() =>
            {
                blocks.extend(open.take())
            }
            (Some((.., text)), _) => text.extend([line, "\n"]),
            (None, None) => {}
        }
    }
    let preference = |(_, language, text): &(_, &str, String)| {
        (language.to_lowercase().starts_with("py"), text.len())
    };
    let block = blocks.into_iter().chain(open).max_by_key(preference);
    let script = block.map_or_else(|| reply.to_owned(), |(.., text)| text);
    // A block in a list is indented, and comments alone would pass for a script that works.
    Some(dedent(&Vec::from_iter(script.split_inclusive('\n'))))
        .filter(|script| !statements(script).is_empty())
}

/// Whether a repair differs from the original in what Triton compiles, and in the rest. Imports,
/// docstrings, comments and the choice of device count as neither.
pub fn changes(original: &str, repair: &str) -> [bool; 2] {
    let counts = |statement: &Statement| {
        let is_text =
            statement.lines[0].tokens.len() == 1 && statement.text.starts_with(['"', '\'']);
        !is_text
            && !statement.is_import()
            && !matches!(statement.name(), Some("traced_device" | "NOT_IN_THE_TRACE"))
    };
    let [original, repair] = [original, repair].map(statements);
    [true, false].map(|of_kernel| {
        let [original, repair] = [&original, &repair].map(|all| {
            let part = all
                .iter()
                .filter(|statement| counts(statement) && statement.is_for_triton() == of_kernel);
            Vec::from_iter(part.map(Statement::meaning))
        });
        original != repair
    })
}

fn last_characters(text: &str) -> &str {
    &text[text.char_indices().nth_back(ERROR_CHARACTERS - 1).map_or(0, |(start, _)| start)..]
}
