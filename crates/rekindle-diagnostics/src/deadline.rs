//! Programs and calls that may never return. Nothing here waits past its deadline.

use std::{
    fmt,
    io::{self, Write},
    panic::{self, AssertUnwindSafe},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use subprocess::{Exec, Redirection};

/// Output past this is dropped. The widest answer of nvidia-smi is under 4 KB a GPU.
const OUTPUT_LIMIT: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    started: Instant,
    length: Duration,
}

/// Why there is no answer.
#[derive(Debug)]
pub enum Silence {
    TimedOut(Duration),
    Failed(String),
}

pub struct Output {
    /// `None` if a signal ended the program.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A call on a thread of its own, which is left behind if it hangs.
pub struct Pending<T>(mpsc::Receiver<thread::Result<T>>, Deadline);

impl Deadline {
    pub fn after(length: Duration) -> Self {
        // Adding a longer time to an `Instant` could overflow.
        Self { started: Instant::now(), length: length.min(Duration::from_secs(86_400)) }
    }

    pub fn left(self) -> Duration {
        self.length.saturating_sub(self.started.elapsed())
    }

    /// A little later: for a call that keeps this deadline by itself, and then has to clear up.
    pub fn with_grace(self) -> Self {
        Self { length: self.length + Duration::from_millis(500), ..self }
    }

    pub fn call<T: Send + 'static>(self, call: impl FnOnce() -> T + Send + 'static) -> Pending<T> {
        let (sender, receiver) = mpsc::channel();
        // A thread that cannot start drops the sender, which `answer` reports.
        let _ = thread::Builder::new()
            .spawn(move || sender.send(panic::catch_unwind(AssertUnwindSafe(call))).is_ok());
        Pending(receiver, self)
    }

    /// Runs a program. At the deadline it is killed with its children, and not waited for: a
    /// process that is stuck in the driver cannot die.
    pub fn run(self, program: Exec) -> Result<Output, Silence> {
        let program = program
            .stdin(Redirection::Null)
            .stdout(Redirection::Pipe)
            .stderr(Redirection::Pipe)
            .detached();
        #[cfg(unix)]
        let program = subprocess::ExecExt::setpgid(program);
        let mut job = program
            .start()
            .map_err(|error| Silence::Failed(format!("cannot be started: {error}")))?;
        let (mut stdout, mut stderr) = (Capped::default(), Capped::default());
        let read = job
            .communicate()
            .and_then(|pipes| pipes.limit_time(self.left()).read_to(&mut stdout, &mut stderr));
        if read.is_err() {
            #[cfg(unix)]
            let _ = subprocess::JobExt::send_signal_group(&job, 9);
        }
        match read.and_then(|()| job.wait_timeout(self.left())) {
            Ok(Some(status)) => {
                let text = |bytes: Capped| String::from_utf8_lossy(&bytes.0).trim().to_owned();
                let code = status.code().map(u32::cast_signed);
                Ok(Output { code, stdout: text(stdout), stderr: text(stderr) })
            }
            Err(error) if error.kind() != io::ErrorKind::TimedOut => {
                Err(Silence::Failed(error.to_string()))
            }
            _ => {
                let _ = job.kill();
                Err(Silence::TimedOut(self.length))
            }
        }
    }

    /// Like [`run`](Self::run), but any exit code other than 0 is a failure.
    pub fn succeed(self, program: Exec) -> Result<Output, Silence> {
        let output = self.run(program)?;
        match output.code {
            Some(0) => Ok(output),
            Some(code) => Err(Silence::Failed(format!("exited with {code}: {}", output.all()))),
            None => Err(Silence::Failed(format!("was ended by a signal: {}", output.all()))),
        }
    }
}

impl<T> Pending<T> {
    pub fn answer(self) -> Result<T, Silence> {
        match self.0.recv_timeout(self.1.left()) {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(payload)) => {
                let text = payload
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(payload.downcast_ref::<&str>().copied());
                Err(Silence::Failed(format!("panicked: {}", text.unwrap_or("no message"))))
            }
            Err(mpsc::RecvTimeoutError::Timeout) => Err(Silence::TimedOut(self.1.length)),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                Err(Silence::Failed("could not get a thread".into()))
            }
        }
    }
}

/// Maps `items` side by side. `work` has to keep a deadline by itself.
pub fn side_by_side<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(join).collect()
    })
}

pub fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}

impl Output {
    pub fn all(&self) -> String {
        format!("{}\n{}", self.stdout, self.stderr).trim().to_owned()
    }
}

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut(length) => write!(f, "did not answer within {length:.1?}"),
            Self::Failed(why) => f.write_str(why.trim_end_matches([':', ' '])),
        }
    }
}

#[derive(Default)]
struct Capped(Vec<u8>);

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend(bytes.iter().take(OUTPUT_LIMIT - self.0.len()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
