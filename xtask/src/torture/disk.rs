//! What the trainer asks of a local disk, and what it does when that is full.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use super::{Place, Programs};
use crate::{
    programs::{Run, Running, command},
    trainer::TINY,
};

/// Replays a trace of system calls, and keeps count of what a power cut could lose.
pub fn sync_order(programs: &Programs) -> Result<String> {
    const SAVES: usize = 5;
    let directory = tempfile::tempdir()?;
    let parent = directory.path().canonicalize()?;
    let (store, trace) = (parent.join("new/store"), parent.join("trace"));
    let mut strace = command("strace", "-f -y -z -e trace=/write,/sync,/^link,/^mkdir,/^open -o");
    strace
        .arg(&trace)
        .arg(&programs.0["train_gpt"])
        .args(TINY.split(' '))
        .arg("--store")
        .arg(&store);
    strace.args(["--save-every", "1", "--keep", "2", "--steps", &SAVES.to_string()]);
    ensure!(strace.output().context("cannot start strace")?.status.success(), "the trainer failed");

    let (mut unsynced, mut records, mut reports) = (BTreeSet::<PathBuf>::new(), 0, 0);
    for line in fs::read_to_string(trace)?.lines() {
        let Some((call, arguments)) = line.split_once('(') else { continue };
        let call = call.rsplit(' ').next().unwrap_or_default();
        let descriptor = Path::new(arguments.split(['<', '>']).nth(1).unwrap_or_default());
        let named = Path::new(arguments.split('"').nth(1).unwrap_or_default());
        // The pointer is only a hint, and is never synced.
        let counts = |path: &Path| {
            path.starts_with(&parent) && !path.to_string_lossy().contains("latest.json")
        };
        let is_made = call.starts_with("mkdir")
            || (call.starts_with("open") && arguments.contains("O_CREAT"));
        if call.starts_with("link") {
            unsynced.remove(&store.join("log"));
            ensure!(unsynced.is_empty(), "a record appeared before {unsynced:?} were synced");
            unsynced.insert(store.join("log"));
            records += 1;
        } else if call.contains("write") && arguments.contains("\"saved step=") {
            ensure!(unsynced.is_empty(), "a save was reported before {unsynced:?} were synced");
            reports += 1;
        } else if call.contains("write") && counts(descriptor) {
            unsynced.insert(descriptor.into());
        } else if is_made && counts(named) {
            unsynced.extend(named.parent().map(Into::into));
        } else if matches!(call, "fsync" | "fdatasync") {
            unsynced.remove(descriptor);
        }
    }
    ensure!((records, reports) == (SAVES + 1, SAVES), "saw {records} records and {reports} saves");
    Ok(format!("each of {records} records appeared after all files and directories were synced"))
}

pub fn full(programs: &Programs) -> Result<String> {
    let mut place = Place::new(programs, None)?;
    if command("unshare", "--map-root-user --mount true").read().is_err() {
        return Ok("SKIPPED, since this user may not make a mount namespace".into());
    }
    // The small disk exists only for this shell, and is reached through its root.
    let mut shell = command("unshare", "--map-root-user --mount sh -c");
    shell.args([r#"mount -t tmpfs -o size=2m tmpfs "$0" && echo && read -r _"#, &place.location]);
    let mut shell = Running(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mounted = BufReader::new(shell.0.stdout.take().context("no pipe")?).skip_until(b'\n')?;
    ensure!(mounted > 0, "cannot mount a small disk");
    place.location = format!("/proc/{}/root{}", shell.0.id(), place.location);

    let train = |keep: usize, steps: u64| {
        programs.train(&place, &format!("{TINY} --save-every 1 --keep {keep} --steps {steps}"))
    };
    train(2, 3)?.finish()?;
    let filler = Path::new(&place.location).join("filler");
    // No room for a claim, for a first shard, and for a second.
    for room in [0, 16 << 10, 56 << 10] {
        fill_disk(&filler, room)?;
        train(2, 6)?.fail("the disk is full")?;
        ensure!(place.require_sound(Some(3))? == Some(3), "it saved on a full disk");
    }

    fill_disk(&filler, 32 << 10)?;
    train(1, 4)?.fail("`rekindle prune STORE --keep-last 1`")?;
    // The prune that it advises needs no byte for itself.
    fill_disk(&filler, 0)?;
    place.rekindle("prune --keep-last 1", "")?;
    ensure!(place.require_sound(Some(3))? == Some(3), "the prune has cost the head");
    // A save needs a little more than the checkpoint that has gone.
    let size = fs::metadata(&filler)?.len();
    File::options().write(true).open(&filler)?.set_len(size - (32 << 10))?;
    train(1, 4)?.finish().context("the advised prune has made no room for a save")?;

    fs::remove_file(filler)?;
    let state = train(2, 6)?.finish()?.state;
    ensure!(state == Some(programs.unbroken(TINY, 6)?), "it ended on other bits");
    place.require_no_litter()?;
    Ok("a full disk is a clear error, and the run goes on after the prune that it advises".into())
}

/// Makes `filler` so large that `room` bytes are left on its disk.
fn fill_disk(filler: &Path, room: u64) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(filler)?;
    while file.write_all(&[1; 4096]).is_ok() {}
    file.set_len(file.metadata()?.len() - room)?;
    Ok(())
}
