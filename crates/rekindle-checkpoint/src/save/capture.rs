//! A state as a save sees it: a description, and each distinct tensor's bytes.

use std::{
    collections::{BTreeMap, HashMap},
    ops::{ControlFlow, Range},
};

use candle_core::{DType, Tensor};
use memmap2::MmapMut;
use rekindle_state::{
    Placement, Role, Stateful,
    raw::{Cut, Live, canonical, memory, whole_dims},
};

use super::finite::all_finite;
use crate::{
    Error, ErrorKind, Result,
    format::{
        Hash, Manifest,
        manifest::{self, CHUNK_SIZE},
    },
};

#[derive(Default)]
pub struct Capture {
    pub step: u64,
    /// More than one only for a fork, which copies what several ranks have saved.
    pub world_size: usize,
    /// Without their tensors.
    pub components: BTreeMap<String, manifest::Component>,
    pub names: Vec<Name>,
    pub blobs: Vec<Blob>,
    /// What [`Source::Copied`] points into.
    pub snapshot: Option<MmapMut>,
}

/// One name of a blob. A tied tensor has several.
pub struct Name {
    pub component: String,
    pub tensor: String,
    pub role: Role,
    pub placement: Placement,
    pub blob: usize,
}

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

pub enum Source {
    Live(Tensor),
    Copied(Range<usize>),
    /// Read from elsewhere when its turn comes.
    Lazy(Loader),
}

pub type Loader = Box<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// Lets a chunk's consumer stop early through a function that stops only for errors.
enum Stop {
    Early,
    Failed(Error),
}

impl From<rekindle_state::Error> for Stop {
    fn from(error: rekindle_state::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl Capture {
    /// Copies no tensor. Call it on the thread that queued the GPU's work.
    pub fn of(state: &(impl Stateful + ?Sized)) -> Result<Self> {
        let live = Live::of(state)?;
        live.check_usable()?;
        if live.components.is_empty() {
            return Err(Error::invalid("the state is empty; build the model before saving it"));
        }
        memory::synchronize(live.tensors())?;
        let (mut components, mut names, mut blobs) =
            (BTreeMap::new(), Vec::new(), Vec::<Blob>::new());
        let mut known = HashMap::new();
        for (component, content) in live.components {
            for (name, live) in content.tensors {
                let (placement, tensor, role) = (live.placement(), live.tensor, live.role);
                let blob =
                    *known.entry((memory::identity(&tensor), placement)).or_insert_with(|| {
                        let (dtype, shape, size) =
                            (tensor.dtype(), tensor.dims().to_vec(), memory::size(&tensor));
                        blobs.push(Blob {
                            name: names.len(),
                            dtype,
                            shape,
                            size,
                            role,
                            source: Source::Live(tensor),
                        });
                        blobs.len() - 1
                    });
                blobs[blob].role = blobs[blob].role.min(role);
                names.push(Name {
                    component: component.clone(),
                    tensor: name,
                    role,
                    placement,
                    blob,
                });
            }
            let (kind, settings, value) =
                (content.kind, content.settings, content.value.map(|v| v.json));
            components.insert(
                component,
                manifest::Component {
                    kind,
                    settings,
                    value,
                    private_value: content.is_private,
                    ..Default::default()
                },
            );
        }
        Ok(Self {
            step: live.step.unwrap_or(0),
            world_size: 1,
            components,
            names,
            blobs,
            snapshot: None,
        })
    }

    /// Passes on a blob's bytes, a chunk at a time, with the chunk's hash.
    pub fn chunks(
        &self,
        blob: &Blob,
        scratch: &mut Vec<u8>,
        mut consume: impl FnMut(&[u8], Hash) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut consume = |chunk: &[u8]| match consume(chunk, Hash::of(chunk)) {
            Ok(flow) => flow.continue_value().ok_or(Stop::Early),
            Err(error) => Err(Stop::Failed(error)),
        };
        let ended = match &blob.source {
            Source::Live(tensor) => memory::for_each_chunk(tensor, CHUNK_SIZE, scratch, consume),
            Source::Lazy(load) => memory::for_each_chunk(&load()?, CHUNK_SIZE, scratch, consume),
            Source::Copied(range) => {
                let snapshot = self.snapshot.as_deref().unwrap_or_default();
                snapshot[range.clone()].chunks(CHUNK_SIZE).try_for_each(&mut consume)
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

    pub fn require_finite(&self, blob: &Blob, chunk: &[u8]) -> Result<()> {
        if blob.role != Role::Trainable || all_finite(blob.dtype, chunk) {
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

    /// Whether `manifest` holds exactly this.
    pub fn is_stored_in(&self, manifest: &Manifest) -> Result<bool> {
        let describe = |(name, c): (&String, &manifest::Component)| {
            (name.clone(), c.kind.clone(), c.settings.clone(), c.value.clone().map(canonical))
        };
        if self.step != manifest.step
            || self.names.len() != manifest.tensors().count()
            || !self.components.iter().map(describe).eq(manifest.components.iter().map(describe))
        {
            return Ok(false);
        }
        let mut scratch = Vec::new();
        for name in &self.names {
            let stored = manifest.tensor(&name.component, &name.tensor);
            if !stored.map_or(Ok(false), |stored| self.is_part_of(name, stored, &mut scratch))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// It may be false for equal bytes that were sliced in another way.
    fn is_part_of(
        &self,
        name: &Name,
        stored: &manifest::Tensor,
        scratch: &mut Vec<u8>,
    ) -> Result<bool> {
        let blob = &self.blobs[name.blob];
        if (blob.dtype, &whole_dims(name.placement, &blob.shape)) != (stored.dtype, &stored.shape) {
            return Ok(false);
        }
        let start =
            match Cut::of(name.placement, &blob.shape).filter(|_| blob.shape != stored.shape) {
                Some(cut) if cut.dim == stored.dim => {
                    stored.bytes_per_index().map(|step| step * cut.range.start)
                }
                Some(_) => None,
                None => Some(0),
            };
        let hashes = self.hashes(blob, scratch)?;
        let is_same =
            |(at, slice): (usize, &manifest::Slice)| Some(at) == start && slice.chunks == hashes;
        Ok(blob.size == 0
            || stored.placed_slices().filter(|(_, s)| s.size == blob.size).any(is_same))
    }
}
