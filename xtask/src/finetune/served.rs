//! Loads exports in Python, and compares their logits with those of the trained models.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::programs::{Python, Run};

/// Each pair is an export, and a file of `tokens` and their `logits`.
pub fn compare_logits(pairs: &[[PathBuf; 2]], tolerance: f64) -> Result<String> {
    let mut python = Python::PEFT.script("served_logits.py")?;
    let printed = python.args(pairs.as_flattened()).read_quietly()?;
    ensure!(
        !pairs.is_empty() && printed.lines().count() == pairs.len(),
        "Python printed {printed:?}"
    );

    let mut largest = 0f64;
    let mut failures = Vec::new();
    for ([export, _], line) in pairs.iter().zip(printed.lines()) {
        match line.parse::<f64>() {
            Ok(distance) if distance <= tolerance => largest = largest.max(distance),
            _ => failures.push(format!("{}: {line}", export.display())),
        }
    }
    ensure!(failures.is_empty(), "these do not give the trained logits:\n{}", failures.join("\n"));
    Ok(format!("the logits of {} exports in Python lie within {largest:.1e}", pairs.len()))
}
