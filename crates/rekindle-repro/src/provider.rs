//! Where repairs come from: a language model, or anything else that answers a prompt.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use subprocess::Exec;

use crate::{process::Limits, repair::error_tail};

/// A language model, or anything else that answers a prompt. Closures are providers too.
///
/// # Examples
///
/// Here `sh` stands in for Python.
///
/// ```
/// use rekindle_repro::Runner;
///
/// # if cfg!(not(unix)) { return Ok(()); }
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("repro.py");
/// std::fs::write(&path, "exit 3")?;
///
/// let provider = |prompt: &str| {
///     assert!(prompt.contains("exit 3"));
///     Ok("exit 0".to_owned())
/// };
/// let outcome = Runner::new().python("sh").repair_with(provider, 2).run(&path)?;
/// assert!(outcome.last.succeeded());
/// assert_eq!(outcome.retries_used, 1);
/// assert_eq!(outcome.last.path, folder.path().join("repro.repair-1.py"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Provider {
    /// The script is taken from the reply's fenced Python block, or is all of it if it has none.
    /// The provider enforces its own timeout.
    ///
    /// # Errors
    ///
    /// If there is no reply. A [`Runner`](crate::Runner) records the message as a warning, and
    /// counts the call as a retry. A [`CommandProvider`] fails if its command cannot be started,
    /// exits with a code other than 0, or is killed.
    fn reply(&mut self, prompt: &str) -> Result<String, Box<dyn Error + Send + Sync>>;
}

impl<F: FnMut(&str) -> Result<String, Box<dyn Error + Send + Sync>>> Provider for F {
    fn reply(&mut self, prompt: &str) -> Result<String, Box<dyn Error + Send + Sync>> {
        self(prompt)
    }
}

/// A model's command-line client, which reads the prompt on standard input and prints its reply.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
///
/// use rekindle_repro::{CommandProvider, Provider};
///
/// # if cfg!(not(unix)) { return Ok(()); }
/// // `cat` stands in for a model's client, and so the reply is the prompt.
/// let mut provider = CommandProvider::new("cat").timeout(Duration::from_secs(30));
/// assert_eq!(provider.reply("hello")?, "hello");
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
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
        let shell = Exec::cmd("sh").arg("-c").arg(&self.command);
        let finished = self.limits.run(shell, prompt)?;
        let error = error_tail(&finished.error);
        match finished.exit_code {
            Some(0) => Ok(finished.output),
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
