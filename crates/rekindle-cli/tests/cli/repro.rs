//! `rekindle repro`, with a shell script in the place of Python.

use std::{
    fs, os::unix::fs::PermissionsExt, path::Path, process::Command, sync::mpsc, thread,
    time::Duration,
};

use crate::*;

const TRACE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../rekindle-repro/tests/fixtures/trace.ndjson");

fn repro(directory: &Path, flags: &[&str]) -> Output {
    let mut command = rekindle();
    command
        .current_dir(directory)
        .env("PATH", "/usr/bin:/bin")
        .arg("repro")
        .args(flags)
        .output()
        .unwrap()
}

fn write_python(directory: &Path, shell: &str) {
    let python = directory.join("python");
    fs::write(&python, format!("#!/bin/sh\n{shell}")).unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn it_lists_writes_and_runs_nothing_unless_asked() {
    let directory = tempfile::tempdir().unwrap();
    let here = directory.path();
    write_python(here, "touch ran; grep mended \"$1\"");

    assert!(
        text(&repro(here, &[TRACE, "--list"]).stdout)
            .contains("scale_kernel: 4 launches, varying in")
    );
    let listed = parse(&repro(here, &[TRACE, "--list", "--json"]), 0);
    assert_eq!(listed["kernels"][0]["groups"][0]["indices"], json!([{ "start": 0, "end": 2 }]));
    let written = parse(&repro(here, &[TRACE, "--out=-new/a.py", "--json"]), 0);
    assert_eq!(
        (&written["kernel"], here.join("-new/a.py").exists()),
        (&json!("scale_kernel"), true)
    );
    assert!(!here.join("ran").exists());

    let execute = [TRACE, "--out=a.py", "--json", "--execute", "--python=./python"];
    let failed = parse(&repro(here, &execute), 2);
    assert_eq!((&failed["exit_code"], &failed["retries_used"]), (&json!(1), &json!(0)));
    let mended =
        parse(&repro(here, &[&execute[..], &["--repair-with", "echo mended"]].concat()), 0);
    assert_eq!((&mended["path"], &mended["output"]), (&json!("a.repair-1.py"), &json!("mended\n")));
    assert_eq!((&mended["changes_kernel"], &mended["retries_used"]), (&json!(true), &json!(1)));

    fs::copy(TRACE, here.join("trace")).unwrap();
    assert!(text(&repro(here, &["trace", "--out", "./trace"]).stderr).contains("the trace itself"));
    assert!(text(&repro(here, &["--help"]).stdout).contains("runs code from the trace"));
}

#[test]
fn the_script_ends_when_the_command_is_killed() {
    let directory = tempfile::tempdir().unwrap();
    let here = directory.path();
    // The pipe's reader sees its end only once every process that holds it has died.
    write_python(here, "exec 3>pipe; sleep 600 & kill -s KILL $PPID; wait");
    assert!(Command::new("mkfifo").arg(here.join("pipe")).status().unwrap().success());
    let (pipe, (ended, has_ended)) = (here.join("pipe"), mpsc::channel());
    thread::spawn(move || ended.send(fs::read(pipe).unwrap()));

    let killed = repro(here, &[TRACE, "--out=a.py", "--execute", "--python=./python"]);
    assert_eq!(killed.status.code(), None);
    assert!(has_ended.recv_timeout(Duration::from_secs(60)).is_ok());
}
