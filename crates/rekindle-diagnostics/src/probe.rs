use std::{error::Error, time::Duration};

use serde::{Deserialize, Serialize};
use subprocess::Exec;

use crate::{deadline::Deadline, options::Registered};

/// How much of a probe's output is kept: its end, where programs say what went wrong.
const KEPT_CHARACTERS: usize = 2000;

/// A check of your own, such as whether a second library finds the GPU.
///
/// Each probe has a thread. One that fails, panics or misses the deadline is recorded, and the rest
/// go on.
pub trait Probe: Send + Sync + 'static {
    /// Returns what it found, in a line or a few. It is abandoned once `timeout` has passed.
    fn run(&self, timeout: Duration) -> Result<String, Box<dyn Error + Send + Sync>>;
}

/// A shell command as a [`Probe`]. It passes by exiting with 0, and is killed at the deadline.
#[derive(Clone, Debug)]
pub struct CommandProbe(String);

/// How a [`Probe`] ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProbeResult {
    /// The name that it was added under.
    pub name: String,
    /// Whether it had to pass.
    pub required: bool,
    /// Whether it did.
    pub ok: bool,
    /// What it found.
    pub output: Option<String>,
    /// Why it did not pass.
    pub probe_error: Option<String>,
}

impl CommandProbe {
    /// The command is run by the system's shell. It does not appear in the report.
    pub fn new(command: impl Into<String>) -> Self {
        Self(command.into())
    }
}

impl Probe for CommandProbe {
    fn run(&self, timeout: Duration) -> Result<String, Box<dyn Error + Send + Sync>> {
        // `Exec::shell` would look for `sh` on a `PATH` that may be what is broken.
        let shell = if cfg!(unix) {
            Exec::cmd("/bin/sh").arg("-c").arg(&self.0)
        } else {
            Exec::shell(&self.0)
        };
        Ok(Deadline::after(timeout).succeed(shell).map_err(|silence| silence.to_string())?.stdout)
    }
}

impl Registered {
    pub(crate) fn run(&self, deadline: Deadline) -> ProbeResult {
        let probe = self.probe.clone();
        let run = move || probe.run(deadline.left()).map_err(|error| error.to_string());
        let outcome = deadline
            .with_grace()
            .call(run)
            .answer()
            .unwrap_or_else(|silence| Err(silence.to_string()));
        // A secret is hidden first, or cutting could leave half of it.
        let end = |text: String| {
            let text = crate::redact::redact(text);
            text[text.char_indices().nth_back(KEPT_CHARACTERS).map_or(0, |(at, _)| at)..].to_owned()
        };
        let (output, probe_error) = outcome
            .map_or_else(|error| (None, Some(end(error))), |output| (Some(end(output)), None));
        ProbeResult {
            name: self.name.clone(),
            required: self.required,
            ok: output.is_some(),
            output,
            probe_error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Options, collect_device_diagnostics};

    struct Doing(fn() -> Result<String, Box<dyn Error + Send + Sync>>);

    impl Probe for Doing {
        fn run(&self, _: Duration) -> Result<String, Box<dyn Error + Send + Sync>> {
            self.0()
        }
    }

    #[test]
    fn one_that_fails_hangs_or_panics_is_recorded_and_the_rest_go_on() {
        let options = Options::new()
            .timeout(Duration::from_millis(500))
            .probe(
                "hangs",
                Doing(|| {
                    loop {
                        std::thread::park()
                    }
                }),
            )
            .probe("panics", Doing(|| panic!("on purpose")))
            .required_probe("fails", Doing(|| Err("no index".into())))
            .required_probe("passes", Doing(|| Ok("3680".into())));
        let report = collect_device_diagnostics(&options);
        let errors: Vec<_> =
            report.probes.iter().map(|probe| probe.probe_error.as_deref()).collect();
        assert_eq!(
            errors,
            [
                Some("did not answer within 1.0s"),
                Some("panicked: on purpose"),
                Some("no index"),
                None
            ]
        );
        assert_eq!(report.probes[3].output.as_deref(), Some("3680"));
        let failed: Vec<_> =
            report.failures.iter().filter(|failure| failure.contains("probe")).collect();
        assert_eq!(
            (report.ok, &failed[..]),
            (false, &[&"the required probe `fails` failed: no index".to_owned()][..])
        );
    }
}
