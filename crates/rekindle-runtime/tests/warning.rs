//! Where a warning goes. A logger is set for a whole process, so each case runs in its own.

use std::{env, process::Command};

const LOGGING: &str = "TEST_LOGGING";

/// Says that an event has come, without its text.
struct Subscriber;

impl tracing::Subscriber for Subscriber {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }
    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::Id {
        tracing::Id::from_u64(1)
    }
    fn event(&self, _: &tracing::Event<'_>) {
        eprintln!("the subscriber has an event");
    }
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn enter(&self, _: &tracing::Id) {}
    fn exit(&self, _: &tracing::Id) {}
}

fn warn_with(logging: &str) {
    match logging {
        "none" => {}
        "tracing" => tracing::subscriber::set_global_default(Subscriber).unwrap(),
        filter => env_logger::Builder::new().parse_filters(filter).init(),
    }
    rekindle_runtime::warn("mind the gap");
}

fn standard_error_with(logging: &str) -> String {
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.arg("--nocapture").env(LOGGING, logging).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_warning_goes_to_standard_error_only_if_nothing_else_listens() {
    if let Ok(logging) = env::var(LOGGING) {
        return warn_with(&logging);
    }
    assert_eq!(standard_error_with("none"), "rekindle: warning: mind the gap\n");
    assert_eq!(standard_error_with("tracing"), "the subscriber has an event\n");
    assert_eq!(standard_error_with("off"), "");

    let logged = standard_error_with("rekindle=warn");
    assert!(logged.contains("WARN") && logged.matches("mind the gap").count() == 1, "{logged}");
}
