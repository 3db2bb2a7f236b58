mod flaky;
mod job;
mod recording;
mod warnings;

use std::{
    collections::BTreeMap,
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

pub use anyhow::Result;
pub use flaky::{Call, Fault, Flaky, Op};
pub use job::{Placed, counting, job, save_on};
pub use recording::{Recording, curve_up_to};
pub use rekindle_checkpoint::{
    candle_core::{DType, Device, Tensor, Var},
    runtime::Rank,
    state::{Integrity, Placement, Restored, Role, State},
    *,
};
pub use tempfile::tempdir;
pub use warnings::{record_warnings, warnings_with};

pub const CPU: &Device = &Device::Cpu;

/// A small state in which the weights tell which step they are from.
pub struct Model {
    pub weight: Var,
    pub frozen: Var,
    pub step: u64,
    pub integrity: Integrity,
}

impl Model {
    /// As a new process has it, with nothing right in it.
    pub fn blank() -> Self {
        Self::sized(4)
    }

    pub fn sized(len: usize) -> Self {
        let zeros = |len| Var::zeros(len, DType::F32, CPU).unwrap();
        Self { weight: zeros(len), frozen: zeros(8), step: 0, integrity: Integrity::new() }
    }

    pub fn at(step: u64) -> Self {
        let mut model = Self::blank();
        model.go_to(step);
        model
    }

    pub fn go_to(&mut self, step: u64) -> &Self {
        self.step = step;
        self.weight.set(&self.weights_for(step)).unwrap();
        self.frozen.set(&Tensor::arange(1f32, 9., CPU).unwrap()).unwrap();
        self
    }

    /// The step, once it is clear that all the tensors are from it.
    #[track_caller]
    pub fn whole_step(&self) -> u64 {
        assert!(values(&self.weight) == values(&self.weights_for(self.step)), "step {}", self.step);
        assert_eq!(values(&self.frozen), [1., 2., 3., 4., 5., 6., 7., 8.]);
        self.step
    }

    fn weights_for(&self, step: u64) -> Tensor {
        (Tensor::arange(0, self.weight.elem_count() as u32, CPU)
            .unwrap()
            .to_dtype(DType::F32)
            .unwrap()
            + (step as f64 + 0.5))
            .unwrap()
    }
}

impl Stateful for Model {
    fn state(&self) -> state::Result<State> {
        let tensors = State::new().tensor("weight", &self.weight, Role::Trainable).tensor(
            "frozen",
            &self.frozen,
            Role::Frozen,
        );
        Ok(tensors.value(&self.step).step(self.step).guarded_by(&self.integrity))
    }

    fn restore(&mut self, restored: &Restored<'_>) -> state::Result<()> {
        self.step = restored.value()?;
        Ok(())
    }
}

/// Any tensors, as the model.
pub struct Tensors(pub Vec<(&'static str, Tensor)>);

impl Stateful for Tensors {
    fn state(&self) -> state::Result<State> {
        Ok(self
            .0
            .iter()
            .fold(State::new(), |state, (name, tensor)| state.tensor(*name, tensor, Role::Buffer)))
    }

    fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
        Ok(())
    }
}

/// A save fails at its first error, so that tests of faults need not wait.
pub fn writer(store: &Store) -> Checkpointer {
    Checkpointer::new(store, "test").tolerate_outages(Duration::ZERO)
}

pub fn start(checkpointer: Checkpointer) -> Run {
    checkpointer.resume(&mut Model::blank()).unwrap()
}

pub fn save_steps(store: &Store, steps: impl IntoIterator<Item = u64>) -> Vec<CheckpointInfo> {
    let mut run = start(writer(store));
    steps.into_iter().map(|step| run.save(&Model::at(step)).unwrap()).collect()
}

/// The head of a new store in memory that holds `state`.
pub fn saved(state: &mut impl Stateful) -> Checkpoint {
    let store = Store::memory();
    writer(&store).resume(state).unwrap().save(state).unwrap();
    store.head().unwrap().unwrap()
}

/// The step of the head, which is read whole.
pub fn head_step(store: &Store) -> rekindle_checkpoint::Result<Option<u64>> {
    let mut model = Model::blank();
    store.head()?.map(|head| head.restore(&mut model).map(|_| model.whole_step())).transpose()
}

pub fn steps(checkpoints: Vec<CheckpointInfo>) -> Vec<u64> {
    checkpoints.iter().map(|info| info.step).collect()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn fails<T: Debug>(
    result: rekindle_checkpoint::Result<T>,
    kind: ErrorKind,
    mention: &str,
) -> Error {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(mention),
        "wanted {kind:?} with {mention:?}, got {error:?}"
    );
    error
}

/// Every file under `directory`, with its content.
pub fn files(directory: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files(path)
            } else {
                [(path.clone(), fs::read(path).unwrap())].into()
            }
        })
        .collect()
}

/// Changes the content of a manifest or a log record, and gives it a checksum that fits.
pub fn reseal(path: &Path, change: impl FnOnce(&mut serde_json::Value)) -> String {
    let mut sealed: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut sealed["content"]);
    let content = sealed["content"].to_string();
    let hash = format!("{:032x}", twox_hash::XxHash3_128::oneshot(content.as_bytes()));
    fs::write(path, format!("{{\"xxh3\":\"{hash}\",\"content\":{content}}}\n")).unwrap();
    hash
}

pub fn record_path(directory: impl AsRef<Path>, seq: u64) -> PathBuf {
    directory.as_ref().join(format!("log/{seq:020}.json"))
}

/// The shard in a checkpoint's own directory that holds the weight of a [`Model`].
pub fn weight_shard(store: impl AsRef<Path>, checkpoint: &CheckpointInfo) -> PathBuf {
    directory_of(store, checkpoint).join("model-r0000-00.safetensors")
}

pub fn directory_of(store: impl AsRef<Path>, checkpoint: &CheckpointInfo) -> PathBuf {
    store.as_ref().join("checkpoints").join(&checkpoint.id)
}

/// In a shard, the last bit is one of a tensor.
pub fn flip_last_bit(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
}
