use std::{
    io,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use signal_hook::{consts, flag};

use crate::{Error, Result};

static INSTALLED: Mutex<Option<StopSignal>> = Mutex::new(None);

/// A request, by SIGTERM, SIGINT or SIGUSR1, that training stop at the next step.
///
/// A second Ctrl-C ends the process at once. Repeats of the other signals do not, since
/// schedulers and launchers often deliver theirs more than once.
///
/// # Example
///
/// ```
/// use rekindle_runtime::StopSignal;
///
/// let stop = StopSignal::install()?;
/// let mut step = 0;
/// while step < 100 && !stop.requested() {
///     step += 1;
/// }
/// assert_eq!(step, 100); // no signal came
/// # Ok::<(), rekindle_runtime::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct StopSignal {
    requested: Arc<AtomicBool>,
}

impl StopSignal {
    /// The exit code for a run that saved and stopped before its end (`EX_TEMPFAIL`), so that a
    /// scheduler does not take it for finished. None starts it again unless it is told to: the
    /// recipes in `docs/recipes` do that.
    pub const EXIT_CODE: u8 = 75;

    /// Installs the handlers for the rest of the process's life. Later calls share them.
    ///
    /// # Errors
    ///
    /// [`Error::Signal`] if the operating system refuses a handler.
    pub fn install() -> Result<Self> {
        let mut installed = INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(signal) = &*installed {
            return Ok(signal.clone());
        }
        let signal = Self::register().map_err(Error::Signal)?;
        *installed = Some(signal.clone());
        Ok(signal)
    }

    /// The signal, if the program has [installed](Self::install) it. Long work in a library can heed a
    /// stop request this way, and leave the handlers to the program.
    pub fn installed() -> Option<Self> {
        INSTALLED.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Whether a stop has been requested. Cheap enough to ask at every step.
    pub fn requested(&self) -> bool {
        self.requested.load(Ordering::Relaxed)
    }

    fn register() -> io::Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        // Handlers run in this order, so the first Ctrl-C arms the exit only after passing it.
        flag::register_conditional_default(consts::SIGINT, interrupted.clone())?;
        flag::register(consts::SIGINT, interrupted)?;

        let requested = Arc::new(AtomicBool::new(false));
        flag::register(consts::SIGINT, requested.clone())?;
        flag::register(consts::SIGTERM, requested.clone())?;
        #[cfg(unix)]
        flag::register(consts::SIGUSR1, requested.clone())?;
        Ok(Self { requested })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::{
        env,
        os::unix::process::ExitStatusExt,
        process::{self, Command, ExitStatus},
    };

    use signal_hook::{
        consts::{SIGINT, SIGTERM, SIGUSR1},
        low_level::raise,
    };

    use super::*;

    /// Handlers are process-wide, so each case runs the test again in a child of its own.
    #[test]
    fn signals_request_a_stop_and_only_a_second_interrupt_kills() {
        if let Ok(signals) = env::var("SIGNALS_TO_RAISE") {
            StopSignal::install().unwrap();
            let stop = StopSignal::install().unwrap();
            for signal in signals.split_whitespace() {
                raise(signal.parse().unwrap()).unwrap();
            }
            process::exit(if stop.requested() { StopSignal::EXIT_CODE.into() } else { 3 });
        }
        let after = |signals: &[i32]| -> ExitStatus {
            let signals: Vec<_> = signals.iter().map(i32::to_string).collect();
            let mut child = Command::new(env::current_exe().unwrap());
            child.arg("signals_request_a_stop").env("SIGNALS_TO_RAISE", signals.join(" "));
            child.output().unwrap().status
        };
        assert_eq!(after(&[]).code(), Some(3));
        for signals in [&[SIGINT][..], &[SIGTERM], &[SIGUSR1], &[SIGTERM, SIGTERM, SIGINT]] {
            assert_eq!(after(signals).code(), Some(75), "{signals:?}");
        }
        assert_eq!(after(&[SIGINT, SIGINT]).signal(), Some(SIGINT));
    }
}
