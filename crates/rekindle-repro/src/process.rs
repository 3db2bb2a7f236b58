//! Runs a program that may never end, and leaves nothing of it running.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    process::{Child, Command},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// Only this much of the end of each stream is returned.
const KEPT_OUTPUT: u64 = 1 << 20;
/// A kernel that prints from every thread could fill the disk before its deadline.
const OUTPUT_LIMIT: u64 = 256 << 20;

pub type StopCheck = Arc<dyn Fn() -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Limits {
    pub timeout: Duration,
    pub should_stop: StopCheck,
}

pub struct Ended {
    /// `None` if it was killed.
    pub exit_code: Option<i32>,
    pub output: String,
    /// Its standard error, and then why it was killed.
    pub error: String,
    pub timed_out: bool,
}

impl Limits {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, should_stop: Arc::new(|| false) }
    }

    /// Its streams are files, since a pipe stays open for as long as any descendant has it.
    pub fn run(&self, program: &mut Command, input: &str) -> io::Result<Ended> {
        let (mut stdin, stdout, stderr) =
            (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut group = Group::start(
            program.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?),
        )?;
        let started = Instant::now();
        let (exit_code, cause, timed_out) = loop {
            if let Some(status) = group.program.try_wait()? {
                break (
                    status.code(),
                    status.code().is_none().then(|| format!("it was ended by {status}")),
                    false,
                );
            } else if started.elapsed() >= self.timeout {
                break (
                    None,
                    Some(format!("it did not end within {:?}, and was killed", self.timeout)),
                    true,
                );
            } else if stdout.metadata()?.len() + stderr.metadata()?.len() > OUTPUT_LIMIT {
                break (None, Some("it printed over 256 MiB, and was killed".into()), false);
            } else if (self.should_stop)() {
                break (None, Some("it was killed on request".into()), false);
            }
            thread::sleep(Duration::from_millis(10));
        };
        drop(group);
        let error = tail(stderr)? + &cause.map_or(String::new(), |cause| format!("\n{cause}\n"));
        Ok(Ended { exit_code, output: tail(stdout)?, error, timed_out })
    }
}

/// A program and its descendants, which are killed when this is dropped or this process dies.
struct Group {
    program: Child,
    #[cfg(unix)]
    _warden: Warden,
}

impl Group {
    fn start(program: &mut Command) -> io::Result<Self> {
        #[cfg(unix)]
        let warden = Warden::start_for(program)?;
        Ok(Self {
            program: program.spawn()?,
            #[cfg(unix)]
            _warden: warden,
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.program.kill();
        // A process that is stuck in the GPU's driver cannot die, so the wait has an end.
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.program.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Leads a process group, and kills it when its input closes. No signal handler could do that
/// after `kill -9`.
#[cfg(unix)]
struct Warden(Child);

#[cfg(unix)]
impl Warden {
    fn start_for(program: &mut Command) -> io::Result<Self> {
        use std::{os::unix::process::CommandExt, process::Stdio};
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "read -r line; kill -s KILL 0"]).process_group(0).stdin(Stdio::piped());
        let warden = Self(shell.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        program.process_group(warden.0.id() as i32);
        Ok(warden)
    }
}

#[cfg(unix)]
impl Drop for Warden {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

fn tail(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(KEPT_OUTPUT)))?;
    file.take(KEPT_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
