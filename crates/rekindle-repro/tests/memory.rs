//! A trace is read as a stream. This is a binary of its own, so that its peak is the reader's.
#![cfg(target_os = "linux")]

use std::{fs, io::Write};

use rekindle_repro::Trace;
use serde_json::json;

#[test]
fn memory_does_not_grow_with_the_trace() -> anyhow::Result<()> {
    let mut file = tempfile::NamedTempFile::new()?;
    let code = "x".repeat(1 << 20);
    for hash in 0..120 {
        let head = json!({ "hash": hash.to_string() });
        writeln!(
            file,
            r#"{{"event_type":"compilation","payload":{{"metadata":{head},"python_source":{{"code":"{code}"}}}}}}"#
        )?;
    }
    file.write_all(include_bytes!("fixtures/trace.ndjson"))?;
    let trace = Trace::open(&file)?;
    assert_eq!((trace.list()?.launches, &*trace.script(4)?.kernel), (5, "copy_kernel"));

    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak: usize = peak.unwrap().trim().parse()?;
    assert!(peak < 50_000, "{peak} kB");
    Ok(())
}
