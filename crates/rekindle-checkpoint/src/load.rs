//! From shards to live tensors. Every byte is checked on the way.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    io::{self, Read},
    ops::Range,
    sync::Arc,
};

use candle_core::{Device, Tensor};
use parking_lot::{RwLock, RwLockReadGuard};
use rekindle_state::raw::{Cut, Target, memory};

use crate::{
    Error, ErrorKind, Result,
    band::{Band, Overlap},
    format::{Hash, Id, Manifest, manifest::Slice},
    log::{Entry, survey},
    progress::Meter,
    runs::runs,
    storage::Storage,
    threads,
};

/// The most that one request asks for, so that a slow link still answers within its timeout.
const SPAN_SIZE: u64 = 8 << 20;

/// Enough tensors at once to keep the readers busy.
const BATCH_SIZE: u64 = 64 << 20;

/// A tensor's component, and its name there.
pub type Name<'a> = (&'a str, &'a str);

/// A checkpoint whose manifest has been read and checked.
#[derive(Clone)]
pub struct Stored {
    pub storage: Storage,
    pub entry: Arc<Entry>,
    pub manifest: Arc<Manifest>,
}

/// One hashed range of a shard.
pub struct Chunk<'a> {
    pub file: &'a str,
    pub range: Range<u64>,
    pub hash: Hash,
    pub owner: Name<'a>,
}

/// Where a chunk's bytes go in a live tensor.
struct Route {
    slice: Band,
    /// The chunk's place in its slice.
    range: Range<usize>,
    target: Band,
}

impl Route {
    /// With each source counted from the start of the chunk.
    fn overlaps(&self) -> impl Iterator<Item = Overlap> {
        let start = self.range.start;
        let overlaps = self.slice.overlaps(self.range.clone(), self.target);
        overlaps.map(move |Overlap { from, to }| Overlap {
            from: from.start - start..from.end - start,
            to,
        })
    }
}

/// Lets the owner of live tensors take them back from the threads that fill them.
#[derive(Clone, Default)]
pub struct Gate(Arc<RwLock<bool>>);

/// Once this is dropped, no write is under way and none will follow.
pub struct CloseOnDrop(pub Gate);

impl Gate {
    /// The gate cannot close while the result is held.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let open = Some(self.0.read()).filter(|closed| !**closed);
        open.ok_or_else(|| Error::new(ErrorKind::Unusable, "the restore was cancelled"))
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        *self.0.0.write() = true;
    }
}

impl Stored {
    pub fn open(storage: &Storage, entry: &Arc<Entry>) -> Result<Self> {
        let key = entry.id.manifest_key();
        match Manifest::read(storage, entry.id)? {
            Some((hash, manifest)) if hash == entry.manifest => Ok(Self {
                storage: storage.clone(),
                entry: entry.clone(),
                manifest: manifest.into(),
            }),
            Some(_) => Err(storage.corrupt(&key, "is not the manifest that was committed")),
            None => Err(missing(storage, entry.id, &key, "")),
        }
    }

    /// Checks the size and header of each file that holds one of these tensors.
    pub fn check_files<'a>(&self, tensors: impl Iterator<Item = Name<'a>>) -> Result<()> {
        self.check_files_of(tensors.map(|name| (name, None)))
    }

    /// Likewise, for parts of tensors.
    pub fn check_files_of<'a>(
        &self,
        parts: impl Iterator<Item = (Name<'a>, Option<&'a Cut>)>,
    ) -> Result<()> {
        let slices = parts.flat_map(|(name, cut)| self.slices(name, cut));
        let files: BTreeSet<&str> = slices.map(|(slice, ..)| &*slice.file).collect();
        let check = |key: &&str, scratch: &mut Vec<u8>| self.check_file(key, scratch);
        threads::map(self.storage.profile().readers, &Vec::from_iter(files), check).map(drop)
    }

    /// Leaves the header in `header`.
    pub fn check_file(&self, key: &str, header: &mut Vec<u8>) -> Result<()> {
        let file = &self.manifest.files[key];
        let holds = || {
            let owner =
                self.manifest.tensors().find(|(.., t)| t.slices.iter().any(|s| s.file == key));
            owner.map_or(String::new(), |(component, name, _)| {
                format!(" (it holds `{component}:{name}`)")
            })
        };
        match self.storage.size(key)? {
            None => return Err(missing(&self.storage, self.entry.id, key, holds())),
            Some(size) if size != file.size => {
                let problem =
                    format_args!("has {size} bytes, but was saved with {}{}", file.size, holds());
                return Err(self.storage.corrupt(key, problem));
            }
            Some(_) => {}
        }
        header.resize(file.header_size as usize, 0);
        let read = self
            .storage
            .backend
            .read(key, 0..file.header_size)
            .and_then(|mut r| r.read_exact(header));
        read.map_err(|error| self.unreadable(key, &error))?;
        if Hash::of(header) != file.header {
            return Err(self.storage.corrupt(key, format_args!("has a damaged header{}", holds())));
        }
        Ok(())
    }

    /// The chunks of one tensor, in order.
    pub fn chunks<'a>(&'a self, name: Name<'a>) -> impl Iterator<Item = Chunk<'a>> {
        self.routes(name, None).map(|(chunk, _)| chunk)
    }

    /// The slices that may hold some of a part of a tensor, each with its band and the part's.
    fn slices<'s>(
        &'s self,
        (component, name): Name,
        cut: Option<&Cut>,
    ) -> Vec<(&'s Slice, Band, Band)> {
        let Some(tensor) = self.manifest.tensor(component, name) else { return Vec::new() };
        let size = tensor.size() as usize;
        let target = Band::live(tensor, size, cut);
        let place = |(before, slice): (_, &'s Slice)| {
            (slice, Band::stored(tensor, size, before, slice.size), target)
        };
        let slices = tensor.placed_slices().map(place);
        slices.filter(|(_, band, _)| cut.is_none() || band.may_meet(target)).collect()
    }

    /// The chunks that hold some of a part of a tensor.
    fn routes<'a>(
        &'a self,
        owner: Name<'a>,
        cut: Option<&Cut>,
    ) -> impl Iterator<Item = (Chunk<'a>, Route)> + use<'a> {
        let chunk_size = self.manifest.chunk_size;
        let routes = self.slices(owner, cut).into_iter().flat_map(move |(slice, band, target)| {
            slice.chunks.iter().zip((0..).step_by(chunk_size)).map(move |(&hash, start)| {
                let end = slice.size.min(start + chunk_size);
                let range = slice.offset + start as u64..slice.offset + end as u64;
                (
                    Chunk { file: &slice.file, range, hash, owner },
                    Route { slice: band, range: start..end, target },
                )
            })
        });
        routes.filter(|(_, route)| route.overlaps().next().is_some())
    }

    pub fn size_of(&self, names: &[Name]) -> u64 {
        let tensors =
            names.iter().filter_map(|(component, name)| self.manifest.tensor(component, name));
        tensors.map(|tensor| tensor.size()).sum()
    }

    /// Groups tensors so that [`load`](Self::load) takes little memory.
    pub fn batches<'a, 'n>(&self, names: &'a [Name<'n>]) -> Vec<&'a [Name<'n>]> {
        runs(names, BATCH_SIZE, |name| self.size_of(&[*name]))
    }

    /// Makes new tensors of stored ones, whose files have been checked.
    pub fn load(&self, names: &[Name], device: &Device, meter: &Meter) -> Result<Vec<Tensor>> {
        let target = |&(component, name): &Name| {
            let stored = &self.manifest.components[component].tensors[name];
            let tensor = memory::allocate(stored.dtype, &stored.shape, device)?;
            Ok(Target { component: component.into(), name: name.into(), tensor, cut: None })
        };
        let targets = names.iter().map(target).collect::<Result<Vec<_>>>()?;
        memory::synchronize(targets.iter().map(|target| &target.tensor))?;
        self.fill(&targets, &Gate::default(), meter)?;
        Ok(targets.into_iter().map(|target| target.tensor).collect())
    }

    /// Streams the stored tensors into the live ones, for as long as `gate` is open.
    pub fn fill(&self, targets: &[Target], gate: &Gate, meter: &Meter) -> Result<()> {
        let chunks = targets.iter().flat_map(|target| {
            let routes = self.routes((&target.component, &target.name), target.cut.as_ref());
            routes.map(|(chunk, route)| (chunk, (route, &target.tensor)))
        });
        self.read(chunks.collect(), meter, |chunk, (route, tensor), reader, scratch| {
            let _open = gate.enter()?;
            if let Some(Overlap { to, .. }) =
                route.overlaps().next().filter(|o| o.from.len() == chunk.size())
            {
                let receive = |out: &mut [u8]| self.receive(chunk, reader, out);
                return memory::fill(tensor, to..to + chunk.size(), scratch, receive);
            }
            scratch.resize(chunk.size(), 0);
            self.receive(chunk, reader, scratch)?;
            let write = |Overlap { from, to }| memory::write(tensor, to, &scratch[from]);
            Ok(route.overlaps().try_for_each(write)?)
        })
    }

    /// Fetches chunks in few requests, on several threads. `take` has to read each chunk's bytes.
    pub fn read<T: Sync>(
        &self,
        mut chunks: Vec<(Chunk<'_>, T)>,
        meter: &Meter,
        take: impl Fn(&Chunk<'_>, &T, &mut dyn Read, &mut Vec<u8>) -> Result<()> + Sync,
    ) -> Result<()> {
        chunks.sort_by_key(|(chunk, _)| (chunk.file, chunk.range.start));
        let done =
            threads::map(self.storage.profile().readers, &spans(&chunks), |span, scratch| {
                let (first, last) = (&span[0].0, &span[span.len() - 1].0);
                let reader =
                    self.storage.backend.read(first.file, first.range.start..last.range.end);
                let mut reader = reader.map_err(|error| self.unreadable(first.file, &error))?;
                span.iter()
                    .try_for_each(|(chunk, purpose)| take(chunk, purpose, &mut reader, scratch))?;
                meter.advance(last.range.end - first.range.start);
                Ok(())
            });
        done.map(drop)
    }

    /// Reads a chunk into `out`, and checks it.
    pub fn receive(&self, chunk: &Chunk<'_>, reader: &mut dyn Read, out: &mut [u8]) -> Result<()> {
        let hash =
            Hash::of_read(reader, out).map_err(|error| self.unreadable(chunk.file, &error))?;
        if hash == chunk.hash { Ok(()) } else { Err(self.damaged(chunk)) }
    }

    pub fn damaged(&self, chunk: &Chunk<'_>) -> Error {
        let Chunk { range, owner: (component, name), .. } = chunk;
        let problem = format_args!(
            "is damaged: bytes {range:?}, in `{component}:{name}`, fail their checksum"
        );
        self.storage.corrupt(chunk.file, problem)
    }

    pub fn unreadable(&self, key: &str, error: &io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::NotFound => missing(&self.storage, self.entry.id, key, ""),
            io::ErrorKind::UnexpectedEof => {
                self.storage.corrupt(key, "is shorter than it was saved")
            }
            _ => self.storage.failed("read", key, error),
        }
    }
}

impl Chunk<'_> {
    pub fn size(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

/// Groups sorted chunks into runs that one request can fetch.
fn spans<'a, 'c, T>(chunks: &'a [(Chunk<'c>, T)]) -> Vec<&'a [(Chunk<'c>, T)]> {
    let is_adjacent = |(previous, _): &(Chunk, T), (next, _): &(Chunk, T)| {
        previous.file == next.file && previous.range.end == next.range.start
    };
    // Files take turns, so that threads seldom want the lock of the same tensor.
    let mut turns: BTreeMap<&str, usize> = BTreeMap::new();
    let mut spans: Vec<_> = chunks
        .chunk_by(is_adjacent)
        .flat_map(|run| runs(run, SPAN_SIZE, |(chunk, _)| chunk.size() as u64))
        .map(|span| (*turns.entry(span[0].0.file).and_modify(|turn| *turn += 1).or_default(), span))
        .collect();
    spans.sort_by_key(|(turn, _)| *turn);
    spans.into_iter().map(|(_, span)| span).collect()
}

/// A missing object is damage only if its checkpoint is still retained.
fn missing(storage: &Storage, id: Id, key: &str, detail: impl fmt::Display) -> Error {
    match survey::history(storage) {
        Ok(history) if history.find(id).is_none() => expired(id),
        Err(error) if error.kind() == ErrorKind::Unavailable => error,
        _ => storage.corrupt(key, format_args!("is missing{detail}")),
    }
}

pub fn expired(id: Id) -> Error {
    let message = format_args!(
        "checkpoint {id} has been dropped from the store; take a newer one, and pin it if you need it for long"
    );
    Error::new(ErrorKind::Expired, message)
}
