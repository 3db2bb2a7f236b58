//! Deadlines and repairs. `sh` stands in for Python, so the scripts here are shell scripts.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use crate::*;

const BROKEN: &str = "echo out; echo broken >&2; exit 3\n";

fn script(directory: impl AsRef<Path>, text: &str) -> PathBuf {
    let path = directory.as_ref().join("a.py");
    fs::write(&path, text).unwrap();
    path
}

fn runner<'a>() -> Runner<'a> {
    Runner::new().python("sh")
}

fn scripted(replies: &[&str]) -> impl Provider {
    let mut replies = replies.iter();
    move |_: &str| Ok((*replies.next().ok_or("no more replies")?).to_owned())
}

/// A zombie has no command line.
fn is_running(pid: &str) -> bool {
    fs::read(format!("/proc/{}/cmdline", pid.trim())).is_ok_and(|line| !line.is_empty())
}

#[test]
fn nothing_outlives_a_run_that_ends_hangs_or_is_stopped() -> Result<()> {
    let directory = tempdir()?;
    let started = directory.path().join("started");
    let stop = started.clone();
    for (ending, mut runner, exit_code, timed_out) in [
        ("exit", runner(), Some(0), false),
        ("wait", runner().timeout(Duration::from_secs(2)), None, true),
        ("wait", runner().stop_when(move || stop.exists()), None, false),
    ] {
        let _ = fs::remove_file(&started);
        let text = format!("trap '' TERM; sleep 600 & echo $!; : >\"${{0%/*}}/started\"; {ending}");
        let last = runner.run(script(&directory, &text))?.last;
        assert_eq!((last.exit_code, last.timed_out), (exit_code, timed_out));
        let deadline = Instant::now() + Duration::from_secs(30);
        while is_running(&last.output) {
            assert!(Instant::now() < deadline, "process {} lives on", last.output);
        }
    }
    fails(
        Runner::new().python("no-such-python").run(script(&directory, "")),
        "cannot run no-such-python",
    );
    Ok(())
}

#[test]
fn a_script_is_mended_and_every_attempt_is_kept() -> Result<()> {
    let directory = tempdir()?;
    let (path, mut prompts) = (script(&directory, BROKEN), Vec::new());
    let mut replies = [
        "Try:\n```\nexit 4\n```",
        "It said\n```text\na long error\n```\nso:\r\n```python\r\nexit 0\r\n```",
    ]
    .into_iter();
    let provider = |prompt: &str| {
        prompts.push(prompt.to_owned());
        Ok(replies.next().unwrap().to_owned())
    };
    let outcome = runner().repair_with(provider, 5).run(&path)?;
    assert_eq!((outcome.last.exit_code, outcome.retries_used), (Some(0), 2));
    assert_eq!((&*outcome.earlier[0].output, &*outcome.earlier[0].error), ("out\n", "broken\n"));
    has(&prompts[0], &[BROKEN, "```text\nbroken\n"]);
    has(&prompts[1], &["exit 4"]);

    let again = runner().repair_with(scripted(&["exit 0 # again"]), 1).run(&path)?;
    let attempts = outcome.earlier.iter().chain([&outcome.last, &again.last]);
    let kept = Vec::from_iter(attempts.map(|attempt| fs::read_to_string(&attempt.path).unwrap()));
    assert_eq!(kept, [BROKEN, "exit 4\n", "exit 0\n", "exit 0 # again"]);
    Ok(())
}

#[test]
fn a_repair_may_never_work_be_empty_or_hang() -> Result<()> {
    let directory = tempdir()?;
    let path = script(&directory, BROKEN);
    let never = runner().repair_with(scripted(&["exit 4", "exit 5", "exit 0"]), 2).run(&path)?;
    assert_eq!((never.last.exit_code, never.retries_used, never.earlier.len()), (Some(5), 2, 2));

    // An empty script would succeed.
    let empty = runner().repair_with(scripted(&[" \n", "```python\n```"]), 2).run(&path)?;
    assert_eq!((empty.last.exit_code, &empty.last.path), (Some(3), &path));
    assert!(
        empty.warnings.len() == 2
            && empty.warnings.iter().all(|warning| warning.contains("is empty"))
    );

    for (command, cause) in [
        ("sleep 600", "did not end within"),
        ("echo exit; echo no key >&2; exit 7", "with 7: no key"),
    ] {
        let provider = CommandProvider::new(command).timeout(Duration::from_secs(2));
        let outcome = runner().repair_with(provider, 1).run(&path)?;
        assert_eq!((outcome.last.exit_code, outcome.retries_used), (Some(3), 1));
        has(&outcome.warnings[0], &[cause]);
    }
    let reads_the_prompt = CommandProvider::new("grep -q 'exit 3' && echo exit");
    assert!(runner().repair_with(reads_the_prompt, 1).run(&path)?.last.succeeded());
    Ok(())
}

#[test]
fn a_repair_that_touches_the_kernel_or_the_launch_is_flagged() -> Result<()> {
    let (directory, original) = (tempdir()?, Trace::open(FIXTURE)?.script(0)?.text);
    for (from, to, expected) in [
        ("import torch\n", "import torch\nimport numpy  # it was missing\n", [false, false]),
        ("values * factor", "values*factor", [false, false]),
        ("return str(kind)", "return \"cpu\"", [false, false]),
        ("values * factor", "values", [true, false]),
        ("\n    tl.store(", "\n        tl.store(", [true, false]),
        ("TRACED_GRID = (3,)", "TRACED_GRID = (1,)", [false, true]),
        ("offset=8", "offset=0", [false, true]),
        ("    traced_launch(launch_arguments)\n", "", [false, true]),
        ("\nif __name__", "\nTRACED_OPTIONS[\"num_warps\"] = 1\nif __name__", [false, true]),
    ] {
        let repair = original.replace(from, to);
        assert_ne!(repair, original, "{from}");
        let outcome = Runner::new()
            .python("false")
            .repair_with(scripted(&[&repair]), 1)
            .run(script(&directory, &original))?;
        assert_eq!([outcome.last.changes_kernel, outcome.last.changes_launch], expected, "{to}");
        assert_eq!(outcome.warnings.is_empty(), expected == [false; 2]);
    }
    Ok(())
}

#[test]
fn an_indented_block_is_a_script_and_comments_alone_are_not() -> Result<()> {
    let directory = tempdir()?;
    let replies = ["```python\n# I cannot help.\n```", "1. Run:\n   ```python\n   exit 0\n   ```"];
    let outcome = runner().repair_with(scripted(&replies), 2).run(script(&directory, BROKEN))?;
    has(&outcome.warnings[0], &["retry 1 brought no repair"]);
    assert_eq!(fs::read_to_string(&outcome.last.path)?, "exit 0\n");
    Ok(())
}
