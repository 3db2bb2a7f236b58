//! Loops that take their batches from a loader.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use rekindle::data::{Dataset, Loader, Mixture, Tokens, Width, from_fn, rand::Rng as _};
use tempfile::tempdir;

use crate::*;

const STEPS: u64 = 120;

struct Program {
    model: Linear,
    state: TrainingState<AdamW, Tensor>,
}

impl Program {
    /// Three sources of points, with noise as their augmentation.
    fn new(workers: usize, lr: f64) -> Result<Self> {
        let source = |len: usize| {
            let points = from_fn(len, move |index, _| Ok(index as f32 / len as f32));
            points.map(|x, rng| Ok(vec![x + rng.random_range(-0.1..0.1)]))
        };
        let mixture = Mixture::new()
            .with("web", 6., source(101))
            .with("code", 3., source(17))
            .with("maths", 1., source(5));
        let data = Loader::new(mixture).batch(6).shuffled(1).workers(workers).prefetch(8);
        let params = Params::seeded(1, CPU);
        let model = linear(1, 1, params.builder())?;
        let optimizer = AdamW::new(&params, AdamConfig::new(lr))?;
        let state = TrainingState::new(params, optimizer, Rng::seeded(1))
            .with_clipping(Clipping::L2(1.))
            .with_data(data);
        Ok(Self { model, state })
    }

    fn step(&mut self) -> Result<()> {
        let xs = self.state.next_batch()?;
        Ok(self.state.backward_step(&mse(&self.model.forward(&xs)?, &(xs * 2.)?)?)?)
    }

    /// Trains up to `steps`, and returns the fingerprint.
    fn train(mut self, checkpointer: Checkpointer, steps: u64) -> Result<String> {
        let mut run = checkpointer.resume(&mut self.state)?;
        while self.state.step() < steps {
            self.step()?;
            run.save_if_due(&self.state)?;
        }
        run.finish(&self.state)?;
        Ok(fingerprint(&self.state)?.to_string())
    }
}

#[test]
#[ignore = "the process that the next test starts and kills"]
fn trainer_with_four_workers() -> Result<()> {
    let checkpointer = Checkpointer::open(env::var("REKINDLE_TEST_STORE")?, "test")?
        .every_steps(2)
        .keep_last(1)
        .on_commit(|_| println!("saved"));
    Program::new(4, 0.01)?.train(checkpointer, STEPS)?;
    Ok(())
}

#[test]
fn killed_with_four_workers_and_resumed_with_one_it_has_the_same_state_and_history() -> Result<()> {
    let unbroken = Store::memory();
    let expected = Program::new(0, 0.01)?.train(Checkpointer::new(&unbroken, "test"), STEPS)?;

    let folder = tempdir()?;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..8 {
        let mut trainer = Command::new(env::current_exe()?)
            .args(["--exact", "data::trainer_with_four_workers", "--ignored", "--nocapture"])
            .env("REKINDLE_TEST_STORE", folder.path())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(trainer.stdout.take().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().ends_with("saved"));
        thread::sleep(Duration::from_micros(rng.u64(..5_000)));
        trainer.kill()?;
        trainer.wait()?;
    }
    let killed = Store::open(&folder)?;
    assert!(killed.head()?.is_some());
    assert_eq!(Program::new(1, 0.01)?.train(Checkpointer::new(&killed, "test"), STEPS)?, expected);
    let history = killed.history(&Pick::Head)?;
    assert_eq!(history, unbroken.history(&Pick::Head)?);
    assert_eq!(history.series("loss").len() as u64, STEPS);
    Ok(())
}

#[test]
fn after_a_spike_the_run_is_rolled_back_skips_batches_and_goes_on_at_a_lower_rate() -> Result<()> {
    let store = Store::memory();
    let checkpointer = || Checkpointer::new(&store, "test").every_steps(10);
    Program::new(2, 0.01)?.train(checkpointer(), 30)?;
    let with_spike = store.history(&Pick::Head)?;
    store.rollback(&Pick::Step(10))?;

    let mut mended = Program::new(2, 0.003)?;
    mended.state.skip_batches(12..20)?;
    mended.train(checkpointer().allow_change("optimizer.lr"), 11)?;
    // The range stays in force, though this start does not ask for it.
    Program::new(2, 0.003)?.train(checkpointer(), 15)?;

    let data: serde_json::Value = store.checkpoint(&Pick::Head)?.value("data")?;
    assert_eq!(data["batches"], 23);
    let history = store.history(&Pick::Head)?;
    assert_eq!(history.series("loss").len(), 15);
    assert_eq!(history.series("loss")[..10], with_spike.series("loss")[..10]);
    let events = Vec::from_iter(history.events().map(|event| (event.step, &*event.name)));
    assert_eq!(events, [(10, "optimizer.lr"), (12, "skipped")]);
    assert_eq!(store.history(&Pick::Step(30))?, with_spike);

    let mut too_late = Program::new(2, 0.003)?;
    too_late.state.skip_batches(2..4)?;
    let message = too_late.train(checkpointer(), 16).unwrap_err().to_string();
    assert!(message.contains("roll back to a checkpoint before them"), "{message}");
    Ok(())
}

#[test]
fn changed_token_files_are_refused_by_name_and_moved_ones_are_not() -> Result<()> {
    let open = |folder: &Path| {
        let tokens = Tokens::open_with_width(folder.join("*.bin"), Width::U16)?;
        anyhow::Ok(Loader::new(tokens.windows(9)).batch(2).shuffled(1))
    };
    let write = |folder: &Path, second: u8| {
        fs::write(folder.join("first.bin"), [1; 100_000])?;
        fs::write(folder.join("second.bin"), [second; 100_000])
    };
    let original = tempdir()?;
    write(original.path(), 2)?;
    let mut data = open(original.path())?;
    data.next_batch()?;
    let store = saved(&mut Components::new().with("data", &mut data))?;

    let elsewhere = tempdir()?;
    write(elsewhere.path(), 2)?;
    let mut moved = open(elsewhere.path())?;
    Checkpointer::new(&store, "test").resume(&mut Components::new().with("data", &mut moved))?;
    assert_eq!(moved.batches(), 1);

    write(elsewhere.path(), 3)?;
    let mut changed = open(elsewhere.path())?;
    let mut state = Components::new().with("data", &mut changed);
    assert_eq!(refusal(&store, &mut state), ["data.sources.main.files.second.bin"]);
    Checkpointer::new(&store, "test").allow_change("data.sources.main.files").resume(&mut state)?;
    drop(state);
    assert_eq!(changed.batches(), 1);
    Ok(())
}

/// A file of tokens, and the two ways in which a loader can know it.
struct TokenFile(tempfile::NamedTempFile);

impl TokenFile {
    const SIZE: usize = 1 << 20;

    fn new() -> Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, vec![1; Self::SIZE])?;
        Ok(Self(file))
    }

    fn loader(&self, as_tokens: bool) -> Result<Loader<Tensor>> {
        if as_tokens {
            return Ok(Loader::new(Tokens::open_with_width(&self.0, Width::U16)?.windows(9)));
        }
        let identity = rekindle::data::Identity::new().with_files(&self.0)?;
        Ok(Loader::new(from_fn(9, |index, _| Ok(vec![index as u32])).with_identity(identity)))
    }

    /// Sets one byte that no sample covers, and leaves the file its size and its time.
    fn set_byte(&self, value: u8) -> Result<()> {
        use std::io::{Seek, SeekFrom, Write};
        let mut file = self.0.as_file();
        let modified = file.metadata()?.modified()?;
        file.seek(SeekFrom::Start(50_000))?;
        file.write_all(&[value])?;
        Ok(file.set_modified(modified)?)
    }
}

#[test]
fn one_changed_byte_refuses_a_resume_unless_the_change_is_allowed() -> Result<()> {
    for as_tokens in [true, false] {
        let file = TokenFile::new()?;
        let state = || anyhow::Ok(Components::new().with("data", file.loader(as_tokens)?));
        let store = saved(&mut state()?)?;

        file.set_byte(1)?;
        Checkpointer::new(&store, "test").resume(&mut state()?)?;

        file.set_byte(0)?;
        let name = file.0.path().file_name().unwrap().display();
        assert_eq!(refusal(&store, &mut state()?), [format!("data.sources.main.files.{name}")]);

        let mut changed = state()?;
        let mut run = Checkpointer::new(&store, "test")
            .allow_change("data.sources.main")
            .resume(&mut changed)?;
        assert_eq!(run.resumed().unwrap().report.changed.len(), 1);
        run.finish(&changed)?;
        Checkpointer::new(&store, "test").resume(&mut state()?)?;
    }
    Ok(())
}

#[test]
fn one_changed_byte_stops_a_run_and_a_touch_does_not() -> Result<()> {
    for as_tokens in [true, false] {
        let file = TokenFile::new()?;
        let mut loader = file.loader(as_tokens)?;
        loader.next_batch()?;
        file.set_byte(1)?;
        loader.next_batch()?;

        file.set_byte(0)?;
        let message = loader.next_batch().unwrap_err().to_string();
        assert!(message.contains("has been rewritten since it was opened"), "{message}");
        assert_eq!(loader.batches(), 2);

        file.set_byte(1)?;
        loader.next_batch()?;
    }
    Ok(())
}
