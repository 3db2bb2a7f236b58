//! `rekindle metrics`, and what the other commands make of recorded values.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use rekindle::{
    checkpoint::{Checkpointer, Components},
    state::Metrics,
    train::Sampler,
};
use tempfile::TempDir;

use crate::*;

/// A folder of stores, in which the command runs.
struct Runs(TempDir);

impl Runs {
    /// The store `a` has the losses 3, 1 and 2, and `b` has 5.
    fn new() -> Self {
        let runs = Self(tempfile::tempdir().unwrap());
        runs.train("a", "loss", &[3., 1., 2.]);
        runs.train("b", "loss", &[5.]);
        runs
    }

    /// Resumes a store, and saves one more step for each value.
    fn train(&self, store: &str, metric: &str, values: &[f64]) {
        self.train_with(store, values.len(), |metrics, step, index| {
            metrics.record(step, metric, values[index]).unwrap();
        });
    }

    fn train_with(&self, store: &str, steps: usize, record: impl Fn(&Metrics, u64, usize)) {
        let metrics = Metrics::new();
        let mut step = 0;
        let checkpointer = Checkpointer::open(self.0.path().join(store), "test").unwrap();
        let mut run = checkpointer.resume(&mut Components::new().with_step(&mut step)).unwrap();
        for index in 0..steps {
            step += 1;
            record(&metrics, step, index);
            run.save(&Components::new().with_step(&mut step).with_metrics(&metrics)).unwrap();
        }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = rekindle();
        command.current_dir(&self.0).args(words.split(' '));
        command
    }

    #[track_caller]
    fn text(&self, words: &str) -> String {
        let output = self.command(words).output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        text(&output.stdout)
    }

    #[track_caller]
    fn json(&self, words: &str, code: i32) -> Json {
        parse(&self.command(words).arg("--json").output().unwrap(), code)
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.path().join(folder)).unwrap().map(Result::unwrap);
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.file_name().display().to_string()));
        names.sort();
        names
    }
}

#[test]
fn json_has_exact_values_and_events_for_one_store_or_several() {
    let runs = Runs::new();
    runs.train("b", "loss", &[0.1 + 0.2, f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
    runs.train_with("b", 1, |metrics, step, _| metrics.note(step, "lr", "halved").unwrap());
    let a = json!({ "loss": [[1, 3.], [2, 1.], [3, 2.]] });
    assert_eq!(runs.json("metrics a", 0), json!({ "series": a, "events": [] }));

    let b = json!([[1, 5.], [2, 0.1 + 0.2], [3, "NaN"], [4, "Infinity"], [5, "-Infinity"]]);
    let event = json!({ "step": 6, "name": "lr", "text": "halved" });
    let expected = json!({ "runs": [
        { "name": "a", "series": a, "events": [] },
        { "name": "b", "series": { "loss": b }, "events": [event] },
    ] });
    assert_eq!(runs.json("metrics a b", 0), expected);
}

#[test]
fn an_abandoned_stretch_is_seen_by_its_checkpoint() {
    let runs = Runs::new();
    runs.json("rollback a@1", 0);
    runs.train("a", "loss", &[7.]);
    let both = &runs.json("metrics a @3", 0)["runs"];
    assert_eq!(both[0]["series"]["loss"], json!([[1, 3.], [2, 7.]]));
    assert_eq!(both[1]["series"]["loss"], json!([[1, 3.], [2, 1.], [3, 2.]]));

    let chart = runs.text("metrics a @3 --mark 1:rollback");
    assert!(chart.contains("* a: last 7 (step 2)") && chart.contains("o a@3: last 2"), "{chart}");
    assert!(chart.contains("step 1: rollback"), "{chart}");
}

#[test]
fn metrics_are_chosen_by_name_and_mistakes_exit_1() {
    let runs = Runs::new();
    runs.train("a", "val/loss", &[4.]);
    assert_eq!(runs.json("metrics a -m val/loss", 0)["series"], json!({ "val/loss": [[4, 4.]] }));
    assert!(runs.json("metrics a -m los", 1)["error"].to_string().contains("val/loss"));
    for flags in ["typo", "a@9", "a --csv", "a --follow", "a --mark x", "a --svg no/such.svg"] {
        assert_eq!(runs.json(&format!("metrics {flags}"), 1)["ok"], false, "{flags}");
    }
    assert_eq!(runs.names_in("."), ["a", "b"]);
}

#[test]
fn a_store_without_metrics_has_empty_series() {
    let runs = Runs::new();
    runs.train_with("plain", 1, |_, _, _| {});
    assert_eq!(runs.json("metrics plain", 0)["series"], json!({}));
    assert_eq!(runs.text("metrics plain"), "No metrics have been recorded.\n");
}

#[test]
fn names_stay_text_in_every_output() {
    let runs = Runs::new();
    let name = "=cmd(\"a,b\")<svg>\x1b[2J";
    runs.train("+c", name, &[-1.5]);
    assert_eq!(runs.json("metrics +c", 0)["series"][name], json!([[1, -1.5]]));
    let rows = ["run,metric,step,value", "b,loss,1,5.0", r#"'+c,"'=cmd(""a,b"")<svg>�[2J",1,-1.5"#];
    assert_eq!(Vec::from_iter(runs.text("metrics b +c --csv").lines()), rows);
    for words in ["metrics +c", "ls +c", "ls .", "show +c"] {
        assert!(runs.text(words).contains("<svg>\u{fffd}[2J"), "{words}");
    }
    runs.text("metrics +c --svg c.svg");
    let svg = fs::read_to_string(runs.0.path().join("c.svg")).unwrap();
    assert!(svg.contains("&lt;svg&gt;\u{fffd}[2J"), "{svg}");
}

#[test]
fn each_store_gets_its_own_folder_within_that_of_tensorboard() {
    let runs = Runs::new();
    assert_eq!(runs.text("metrics a --tensorboard one"), "Wrote one.\n");
    assert!(runs.names_in("one")[0].starts_with("events.out.tfevents."));

    runs.text("metrics a ./a a/../b a@2 --tensorboard all");
    assert_eq!(runs.names_in("all"), ["a", "a@2", "a_", "a_.._b"]);
    assert_eq!(runs.names_in("all/a@2").len(), 1);
}

#[test]
fn follow_waits_for_the_first_save_and_ends_when_nobody_reads() {
    let runs = Runs::new();
    runs.train("new", "loss", &[]);
    let mut child = runs.command("metrics new --follow").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "No metrics have been recorded.");
    runs.train("new", "loss", &[4., 3.]);
    assert!(lines.any(|line| line.contains("last 3 (step 2)")));
    runs.json("rollback new@1", 0);
    assert!(lines.any(|line| line.contains("last 4 (step 1)")));

    drop(lines);
    runs.train("new", "loss", &[2.]);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_closed_pipe_is_no_error() {
    let runs = Runs::new();
    // More than a buffer holds.
    runs.train_with("long", 1, |metrics, step, _| {
        for index in 0..2000 {
            metrics.record(step, &format!("layer/{index}"), 1.).unwrap();
        }
    });
    for words in ["metrics a", "metrics long --csv", "metrics long --json"] {
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        assert!(runs.command(words).stdout(closed).status().unwrap().success(), "{words}");
    }
}

#[test]
fn a_checkpoint_is_picked_by_a_metric_of_any_name() {
    let runs = Runs::new();
    runs.train("a", "val/recall@10", &[0.2, 0.9, 0.5]);
    let step = |location: &str| runs.json(&format!("show {location}"), 0)["step"].clone();
    assert_eq!(step("a@lowest:loss"), 2);
    assert_eq!(step("a@highest:val/recall@10"), 5);
    assert_eq!(step("a/@lowest:val/recall@10"), 4);
    assert_eq!(step(&format!("file://{}/a@lowest:val/recall@10", runs.0.path().display())), 4);
    assert_eq!(runs.json("diff a @lowest:val/recall@10", 0)["b"]["step"], 4);
    assert_eq!(runs.json("show a@lowest:typo", 1)["kind"], "not_found");

    runs.json("label a@3 lowest:loss", 0);
    assert_eq!(step("a@lowest:loss"), 3);
}

#[test]
fn a_path_that_looks_like_a_pick_by_metric_is_still_a_path() {
    let runs = Runs::new();
    runs.train("a@lowest:x/run", "loss", &[1., 1.]);
    let url = format!("file://{}/a@lowest:x/run", runs.0.path().display());
    for (location, step) in [("a@lowest:x/run", 2), ("a@lowest:x/run@1", 1), (&url, 2)] {
        assert_eq!(runs.json(&format!("show {location}"), 0)["step"], step, "{location}");
    }
    for new in ["a@lowest:x/new", "a@highest:y/", "c@lowest:x/new"] {
        runs.json(&format!("import b {new}"), 0);
        assert!(runs.0.path().join(new).join("log").exists(), "{new}");
    }
}

#[test]
fn recorded_values_are_rounded_for_people_and_exact_in_json() {
    let runs = Runs::new();
    runs.train("c", "lr", &[1e-5 / 3.]);
    for words in ["ls c", "show c"] {
        assert!(runs.text(words).contains("lr=3.333e-6"), "{words}");
    }
    assert_eq!(runs.json("show c", 0)["recorded"]["lr"], 1e-5 / 3.);
}

#[test]
fn show_has_a_components_value_beside_its_settings() {
    let runs = Runs::new();
    let mut state = Components::new().with("data", Sampler::shuffled(100, 10, 7).unwrap());
    let checkpointer = Checkpointer::open(runs.0.path().join("c"), "test").unwrap();
    checkpointer.resume(&mut state).unwrap().save(&state).unwrap();

    let shown = runs.text("show c");
    let data = &runs.json("show c", 0)["components"]["data"];
    for part in ["settings", "value"] {
        let json = data[part].to_string();
        assert!(shown.lines().any(|line| line.contains(part) && line.ends_with(&json)), "{shown}");
    }
}

#[test]
fn a_damaged_segment_leaves_a_gap_in_every_output_and_a_warning() {
    let runs = Runs::new();
    let segment = &runs.names_in("a/history")[1];
    fs::write(runs.0.path().join("a/history").join(segment), "spoilt").unwrap();
    let printed = runs.json("metrics a", 0);
    assert_eq!(printed["series"]["loss"], json!([[1, 3.], [3, 2.]]));
    assert_eq!(printed["events"][0]["step"], 2);
    for words in ["metrics a", "metrics a --csv", "metrics a --tensorboard logs"] {
        let output = runs.command(words).output().unwrap();
        assert!(output.status.success() && text(&output.stderr).contains(segment), "{words}");
    }
}
