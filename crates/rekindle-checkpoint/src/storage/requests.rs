//! Requests to an `ObjectStore`: where they run, how long they are tried, and what a failure says.

use std::{
    io::{self, ErrorKind},
    iter,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rekindle_runtime::warn;
use tokio::runtime::Runtime;

use super::{health::Health, secrets};
use crate::base::threads;

/// `object_store` does not retry a cut listing, a reset or a 409, so every request gets these.
const QUICK_TRIES: u32 = 5;
/// A failure that took this long has been retried by `object_store` already.
const QUICK: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const TIME_BETWEEN_WARNINGS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Requests {
    pub health: Health,
    /// Text that must not appear in an error, though a server may echo it.
    secrets: Vec<String>,
    /// How long a request is retried. Until the server has answered once, a failure is likelier to
    /// be a wrong address, which should be reported at once.
    retry_for: Duration,
    has_answered: AtomicBool,
    last_warning: Mutex<Option<Instant>>,
}

impl Requests {
    #[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
    pub fn new(secrets: Vec<String>, retry_for: Duration) -> Self {
        Self { secrets, retry_for, ..Self::default() }
    }

    /// Makes a request once, and notes whether the server answered.
    pub async fn send<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> object_store::Result<T> {
        let pending = self.health.start_request();
        let result = request.await;
        let has_failed = result.as_ref().is_err_and(|error| kind(error) == ErrorKind::Other);
        if !has_failed {
            pending.mark_as_answered();
            self.has_answered.store(true, Ordering::Relaxed);
        }
        result
    }

    /// Only for a request that does no harm if it acts twice.
    pub async fn retry<T, F>(&self, request: impl Fn() -> F) -> object_store::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let started = Instant::now();
        let mut tries = 0;
        loop {
            let error = match self.send(request()).await {
                Err(error) if is_transient(kind(&error)) => error,
                answer => return answer,
            };
            tries += 1;
            let waited = started.elapsed();
            if tries < QUICK_TRIES && waited < QUICK {
                tracing::debug!("trying again: {}", self.explain(&error));
            } else if waited < self.retry_for && self.has_answered.load(Ordering::Relaxed) {
                self.warn_now_and_then(waited, &error);
            } else {
                return Err(error);
            }
            let pause = Duration::from_millis(1 << tries.min(16));
            tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
        }
    }

    /// One line, with no secret in it.
    pub fn explain(&self, error: &object_store::Error) -> io::Error {
        let mut text = error.to_string();
        let causes = iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
        if let Some(root) = causes.last().map(ToString::to_string)
            && !text.contains(&root)
        {
            text = format!("{text} ({root})");
        }
        text = secrets::hide(&without_xml(&text), &self.secrets);
        let one_line = Vec::from_iter(text.split_whitespace()).join(" ");
        io::Error::new(kind(error), one_line)
    }

    fn warn_now_and_then(&self, waited: Duration, error: &object_store::Error) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|last| last.elapsed() >= TIME_BETWEEN_WARNINGS) {
            *last_warning = Some(Instant::now());
            warn(format_args!("still trying after {waited:.0?}: {}", self.explain(error)));
        }
    }
}

/// Whether the same request might succeed later. Without a condition, `AlreadyExists` is a 409.
pub fn is_transient(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Other | ErrorKind::AlreadyExists)
}

fn kind(error: &object_store::Error) -> ErrorKind {
    use object_store::Error as Object;
    match error {
        Object::NotFound { .. } => ErrorKind::NotFound,
        Object::AlreadyExists { .. } | Object::Precondition { .. } => ErrorKind::AlreadyExists,
        Object::PermissionDenied { .. } | Object::Unauthenticated { .. } => {
            ErrorKind::PermissionDenied
        }
        Object::NotImplemented { .. } | Object::NotSupported { .. } => ErrorKind::Unsupported,
        generic => kind_by_status(&generic.to_string()),
    }
}

/// Listings and deletions report every status as a generic error, which has it only as text.
fn kind_by_status(text: &str) -> ErrorKind {
    let status_after = |prefix| text.split_once(prefix)?.1.get(..3)?.parse::<u16>().ok();
    // Azure deletes in batches, whose parts have a status each.
    let part_status = status_after("(code: ");
    match status_after("status code: ").or(part_status) {
        Some(401 | 403) => ErrorKind::PermissionDenied,
        Some(404) => ErrorKind::NotFound,
        Some(405 | 501) => ErrorKind::Unsupported,
        Some(507) => ErrorKind::StorageFull,
        // A lease or an immutability policy forbids the deletion.
        Some(409 | 412) if part_status.is_some() => ErrorKind::PermissionDenied,
        _ if text.contains("ExpiredToken") => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    }
}

/// Keeps the code and message of a server's reply. The rest may echo the signed request.
fn without_xml(text: &str) -> String {
    let Some(start) = text.find("<?xml").or_else(|| text.find("<Error>")) else {
        return text.to_owned();
    };
    let field = |name: &str| text.split_once(&format!("<{name}>"))?.1.split(['<', '\n']).next();
    let fields: Vec<_> = ["Code", "Message"].into_iter().filter_map(field).collect();
    format!("{}{}", &text[..start], fields.join(": ").trim_end_matches('.'))
}

/// The runtime that all requests run on, so that callers need none and may block their own.
pub fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let start = || {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(threads::cores()).thread_name("rekindle-io").enable_all().build()
    };
    RUNTIME.get_or_init(start).as_ref().map_err(io::Error::other)
}

/// Runs a future on that runtime, and blocks until it is done.
pub fn wait<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
    Ok(block_on(runtime()?.spawn(future))?)
}

/// A tokio task that blocks here never yields, so it must not be held to its budget of polls.
pub fn block_on<F: Future>(future: F) -> F::Output {
    pollster::block_on(tokio::task::unconstrained(future))
}
