//! The commands that look after a store.

use std::{path::Path, thread, time::Duration};

use rekindle::{
    candle_core::{DType, Device, Tensor},
    candle_nn::{Init, VarMap},
    checkpoint::{Checkpointer, Components, Run, SaveOptions},
};
use tempfile::TempDir;

use crate::*;

/// A trainer that has saved steps 10, 20 and 30 in `run`, and still holds it.
struct Training {
    directory: TempDir,
    run: Run,
    weights: VarMap,
    step: u64,
}

impl Training {
    fn new() -> Self {
        let (directory, mut weights) = (tempfile::tempdir().unwrap(), VarMap::new());
        weights.get(2, "w", Init::Const(0.), DType::F32, &Device::Cpu).unwrap();
        let run = Checkpointer::open(directory.path().join("run"), "test").unwrap();
        let run = run.resume(&mut weights).unwrap();
        let mut training = Self { directory, run, weights, step: 0 };
        assert!((0..3).all(|_| training.can_save()));
        training
    }

    fn can_save(&mut self) -> bool {
        self.step += 10;
        self.weights
            .set_one("w", Tensor::full(self.step as f32, 2, &Device::Cpu).unwrap())
            .unwrap();
        let options = SaveOptions::new()
            .label(format!("\x1bat/{}", self.step))
            .metric("loss", self.step as f64);
        let state = Components::new().with("model", &mut self.weights).with_step(&mut self.step);
        self.run.save_with(&state, &options).is_ok()
    }

    fn output(&self, words: &str) -> Output {
        rekindle().current_dir(&self.directory).args(words.split(' ')).output().unwrap()
    }

    #[track_caller]
    fn json(&self, words: &str, code: i32) -> Json {
        parse(&self.output(&format!("{words} --json")), code)
    }

    /// Each file and directory, with its size and the time of its last change.
    fn snapshot(&self) -> String {
        shell(self.directory.path(), "find run -printf '%p %s %T@\\n' | sort")
    }
}

fn shell(directory: &Path, script: &str) -> String {
    let output = Command::new("sh").current_dir(directory).args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout)
}

fn steps(checkpoints: &Json) -> Vec<u64> {
    checkpoints.as_array().unwrap().iter().map(|info| info["step"].as_u64().unwrap()).collect()
}

#[test]
fn commands_that_read_change_nothing_and_fence_nobody() {
    let mut training = Training::new();
    let before = training.snapshot();
    let listed = training.json("ls run", 0);
    assert_eq!(
        (steps(&listed["checkpoints"]), &listed["head"]),
        (vec![10, 20, 30], &listed["checkpoints"][2])
    );
    let first = listed["checkpoints"][0]["id"].as_str().unwrap();
    for (pick, step) in
        [("", 30), ("@20", 20), ("@label:\x1bat/20", 20), (&format!("@{first}"), 10)]
    {
        assert_eq!(training.json(&format!("show run{pick}"), 0)["step"], step);
    }
    assert_eq!(steps(&training.json("verify run --all", 0)["checkpoints"]), [10, 20, 30]);
    assert_eq!(training.json("diff run@10 @30", 0)["tensors"][0]["max_abs"], 20.);
    assert_eq!(training.json("diff run@10 run --check", 2)["equal"], false);
    assert_eq!(training.json("diff run@30 run --check", 0)["equal"], true);
    assert_eq!(training.json("export run@10 --out w.safetensors --dtype f16", 0)["size"], 4);
    assert_eq!(steps(&training.json("prune run --keep-last 1 --dry-run", 0)["dropped"]), [10, 20]);
    for words in ["ls run", "show run --tensors", "verify run", "diff run@10 run"] {
        let shown = text(&training.output(words).stdout);
        assert!(shown.contains("30") && !shown.contains('\x1b'), "{shown}");
    }
    assert_eq!(training.snapshot(), before);
    assert!(training.can_save());
}

#[test]
fn a_mistyped_store_or_checkpoint_exits_1_and_creates_nothing() {
    let training = Training::new();
    let commands = ["ls", "show", "verify", "pin", "prune", "rollback --repair", "export --out x"];
    let words = commands.map(|command| format!("{command} typo"));
    for words in words.iter().map(String::as_str).chain(["show run@7", "ls run@10", "rollback run"])
    {
        assert_eq!(training.json(words, 1)["ok"], false, "{words}");
    }
    assert_eq!(training.directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn only_rollback_fences_a_trainer_and_it_says_so() {
    let mut training = Training::new();
    assert_eq!(training.json("pin run@10", 0)["checkpoint"]["pinned"], true);
    assert_eq!(steps(&training.json("prune run --keep-highest 1:loss", 0)["dropped"]), [20]);
    assert_eq!(training.json("pin run@10 --undo", 0)["checkpoint"]["pinned"], false);
    assert!(training.can_save());

    let output = training.output("rollback run@10 --json");
    assert_eq!(parse(&output, 0)["head"]["step"], 10);
    assert!(text(&output.stderr).contains("fence"));
    assert!(!training.can_save());
}

#[test]
fn a_checkpoint_is_labelled_or_dropped_under_a_running_trainer() {
    let mut training = Training::new();
    assert_eq!(training.json("label run@10 warm", 0)["checkpoint"]["label"], "warm");
    assert_eq!(training.json("show run@warm", 0)["step"], 10);
    assert_eq!(training.json("label run@warm --undo", 0)["checkpoint"]["label"], Json::Null);

    training.json("pin run@10", 0);
    for words in ["drop run", "drop run@30", "drop run@10", "label run", "label run x --undo"] {
        assert_eq!(training.json(words, 1)["ok"], false, "{words}");
    }
    assert_eq!(training.json("drop run@20", 0)["checkpoint"]["step"], 20);
    assert!(training.can_save());
    assert_eq!(steps(&training.json("ls run", 0)["checkpoints"]), [10, 30, 40]);
}

#[test]
fn a_folder_lists_its_runs_and_says_which_cannot_be_read() {
    let training = Training::new();
    let script = "mkdir notes; cp -r run broken; echo > broken/log/00000000000000000004.json";
    shell(training.directory.path(), script);
    let listed = training.json("ls .", 0);
    assert_eq!(listed["checkpoints"], json!([]));
    let [broken, sound] = listed["runs"].as_array().unwrap().as_slice() else { panic!("{listed}") };
    assert!(broken["name"] == "broken" && broken["error"].is_string(), "{broken}");
    assert!(sound["name"] == "run" && sound["head"]["step"] == 30, "{sound}");

    let shown = text(&training.output("ls .").stdout);
    assert!(shown.lines().any(|line| line.starts_with("run ") && line.ends_with("loss=30")));
    assert_eq!(text(&training.output("ls notes").stdout), "There are no checkpoints.\n");
}

#[test]
fn damage_exits_2_and_names_the_file_and_the_way_on() {
    let training = Training::new();
    shell(training.directory.path(), "truncate -s -1 run/checkpoints/step-00000030*/model*");
    let output = training.output("verify run");
    assert_eq!(output.status.code(), Some(2));
    assert!(
        ["model-r0000", "`model:w`", "rollback"]
            .iter()
            .all(|word| text(&output.stdout).contains(word))
    );
    assert_eq!(training.json("export run --out x", 2)["ok"], false);
    assert_eq!(training.json("verify run@20", 0)["ok"], true);

    shell(training.directory.path(), "rm run/log/*4.json");
    assert!(
        training.json("verify run@20", 2)["damage"][0]["message"].to_string().contains("--repair")
    );
    assert_eq!(training.json("rollback run --repair", 0)["head"]["step"], 20);
    assert_eq!(training.json("verify run", 0)["ok"], true);
}

fn a_copy_opens_and_stray_files_are_left_alone(copy: &str) {
    let training = Training::new();
    let litter = "for d in . log checkpoints checkpoints/*; do echo > $d/.DS_Store; done
                  for f in log/*4.json checkpoints/*/manifest.json; do cp $f $f~; cp $f $f.bak; done";
    shell(training.directory.path(), &format!("{copy} run copy@2/; cd copy@2; {litter}"));
    let strays = || {
        shell(
            training.directory.path(),
            "find copy@2 -name '.DS*' -o -name '*~' -o -name '*.bak' | sort",
        )
    };
    let before = strays();
    assert_eq!(training.json("diff run copy@2 --check", 0)["equal"], true);
    assert_eq!(steps(&training.json("prune copy@2 --keep-last 1", 0)["dropped"]), [10, 20]);
    assert_eq!((&training.json("verify copy@2@30", 0)["ok"], strays()), (&json!(true), before));
}

#[test]
fn a_copy_by_cp_opens() {
    a_copy_opens_and_stray_files_are_left_alone("cp -r");
}

#[test]
fn a_copy_by_our_own_command_opens() {
    a_copy_opens_and_stray_files_are_left_alone(concat!(env!("CARGO_BIN_EXE_rekindle"), " copy"));
}

#[test]
fn a_copy_is_updated_beside_its_trainer_and_takes_no_other_run() {
    let mut training = Training::new();
    assert_eq!(steps(&training.json("copy run backup", 0)["checkpoints"]), [10, 20, 30]);
    assert!(training.can_save());
    let printed = text(&training.output("copy run backup --quick").stdout);
    assert!(printed.starts_with("Copied 2 files") && printed.contains("step 40"), "{printed}");
    assert!(training.can_save());

    shell(training.directory.path(), "rm run/checkpoints/step-00000010*/*.safetensors");
    assert_eq!(training.json("copy run backup", 0)["ok"], true);
    assert_eq!(training.json("verify backup --all", 0)["ok"], true);
    assert_eq!(training.json("copy run second", 2)["ok"], false);

    let other = Training::new().directory;
    let refused = training.json(&format!("copy {}/run backup", other.path().display()), 1);
    assert!(refused["error"].to_string().contains("another run"), "{refused}");
}

#[test]
fn prune_says_what_it_spares_and_drops_that_when_forced() {
    let training = Training::new();
    training.json("rollback run@20", 0);
    let pruned = training.json("prune run --keep-last 1", 0);
    assert_eq!(steps(&pruned["dropped"]), [10]);
    assert_eq!(pruned["spared"][0]["checkpoint"]["step"], 30);
    assert!(text(&training.output("prune run --keep-last 1").stdout).contains("Spared step 30"));
    assert_eq!(steps(&training.json("prune run --keep-last 1 --force", 0)["dropped"]), [30]);
}

#[test]
fn completions_know_the_subcommands() {
    let output = rekindle().args(["completions", "bash"]).output().unwrap();
    assert!(output.status.success() && text(&output.stdout).contains("--keep-last"));
}

#[test]
fn what_a_rollback_has_abandoned_is_marked() {
    let training = Training::new();
    training.json("rollback run@10", 0);
    let listed = training.json("ls run", 0);
    let checkpoints = listed["checkpoints"].as_array().unwrap();
    assert_eq!(Vec::from_iter(checkpoints.iter().map(|c| &c["abandoned"])), [true, true, false]);
    for words in ["ls run", "show run@20", "export run@20 --out weights.safetensors"] {
        assert!(text(&training.output(words).stdout).contains("abandoned"), "{words}");
    }
    assert!(!text(&training.output("show run").stdout).contains("abandoned"));
}

#[test]
fn prune_exits_2_and_deletes_nothing_if_the_head_is_damaged() {
    let training = Training::new();
    shell(training.directory.path(), "rm run/checkpoints/step-00000030*/*.safetensors");
    let before = training.snapshot();
    assert_eq!(training.json("prune run --keep-last 1", 2)["kind"], "corrupt");
    assert_eq!(training.snapshot(), before);
}

#[test]
fn the_librarys_warnings_are_shown() {
    let training = Training::new();
    // This leaves what a save does that is killed just before its commit.
    shell(training.directory.path(), "rm run/log/*4.json && : > run/latest.json");
    let output = training.output("verify run");
    assert!(text(&output.stderr).contains("is not committed"), "{}", text(&output.stderr));
}

#[test]
fn the_head_is_pinned_and_forked_under_a_trainer_that_keeps_one() {
    let directory = tempfile::tempdir().unwrap();
    let checkpointer = Checkpointer::open(directory.path().join("run"), "test").unwrap();
    let state = |step: u64| {
        let weights = VarMap::new();
        weights.get(2, "w", Init::Const(step as f64), DType::F32, &Device::Cpu).unwrap();
        weights
    };
    let mut run = checkpointer.keep_last(1).resume(&mut state(0)).unwrap();
    run.save(&state(0)).unwrap();
    let commands = thread::spawn(move || {
        for round in 0..5 {
            for words in [format!("import run fork-{round}"), "pin run".into()] {
                let mut command = rekindle();
                command.current_dir(&directory).args(words.split(' ')).arg("--json");
                parse(&command.output().unwrap(), 0);
            }
        }
        directory
    });
    let mut step = 0;
    while !commands.is_finished() {
        step += 1;
        run.save(&state(step)).unwrap();
        thread::sleep(Duration::from_millis(20));
    }
    commands.join().unwrap();
}
