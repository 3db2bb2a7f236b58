//! Drives `train_gpt`, and the examples like it, by the lines that they print.

use std::{
    ffi::OsStr,
    io::{BufRead, BufReader, Lines},
    path::Path,
    process::{ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::programs::{Running, command};

/// A model so small that saves take more of the time than steps do.
pub const TINY: &str = "--layers 1 --width 16 --context 8";

pub fn train_gpt(program: &Path, store: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = command(program, flags);
    command.arg("--store").arg(store).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A running trainer. It is killed when dropped.
pub struct Trainer {
    child: Running,
    lines: Lines<BufReader<ChildStdout>>,
    pub said: Said,
}

/// What a trainer has printed.
#[derive(Clone, Debug, Default)]
pub struct Said {
    /// Of each rank, if it has several.
    pub pids: Vec<u32>,
    pub resumed: Option<u64>,
    pub stopped: Option<u64>,
    pub saved: Vec<u64>,
    pub loss: Option<f64>,
    pub state: Option<String>,
}

impl Trainer {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn().context("cannot start the trainer")?;
        let lines = BufReader::new(child.stdout.take().context("no pipe to the trainer")?).lines();
        Ok(Self { child: Running(child), lines, said: Said::default() })
    }

    /// Reads on until `count` saves have been reported, or the trainer ends.
    pub fn await_saves(&mut self, count: usize) -> Result<()> {
        while self.said.saved.len() < count
            && let Some(line) = self.lines.next().transpose()?
        {
            let field = |key: &str| line.split(' ').find_map(|word| word.strip_prefix(key));
            let step = field("step=").and_then(|step| step.parse().ok());
            match line.split(' ').next() {
                Some("resumed") => self.said.resumed = step,
                Some("stopped") => self.said.stopped = step,
                Some("started") => {
                    let pids = field("pids=").unwrap_or_default().split(',');
                    self.said.pids = pids.map(str::parse).collect::<Result<_, _>>()?;
                }
                Some("saved") => self.said.saved.extend(step),
                _ => {
                    self.said.loss = field("loss=").and_then(|loss| loss.parse().ok());
                    self.said.state = field("state=").map(String::from);
                }
            }
        }
        Ok(())
    }

    /// Sends SIGKILL. Ending before that is fine, but failing is not.
    pub fn kill(mut self) -> Result<Said> {
        self.child.0.kill()?;
        self.await_saves(usize::MAX)?;
        if self.child.0.wait()?.code().is_some() { self.finish() } else { Ok(self.said) }
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.0.try_wait(), Ok(None))
    }

    /// Waits for the end, which has to be a success.
    pub fn finish(&mut self) -> Result<Said> {
        self.await_saves(usize::MAX)?;
        let errors = self.child.0.stderr.take().map(std::io::read_to_string).transpose()?;
        let (status, errors) = (self.child.0.wait()?, errors.unwrap_or_default());
        ensure!(status.success(), "the trainer ended with {status}: {}", errors.trim());
        Ok(self.said.clone())
    }

    /// Waits for the end, which has to be an error that mentions `cause`.
    pub fn fail(&mut self, cause: &str) -> Result<()> {
        let error =
            self.finish().err().with_context(|| format!("it did not fail with {cause:?}"))?;
        ensure!(error.to_string().contains(cause), "expected {cause:?}, but {error}");
        Ok(())
    }
}

impl Said {
    /// The last step that it has said is in the store.
    pub fn acknowledged(&self) -> Option<u64> {
        self.saved.last().copied().or(self.resumed)
    }
}
