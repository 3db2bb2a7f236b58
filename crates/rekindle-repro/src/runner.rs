use std::{
    fmt,
    fs::{self, File},
    io::{self, Write},
    path::{self, Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use serde::Serialize;

use crate::{
    Error, Provider, Result,
    process::{Ended, Limits},
    repair,
};

/// Runs a script, and with it **code from the trace**, as this user and with no sandbox.
#[must_use]
pub struct Runner<'a> {
    python: PathBuf,
    limits: Limits,
    repair: Option<(Box<dyn Provider + 'a>, u32)>,
}

/// How a script has fared.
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
    /// Whether it was killed at the deadline.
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
    /// With `python3`, a deadline of 60 seconds, and no repairs.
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
    /// Only if a file cannot be read or written, or Python cannot be started.
    pub fn run(&mut self, path: impl AsRef<Path>) -> Result<Outcome> {
        let path = path.as_ref();
        let original = fs::read_to_string(path).map_err(Error::io("read", path))?;
        let mut outcome = Outcome {
            last: self.attempt(path, [false; 2])?,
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
            let reply = provider.reply(&repair::prompt(&script, &outcome.last.error));
            match reply
                .and_then(|reply| repair::script_in(&reply).ok_or("the reply is empty".into()))
            {
                Ok(repaired) => script = repaired,
                Err(error) => {
                    outcome
                        .warnings
                        .push(format!("retry {} brought no repair: {error}", outcome.retries_used));
                    continue;
                }
            }
            let (file, changes) =
                (write_beside(path, &script)?, repair::changes(&original, &script));
            for (part, _) in
                ["kernel", "launch"].into_iter().zip(changes).filter(|(_, is_changed)| *is_changed)
            {
                outcome
                    .warnings
                    .push(format!("{} changes the {part}, which may hide the bug", file.display()));
            }
            outcome
                .earlier
                .push(std::mem::replace(&mut outcome.last, self.attempt(&file, changes)?));
        }
        Ok(outcome)
    }

    fn attempt(&self, path: &Path, [changes_kernel, changes_launch]: [bool; 2]) -> Result<Attempt> {
        // Python would take a name that starts with a dash for a flag.
        let argument = path::absolute(path).map_err(Error::io("read", path))?;
        let ended = self
            .limits
            .run(Command::new(&self.python).arg(argument).env("PYTHONUNBUFFERED", "1"), "");
        let Ended { exit_code, output, error, timed_out } =
            ended.map_err(Error::io("run", &self.python))?;
        Ok(Attempt {
            path: path.into(),
            exit_code,
            output,
            error,
            timed_out,
            changes_kernel,
            changes_launch,
        })
    }
}

fn write_beside(original: &Path, script: &str) -> Result<PathBuf> {
    let mut number = 0;
    loop {
        number += 1;
        let path = original.with_extension(format!("repair-{number}.py"));
        match File::create_new(&path).and_then(|mut file| file.write_all(script.as_bytes())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            written => return written.map_err(Error::io("write", &path)).map(|()| path.clone()),
        }
    }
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
