//! From facts to findings. docs/diagnostics.md lists every code.

mod build;
mod machine;
mod releases;

use serde::{Deserialize, Serialize};

use crate::{Report, Version};

/// Something that deserves attention.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// A name for scripts, which stays the same in later releases.
    pub code: String,
    /// How grave it is.
    pub severity: Severity,
    /// What was seen.
    pub evidence: String,
    /// Shell commands to paste. Lines that start with `#` say what cannot be done by one.
    pub fix: String,
}

/// How grave a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// Worth knowing.
    Info,
    /// A GPU will go unused, or a build for it will go wrong.
    Warning,
    /// The machine is broken. It fails the report.
    Error,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(
        &mut self,
        severity: Severity,
        code: &str,
        evidence: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.0.push(Finding {
            code: code.into(),
            severity,
            evidence: evidence.into(),
            fix: fix.into(),
        });
    }
}

pub(crate) fn of(report: &Report) -> Vec<Finding> {
    let mut findings = Findings::default();
    machine::find(report, &mut findings);
    build::find(report, &mut findings);
    findings.0
}

/// Of every GPU that nvidia-smi or the driver knows, the oldest first.
fn capabilities(report: &Report) -> Vec<Version> {
    let listed = report.nvidia_smi.gpus.iter().filter_map(|gpu| gpu.compute_capability);
    let mut all: Vec<_> =
        listed.chain(report.cuda.devices.iter().filter_map(|d| d.compute_capability)).collect();
    all.sort();
    all.dedup();
    all
}

fn variable<'a>(report: &'a Report, name: &str) -> Option<&'a str> {
    report.environment.get(name)?.as_deref()
}

/// Keeps a path or a variable's value text, when it is pasted into a shell.
fn quote(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into()
}

/// The command that leaves a variable with these items only.
fn assign(name: &str, items: &[&str], separator: &str) -> String {
    if items.is_empty() {
        format!("unset {name}")
    } else {
        format!("export {name}={}", quote(&items.join(separator)))
    }
}
