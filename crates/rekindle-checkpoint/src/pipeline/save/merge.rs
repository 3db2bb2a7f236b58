//! Joins the parts of all ranks, unless they do not make one state.

use std::{collections::BTreeMap, fmt, ops::Range};

use rekindle_state::{Placement, raw::Cut};

use super::part::{Part, RankTensor};
use crate::{
    Error, ErrorKind, Result,
    format::{
        manifest::{Component, File, Tensor},
        private,
    },
};

/// The part of a manifest that says what is stored, and where.
pub struct Contents {
    pub world_size: usize,
    pub files: BTreeMap<String, File>,
    pub components: BTreeMap<String, Component>,
}

/// One rank's replica or slice of a tensor.
struct Holder {
    rank: usize,
    held: RankTensor,
}

/// `parts` are in the order of the ranks, and there is at least one.
pub fn merge(parts: Vec<Part>) -> Result<Contents> {
    for (rank, part) in parts.iter().enumerate().skip(1) {
        compare_components(&parts[0], part, rank)?;
    }
    let part_count = parts.len();
    let world_size = parts.iter().map(|part| part.ranks).sum();
    let mut files = BTreeMap::new();
    let mut components = parts[0].components.clone();
    let mut shared: BTreeMap<_, Vec<Holder>> = BTreeMap::new();
    for (rank, part) in parts.into_iter().enumerate() {
        files.extend(part.files);
        for (name, own) in part.components {
            if own.private_value && own.value.is_some() {
                components.entry(private::name(&name, rank)).or_default().value = own.value;
            }
        }
        for held in part.tensors {
            if held.placement == Placement::Private {
                let component = components.entry(private::name(&held.component, rank)).or_default();
                component.tensors.insert(held.name, Tensor { private: rank == 0, ..held.tensor });
            } else {
                let name = (held.component.clone(), held.name.clone());
                shared.entry(name).or_default().push(Holder { rank, held });
            }
        }
    }
    for ((component, name), holders) in shared {
        let tensor = join(&format!("`{component}:{name}`"), part_count, holders)?;
        components.entry(component).or_default().tensors.insert(name, tensor);
    }
    if world_size == 1 {
        private::unmark(&mut components);
    }
    Ok(Contents { world_size, files, components })
}

fn compare_components(first: &Part, other: &Part, rank: usize) -> Result<()> {
    for name in first.components.keys().chain(other.components.keys()) {
        let (Some(a), Some(b)) = (first.components.get(name), other.components.get(name)) else {
            return Err(unlike(format_args!(
                "only one of rank 0 and rank {rank} has the component `{name}`"
            )));
        };
        if a.kind != b.kind || a.settings != b.settings || a.private_value != b.private_value {
            return Err(unlike(format_args!(
                "the settings of `{name}` differ between rank 0 and rank {rank}"
            )));
        }
        if !a.private_value && a.value != b.value {
            return Err(drifted(format_args!("the value of `{name}`"), rank));
        }
    }
    Ok(())
}

/// Makes one tensor of its replicas or its slices.
fn join(name: &str, ranks: usize, holders: Vec<Holder>) -> Result<Tensor> {
    let first = &holders[0];
    let lacks_it = |rank: &usize| holders.get(*rank).is_none_or(|holder| holder.rank != *rank);
    if let Some(rank) = (0..ranks).find(lacks_it) {
        let holder = first.rank;
        return Err(unlike(format_args!("rank {holder} shares {name}, and rank {rank} does not")));
    }
    if let Some(odd) = holders.iter().find(|holder| !holder.is_laid_out_like(first)) {
        return Err(unlike(format_args!(
            "{name} differs in dtype, shape or placement between rank 0 and rank {}",
            odd.rank
        )));
    }
    match first.sliced_dim() {
        Some(dim) => join_slices(name, dim, holders),
        None => join_replicas(name, holders),
    }
}

fn join_replicas(name: &str, holders: Vec<Holder>) -> Result<Tensor> {
    let content = holders[0].held.content;
    if let Some(odd) = holders.iter().find(|holder| holder.held.content != content) {
        return Err(drifted(name, odd.rank));
    }
    let mut replicas = holders.into_iter().map(|holder| holder.held.tensor);
    let written = replicas.find(|tensor| !tensor.slices.is_empty());
    written.ok_or_else(|| {
        unlike(format_args!("the ranks tie {name} or another tensor in different ways"))
    })
}

fn join_slices(name: &str, dim: usize, mut holders: Vec<Holder>) -> Result<Tensor> {
    let shape = holders[0].whole_shape();
    let template = holders[0].held.tensor.clone();
    holders.retain(|holder| !holder.range().is_empty());
    holders.sort_by_key(|holder| holder.range().start);
    if let Some(problem) = gap_or_overlap(&holders, shape[dim]) {
        return Err(Error::invalid(format_args!(
            "nothing was committed: along dimension {dim} of {name}, {problem}; the slices have to \
             cover it exactly once"
        )));
    }
    let slices = Vec::from_iter(holders.into_iter().flat_map(|holder| holder.held.tensor.slices));
    let dim = if slices.len() > 1 { dim } else { 0 };
    Ok(Tensor { shape, dim, slices, ..template })
}

/// `holders` are sorted by where their slices start.
fn gap_or_overlap(holders: &[Holder], total: usize) -> Option<String> {
    let mut covered = 0;
    let mut previous_rank = 0;
    for holder in holders {
        let range = holder.range();
        if range.start > covered {
            return Some(format!("no rank has {:?}", covered..range.start));
        }
        if range.start < covered {
            let both = range.start..covered.min(range.end);
            return Some(format!(
                "rank {previous_rank} and rank {} both have {both:?}",
                holder.rank
            ));
        }
        covered = range.end;
        previous_rank = holder.rank;
    }
    (covered < total).then(|| format!("no rank has {:?}", covered..total))
}

impl Holder {
    fn cut(&self) -> Option<Cut> {
        Cut::of(self.held.placement, &self.held.tensor.shape)
    }

    fn sliced_dim(&self) -> Option<usize> {
        self.cut().map(|cut| cut.dim)
    }

    fn range(&self) -> Range<usize> {
        self.cut().map_or(0..0, |cut| cut.range)
    }

    fn whole_shape(&self) -> Vec<usize> {
        self.held.placement.whole_dims(&self.held.tensor.shape)
    }

    fn is_laid_out_like(&self, other: &Self) -> bool {
        self.held.tensor.dtype == other.held.tensor.dtype
            && self.whole_shape() == other.whole_shape()
            && self.sliced_dim() == other.sliced_dim()
    }
}

fn unlike(problem: fmt::Arguments) -> Error {
    let message =
        format_args!("nothing was committed: {problem}; every rank has to describe the same state");
    Error::new(ErrorKind::Drifted, message)
}

fn drifted(what: impl fmt::Display, rank: usize) -> Error {
    let message = format_args!(
        "nothing was committed: {what} differs between rank 0 and rank {rank}; resume from the last \
         checkpoint, or if each rank is meant to have its own, declare it private"
    );
    Error::new(ErrorKind::Drifted, message)
}
