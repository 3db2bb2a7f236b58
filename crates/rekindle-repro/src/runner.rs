use std::{
    fmt,
    fs::{self, File},
    io::{self, Write},
    mem,
    path::{self, Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::Serialize;

use subprocess::Exec;

use crate::{
    Error, Provider, Result,
    process::Limits,
    repair::{self, Changes},
};

/// Runs a script, and with it **code from the trace**, as this user and with no sandbox.
///
/// # Examples
///
/// Here `sh` stands in for Python.
///
/// ```
/// use std::time::Duration;
///
/// use rekindle_repro::Runner;
///
/// # if cfg!(not(unix)) { return Ok(()); }
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("repro.py");
/// std::fs::write(&path, "echo launched")?;
///
/// let outcome = Runner::new().python("sh").timeout(Duration::from_secs(30)).run(&path)?;
/// assert!(outcome.last.succeeded());
/// assert_eq!(outcome.last.output, "launched\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Runner<'a> {
    python: PathBuf,
    limits: Limits,
    repair: Option<(Box<dyn Provider + 'a>, u32)>,
}

/// The result of [`Runner::run`]: every run of a script and of its repairs.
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
/// std::fs::write(&path, "echo 'out of bounds' >&2; exit 3")?;
///
/// // A script that fails is an outcome, and not an error.
/// let outcome = Runner::new().python("sh").run(&path)?;
/// assert_eq!(outcome.last.exit_code, Some(3));
/// assert_eq!(outcome.last.error, "out of bounds\n");
/// assert_eq!(outcome.retries_used, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[must_use = "a script's failure is reported here, and not as an error"]
#[non_exhaustive]
pub struct Outcome {
    /// The last run.
    #[serde(flatten)]
    pub last: Attempt,
    /// How often a repair was asked for.
    pub retries_used: u32,
    /// The runs before the last, the original's first.
    pub earlier: Vec<Attempt>,
    /// The repairs that did not come, and those that have changed the kernel or the launch.
    pub warnings: Vec<String>,
}

/// One run of one script.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Attempt {
    /// The script's file, which is kept.
    pub path: PathBuf,
    /// `None` if it was killed.
    pub exit_code: Option<i32>,
    /// The last MiB of its standard output.
    pub output: String,
    /// The last MiB of its standard error, and why it was killed if it was.
    pub error: String,
    /// Whether it was killed at the timeout.
    pub timed_out: bool,
    /// Whether it is a repair whose kernel is not the original's, which may hide the bug.
    pub changes_kernel: bool,
    /// Likewise for the arguments, the grid, the options and the code that launches.
    pub changes_launch: bool,
}

impl Attempt {
    /// Whether it exited with 0.
    pub fn succeeded(&self) -> bool {
        self.exit_code == Some(0)
    }
}

impl<'a> Runner<'a> {
    /// With `python3`, a timeout of 60 seconds, and no repairs.
    pub fn new() -> Self {
        Self {
            python: "python3".into(),
            limits: Limits::new(Duration::from_secs(60)),
            repair: None,
        }
    }

    /// The interpreter that has PyTorch and Triton.
    pub fn python(self, python: impl Into<PathBuf>) -> Self {
        Self { python: python.into(), ..self }
    }

    /// How long one run may take. Then its whole process group is killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// Kills the script, and asks for no repair, once this says so. Pass Ctrl-C on with it: the
    /// script has a process group of its own, which the terminal does not signal.
    pub fn stop_when(mut self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.limits.should_stop = Arc::new(should_stop);
        self
    }

    /// After a failure, asks `provider` for a repair and runs that, up to `retries` times. Each is
    /// written beside the original, as `NAME.repair-1.py` and so on, and overwrites nothing.
    pub fn repair_with(self, provider: impl Provider + 'a, retries: u32) -> Self {
        Self { repair: Some((Box::new(provider), retries)), ..self }
    }

    /// Runs the script in this file.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if a file cannot be read or written, or Python cannot be started. A script
    /// that fails or times out is not an error: see [`Outcome::last`].
    pub fn run(&mut self, path: impl AsRef<Path>) -> Result<Outcome> {
        let path = path.as_ref();
        let original = fs::read_to_string(path).map_err(Error::io("read", path))?;
        let mut outcome = Outcome {
            last: self.attempt(path, Changes::default())?,
            retries_used: 0,
            earlier: Vec::new(),
            warnings: Vec::new(),
        };
        let mut script = original.clone();
        while !outcome.last.succeeded()
            && !(self.limits.should_stop)()
            && let Some((provider, retries)) = &mut self.repair
            && outcome.retries_used < *retries
        {
            outcome.retries_used += 1;
            script = match request_repair(provider.as_mut(), &script, &outcome.last.error) {
                Ok(repaired) => repaired,
                Err(error) => {
                    let retry = outcome.retries_used;
                    outcome.warnings.push(format!("retry {retry} brought no repair: {error}"));
                    continue;
                }
            };
            let file = write_beside(path, &script)?;

            // Compared with the original, so that a change made by an earlier repair still shows.
            let changes = Changes::between(&original, &script);
            if changes.kernel {
                outcome.warnings.push(change_warning(&file, "kernel"));
            }
            if changes.launch {
                outcome.warnings.push(change_warning(&file, "launch"));
            }

            let attempt = self.attempt(&file, changes)?;
            let previous = mem::replace(&mut outcome.last, attempt);
            outcome.earlier.push(previous);
        }
        Ok(outcome)
    }

    fn attempt(&self, path: &Path, changes: Changes) -> Result<Attempt> {
        // Python would take a name that starts with a dash for a flag.
        let argument = path::absolute(path).map_err(Error::io("read", path))?;
        // A script that is killed would lose its buffered output.
        let python = Exec::cmd(&self.python).arg(argument).env("PYTHONUNBUFFERED", "1");
        let finished = self.limits.run(python, "").map_err(Error::io("run", &self.python))?;
        Ok(Attempt {
            path: path.into(),
            exit_code: finished.exit_code,
            output: finished.output,
            error: finished.error,
            timed_out: finished.timed_out,
            changes_kernel: changes.kernel,
            changes_launch: changes.launch,
        })
    }
}

fn request_repair(
    provider: &mut dyn Provider,
    script: &str,
    error: &str,
) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
    let reply = provider.reply(&repair::prompt(script, error))?;
    repair::extract_script(&reply).ok_or_else(|| "the reply is empty".into())
}

fn change_warning(repair: &Path, part: &str) -> String {
    format!("{} changes the {part}, which may hide the bug", repair.display())
}

/// Writes a repair under the first number that is not taken.
fn write_beside(original: &Path, script: &str) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let path = original.with_extension(format!("repair-{number}.py"));
        match write_new(&path, script) {
            Ok(()) => return Ok(path),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(Error::io("write", &path)(error)),
        }
    }
}

fn write_new(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(text.as_bytes())
}

impl Default for Runner<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Runner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner")
            .field("python", &self.python)
            .field("timeout", &self.limits.timeout)
            .finish_non_exhaustive()
    }
}
