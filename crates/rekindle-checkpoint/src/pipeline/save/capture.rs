//! A state as a save sees it: a description, and each distinct tensor's bytes.

use std::{
    collections::{BTreeMap, HashMap},
    ops::ControlFlow,
};

use candle_core::{DType, Tensor};
use rekindle_device::{Lender, Loan, Prepared, Snapshot, for_each_chunk};
use rekindle_state::{Metrics, Placement, Role, Stateful, raw::Live};

use crate::{
    Error, ErrorKind, Result,
    format::{
        Hash,
        manifest::{self, CHUNK_SIZE},
    },
};

/// A listing of the state. It shares the live tensors until [`take_snapshot`](Self::take_snapshot)
/// copies them.
#[derive(Default)]
pub struct Capture {
    pub step: u64,
    /// More than one only for a fork, which copies what several ranks have saved.
    pub world_size: usize,
    /// Without their tensors.
    pub components: BTreeMap<String, manifest::Component>,
    pub names: Vec<Name>,
    pub blobs: Vec<Blob>,
    /// Each after the path of its component.
    pub metrics: Vec<(String, Metrics)>,
    /// What [`Source::Copied`] points into.
    pub snapshot: Option<Snapshot>,
    /// Until the snapshot is taken.
    pub prepared: Option<Prepared>,
    /// Last, so that it outlives the blobs.
    pub loan: Option<Loan>,
}

/// One name of a blob. A tied tensor has several.
pub struct Name {
    pub component: String,
    pub tensor: String,
    pub role: Role,
    pub placement: Placement,
    pub blob: usize,
}

/// One tensor's bytes, which are stored once whatever names they have.
pub struct Blob {
    /// The index of the name that it is stored under.
    pub name: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub size: usize,
    /// The strictest among its names.
    pub role: Role,
    pub source: Source,
}

/// Where a blob's bytes are.
pub enum Source {
    Live(Tensor),
    /// The tensor at this index in the snapshot.
    Copied(usize),
    /// Read from elsewhere when its turn comes.
    Lazy(Loader),
}

pub type Loader = Box<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// Lets a chunk's consumer stop early through a function that stops only for errors.
enum Stop {
    Early,
    Failed(Error),
}

impl From<rekindle_device::Error> for Stop {
    fn from(error: rekindle_device::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl Capture {
    /// Copies no tensor. Call it on the thread that queued the GPU's work.
    pub fn of(state: &(impl Stateful + ?Sized)) -> Result<Self> {
        let live = Live::of(state)?;
        rekindle_device::synchronize(live.tensors())?;
        Self::list(live)
    }

    /// Comes before handing live tensors to a thread that may outlast the call.
    pub fn lent_by(mut self, lender: &Lender) -> Self {
        let tensors = self.blobs.iter().filter_map(|blob| match &blob.source {
            Source::Live(tensor) => Some(tensor),
            Source::Copied(_) | Source::Lazy(_) => None,
        });
        self.loan = Some(lender.lend(tensors));
        self
    }

    pub(super) fn list(live: Live) -> Result<Self> {
        live.check_usable()?;
        if live.components.is_empty() {
            return Err(Error::invalid("the state is empty; build the model before saving it"));
        }
        let mut capture = Self { step: live.step.unwrap_or(0), world_size: 1, ..Self::default() };
        capture.metrics = live.metrics;
        let mut blob_of_view = HashMap::new();
        for (component, content) in live.components {
            for (name, live) in content.tensors {
                let placement = live.placement();
                let view = (rekindle_device::identity(&live.tensor), placement);
                let blob = *blob_of_view.entry(view).or_insert(capture.blobs.len());
                if blob == capture.blobs.len() {
                    capture.add_blob(live.tensor, live.role);
                }
                capture.blobs[blob].role = capture.blobs[blob].role.min(live.role);
                let component = component.clone();
                let role = live.role;
                capture.names.push(Name { component, tensor: name, role, placement, blob });
            }
            let inputs = content.inputs.map(|inputs| inputs.record()).transpose()?;
            let described = manifest::Component {
                inputs: inputs.unwrap_or_default(),
                kind: content.kind,
                settings: content.settings,
                value: content.value.map(|value| value.json),
                private_value: content.is_private,
                tensors: BTreeMap::new(),
            };
            capture.components.insert(component, described);
        }
        Ok(capture)
    }

    /// It is stored under the name that is added next.
    fn add_blob(&mut self, tensor: Tensor, role: Role) {
        self.blobs.push(Blob {
            name: self.names.len(),
            dtype: tensor.dtype(),
            shape: tensor.dims().to_vec(),
            size: rekindle_device::size(&tensor),
            role,
            source: Source::Live(tensor),
        });
    }

    /// Passes on a blob's bytes, a chunk at a time, with the chunk's hash.
    pub fn chunks(
        &self,
        blob: &Blob,
        scratch: &mut Vec<u8>,
        mut consume: impl FnMut(&[u8], Hash) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut consume = |chunk: &[u8]| match consume(chunk, Hash::of(chunk)) {
            Ok(ControlFlow::Continue(())) => Ok(()),
            Ok(ControlFlow::Break(())) => Err(Stop::Early),
            Err(error) => Err(Stop::Failed(error)),
        };
        let ended = match &blob.source {
            Source::Live(tensor) => for_each_chunk(tensor, CHUNK_SIZE, scratch, consume),
            Source::Lazy(load) => for_each_chunk(&load()?, CHUNK_SIZE, scratch, consume),
            Source::Copied(index) => {
                let snapshot = self.snapshot.as_ref().expect("a copied blob has a snapshot");
                snapshot.bytes(*index).chunks(CHUNK_SIZE).try_for_each(&mut consume)
            }
        };
        match ended {
            Ok(()) | Err(Stop::Early) => Ok(()),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    /// The hash of each of a blob's chunks.
    pub fn hashes(&self, blob: &Blob, scratch: &mut Vec<u8>) -> Result<Vec<Hash>> {
        let mut hashes = Vec::new();
        self.chunks(blob, scratch, |_, hash| {
            hashes.push(hash);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(hashes)
    }

    /// Whether writing a blob takes memory for the whole of it.
    pub fn is_lazy(&self) -> bool {
        self.blobs.iter().any(|blob| matches!(blob.source, Source::Lazy(_)))
    }

    /// Reads every blob, and fails as a save by a single process would, but writes nothing.
    pub fn check_savable(&self, allow_non_finite: bool) -> Result<()> {
        self.require_whole_tensors()?;
        let mut scratch = Vec::new();
        for blob in &self.blobs {
            self.chunks(blob, &mut scratch, |chunk, _| {
                if !allow_non_finite {
                    self.require_finite(blob, chunk)?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(())
    }

    /// A process that is alone cannot save a slice of a tensor.
    pub fn require_whole_tensors(&self) -> Result<()> {
        for Name { component, tensor, placement, blob, .. } in &self.names {
            let shape = &self.blobs[*blob].shape;
            if placement.whole_dims(shape) != *shape {
                return Err(Error::invalid(format_args!(
                    "`{component}:{tensor}` is one rank's slice, and no rank has the rest; start the \
                     run with `resume_with_ranks`, on all its ranks"
                )));
            }
        }
        Ok(())
    }

    pub fn require_finite(&self, blob: &Blob, chunk: &[u8]) -> Result<()> {
        if blob.role != Role::Trainable || rekindle_device::all_finite(blob.dtype, chunk) {
            return Ok(());
        }
        let Name { component, tensor, .. } = &self.names[blob.name];
        let message = format_args!(
            "step {} was not saved: `{component}:{tensor}` holds a NaN or an infinity; if training \
             has diverged, go on from an earlier checkpoint; if it is meant to, as in a mask, declare \
             it a buffer, or pass `allow_non_finite` (`--allow-non-finite`)",
            self.step
        );
        Err(Error::new(ErrorKind::NonFinite, message))
    }
}
