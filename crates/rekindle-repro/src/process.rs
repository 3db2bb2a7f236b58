//! Runs a program that may never end, and leaves nothing of it running.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use subprocess::{Exec, ExitStatus, Job};

/// Only this much of the end of each stream is returned.
const KEPT_OUTPUT: u64 = 1 << 20;
/// A kernel that prints from every thread could fill the disk before its deadline.
const OUTPUT_LIMIT: u64 = 256 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub type StopCheck = Arc<dyn Fn() -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Limits {
    pub timeout: Duration,
    pub should_stop: StopCheck,
}

pub struct Finished {
    /// `None` if it was killed.
    pub exit_code: Option<i32>,
    pub output: String,
    /// Its standard error, and then why it was killed.
    pub error: String,
    pub timed_out: bool,
}

/// Why the wait for a program is over.
enum WaitResult {
    Exited(ExitStatus),
    TimedOut,
    TooMuchOutput,
    StopRequested,
}

impl Limits {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, should_stop: Arc::new(|| false) }
    }

    /// Its streams are files, since a pipe stays open for as long as any descendant has it.
    pub fn run(&self, program: Exec, input: &str) -> io::Result<Finished> {
        let mut stdin = tempfile::tempfile()?;
        let stdout = tempfile::tempfile()?;
        let stderr = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let program = program.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);

        let group = ProcessGroup::start(program)?;
        let result = self.wait(&group.program, &stdout, &stderr)?;
        // Whatever still runs is killed, so that the files stop growing before they are read.
        drop(group);

        let mut error = read_tail(stderr)?;
        if let Some(reason) = self.why_killed(&result) {
            error.push_str(&format!("\n{reason}\n"));
        }
        let exit_code = match result {
            WaitResult::Exited(status) => status.code().map(u32::cast_signed),
            _ => None,
        };
        let timed_out = matches!(result, WaitResult::TimedOut);
        Ok(Finished { exit_code, output: read_tail(stdout)?, error, timed_out })
    }

    fn wait(&self, program: &Job, stdout: &File, stderr: &File) -> io::Result<WaitResult> {
        let started = Instant::now();
        loop {
            if let Some(status) = program.wait_timeout(POLL_INTERVAL)? {
                return Ok(WaitResult::Exited(status));
            }
            if started.elapsed() >= self.timeout {
                return Ok(WaitResult::TimedOut);
            }
            if stdout.metadata()?.len() + stderr.metadata()?.len() > OUTPUT_LIMIT {
                return Ok(WaitResult::TooMuchOutput);
            }
            if (self.should_stop)() {
                return Ok(WaitResult::StopRequested);
            }
        }
    }

    fn why_killed(&self, result: &WaitResult) -> Option<String> {
        match result {
            WaitResult::Exited(status) if status.code().is_some() => None,
            WaitResult::Exited(status) => Some(format!("it was ended by {status}")),
            WaitResult::TimedOut => {
                Some(format!("it did not end within {:?}, and was killed", self.timeout))
            }
            WaitResult::TooMuchOutput => Some("it printed over 256 MiB, and was killed".into()),
            WaitResult::StopRequested => Some("it was killed on request".into()),
        }
    }
}

/// A program and its descendants, which are killed when this is dropped or this process dies.
struct ProcessGroup {
    program: Job,
    /// Kills the group when its input closes. No signal handler could do that after `kill -9`.
    #[cfg(unix)]
    watchdog: Job,
}

#[cfg(unix)]
impl ProcessGroup {
    fn start(program: Exec) -> io::Result<Self> {
        use subprocess::{ExecExt, Redirection};

        // The second `read` returns when this process closes the pipe or dies.
        let watchdog = Exec::cmd("/bin/sh")
            .args(["-c", r#"read -r group || exit; read -r line; kill -s KILL -- "-$group""#])
            .stdin(Redirection::Pipe)
            .stdout(Redirection::Null)
            .stderr(Redirection::Null)
            .setpgid()
            .start()?;
        let group = Self { program: program.setpgid().detached().start()?, watchdog };
        if let Some(mut pipe) = group.watchdog.stdin.as_ref() {
            writeln!(pipe, "{}", group.program.pid())?;
        }
        Ok(group)
    }

    fn kill_descendants(&mut self) {
        self.watchdog.stdin = None;
        let _ = self.watchdog.wait();
    }
}

#[cfg(not(unix))]
impl ProcessGroup {
    fn start(program: Exec) -> io::Result<Self> {
        Ok(Self { program: program.detached().start()? })
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        #[cfg(unix)]
        self.kill_descendants();
        let _ = self.program.kill();
        // A process that is stuck in the GPU's driver cannot die, so the wait has an end.
        let _ = self.program.wait_timeout(Duration::from_secs(2));
    }
}

fn read_tail(mut file: File) -> io::Result<String> {
    let start = file.metadata()?.len().saturating_sub(KEPT_OUTPUT);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(KEPT_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
