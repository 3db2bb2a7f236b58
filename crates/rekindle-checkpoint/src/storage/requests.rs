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

use tokio::runtime::Runtime;

use crate::threads;

/// `object_store` does not retry a cut listing, a reset or a 409, so every request gets these.
const QUICK_TRIES: u32 = 5;
/// A failure that took this long has been retried by `object_store` already.
const QUICK: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Requests {
    /// Text that must not appear in an error, though a server may echo it.
    secrets: Vec<String>,
    /// How long an outage is sat out. Until the server has answered once, it is likelier to be a
    /// wrong address, which should be reported at once.
    patience: Duration,
    has_answered: AtomicBool,
}

impl Requests {
    #[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
    pub fn new(secrets: Vec<String>, patience: Duration) -> Self {
        Self { secrets, patience, has_answered: false.into() }
    }

    /// Only for a request that does no harm if it acts twice.
    pub async fn retry<T, F>(&self, request: impl Fn() -> F) -> object_store::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let (started, mut tries) = (Instant::now(), 0);
        loop {
            let error = match request().await {
                Err(error) if may_pass(kind(&error)) => error,
                answer => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return answer;
                }
            };
            tries += 1;
            let waited = started.elapsed();
            if tries < QUICK_TRIES && waited < QUICK {
                tracing::debug!("trying again: {}", self.explain(&error));
            } else if waited < self.patience && self.has_answered.load(Ordering::Relaxed) {
                tracing::warn!("still trying after {waited:.0?}: {}", self.explain(&error));
            } else {
                return Err(error);
            }
            tokio::time::sleep(LONGEST_PAUSE.min(Duration::from_millis(1 << tries.min(16)))).await;
        }
    }

    /// One line, with no secret in it.
    pub fn explain(&self, error: &object_store::Error) -> io::Error {
        let mut text = error.to_string();
        let causes = iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
        let root = causes.last().map(ToString::to_string).filter(|root| !text.contains(root));
        text.extend(root.map(|root| format!(" ({root})")));
        let hide = |text: String, secret: &String| text.replace(secret, "[hidden]");
        let text = self.secrets.iter().fold(without_xml(&text), hide);
        io::Error::new(kind(error), text.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

/// Whether the same request might succeed later. Without a condition, `AlreadyExists` is a 409.
pub fn may_pass(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Other | ErrorKind::AlreadyExists)
}

fn kind(error: &object_store::Error) -> ErrorKind {
    use object_store::Error as Object;
    // Listings report every status as a generic error.
    let text = error.to_string();
    let has = |status: &str| text.contains(&format!("status code: {status}"));
    match error {
        Object::NotFound { .. } => ErrorKind::NotFound,
        Object::AlreadyExists { .. } | Object::Precondition { .. } => ErrorKind::AlreadyExists,
        Object::PermissionDenied { .. } | Object::Unauthenticated { .. } => {
            ErrorKind::PermissionDenied
        }
        Object::NotImplemented { .. } | Object::NotSupported { .. } => ErrorKind::Unsupported,
        _ if has("401") || has("403") || text.contains("ExpiredToken") => {
            ErrorKind::PermissionDenied
        }
        _ if has("404") => ErrorKind::NotFound,
        _ if has("507") => ErrorKind::StorageFull,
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

pub fn wait<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
    Ok(block_on(runtime()?.spawn(future))?)
}

/// A tokio task that blocks here never yields, so it must not be held to its budget of polls.
pub fn block_on<F: Future>(future: F) -> F::Output {
    pollster::block_on(tokio::task::unconstrained(future))
}
