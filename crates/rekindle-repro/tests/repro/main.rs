//! Traces in, scripts out.

mod reading;
#[cfg(target_os = "linux")]
mod running;
mod scripts;

use std::{fs, path::Path};

use anyhow::Result;
use rekindle_repro::*;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, tempdir};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/trace.ndjson");

fn with_trace<T>(
    bytes: impl AsRef<[u8]>,
    read: impl FnOnce(Trace) -> rekindle_repro::Result<T>,
) -> rekindle_repro::Result<T> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    read(Trace::open(&file)?)
}

/// A trace of one launch.
fn events(code: &str, arguments: Value) -> String {
    let payload = json!({ "metadata": { "hash": "h" }, "python_source": { "code": code } });
    let launch = json!({
        "event_type": "launch", "name": "k", "grid": [1],
        "compilation_metadata": { "hash": "h" }, "extracted_args": arguments,
    });
    format!("{}\n{launch}\n", json!({ "event_type": "compilation", "payload": payload }))
}

fn script_for(arguments: Value) -> rekindle_repro::Result<Script> {
    with_trace(events("@triton.jit\ndef k():\n    pass\n", arguments), |trace| trace.script(0))
}

#[track_caller]
fn has(text: impl AsRef<str>, parts: &[&str]) {
    for part in parts {
        assert!(text.as_ref().contains(part), "no {part:?} in:\n{}", text.as_ref());
    }
}

#[track_caller]
fn fails<T: std::fmt::Debug>(result: rekindle_repro::Result<T>, mention: &str) {
    has(result.unwrap_err().to_string(), &[mention]);
}
