//! Joins the parts of all ranks, unless they do not make one state.

use std::{collections::BTreeMap, fmt};

use rekindle_state::{
    Placement,
    raw::{Cut, canonical, whole_dims},
};

use super::part::{Held, Part};
use crate::{
    Error, ErrorKind, Result,
    format::{
        manifest::{Component, Tensor},
        private,
    },
    save::Contents,
};

/// `parts` are in the order of the ranks, and there is at least one.
pub fn merge(parts: Vec<Part>) -> Result<Contents> {
    parts
        .iter()
        .enumerate()
        .try_for_each(|(rank, part)| compare_components(&parts[0], part, rank))?;
    let (ranks, mut files, mut components) =
        (parts.len(), BTreeMap::new(), parts[0].components.clone());
    let mut shared: BTreeMap<_, Vec<(usize, Held)>> = BTreeMap::new();
    for (rank, part) in parts.into_iter().enumerate() {
        files.extend(part.files);
        for (name, own) in
            part.components.into_iter().filter(|(_, c)| c.private_value && c.value.is_some())
        {
            components.entry(private::name(&name, rank)).or_default().value = own.value;
        }
        for held in part.tensors {
            if held.placement == Placement::Private {
                let component = components.entry(private::name(&held.component, rank)).or_default();
                component.tensors.insert(held.name, Tensor { private: rank == 0, ..held.tensor });
            } else {
                shared
                    .entry((held.component.clone(), held.name.clone()))
                    .or_default()
                    .push((rank, held));
            }
        }
    }
    for ((component, name), holders) in shared {
        let tensor = join(&format!("`{component}:{name}`"), ranks, holders)?;
        components.entry(component).or_default().tensors.insert(name, tensor);
    }
    Ok(Contents::new(ranks, files, components))
}

fn compare_components(first: &Part, other: &Part, rank: usize) -> Result<()> {
    for name in first.components.keys().chain(other.components.keys()) {
        let (Some(a), Some(b)) = (first.components.get(name), other.components.get(name)) else {
            return Err(unlike(format_args!(
                "only one of rank 0 and rank {rank} has the component `{name}`"
            )));
        };
        if (&a.kind, &a.settings, a.private_value) != (&b.kind, &b.settings, b.private_value) {
            return Err(unlike(format_args!(
                "the settings of `{name}` differ between rank 0 and rank {rank}"
            )));
        }
        let value = |component: &Component| component.value.clone().map(canonical);
        if !a.private_value && value(a) != value(b) {
            return Err(drifted(format_args!("the value of `{name}`"), rank));
        }
    }
    Ok(())
}

/// Makes one tensor of its replicas or its slices.
fn join(name: &str, ranks: usize, mut holders: Vec<(usize, Held)>) -> Result<Tensor> {
    let (holder, first) = holders[0].clone();
    if let Some(rank) =
        (0..ranks).find(|rank| holders.get(*rank).is_none_or(|(holder, _)| holder != rank))
    {
        return Err(unlike(format_args!("rank {holder} shares {name}, and rank {rank} does not")));
    }
    let cut = |held: &Held| Cut::of(held.placement, &held.tensor.shape);
    let layout = |held: &Held| {
        (
            held.tensor.dtype,
            whole_dims(held.placement, &held.tensor.shape),
            cut(held).map(|cut| cut.dim),
        )
    };
    let (_, shape, dim) = layout(&first);
    if let Some((rank, _)) = holders.iter().find(|(_, held)| layout(held) != layout(&first)) {
        return Err(unlike(format_args!(
            "{name} differs in dtype, shape or placement between rank 0 and rank {rank}"
        )));
    }

    let Some(dim) = dim else {
        if let Some((rank, _)) = holders.iter().find(|(_, held)| held.content != first.content) {
            return Err(drifted(name, *rank));
        }
        let written =
            holders.into_iter().map(|(_, held)| held.tensor).find(|t| !t.slices.is_empty());
        return written.ok_or_else(|| {
            unlike(format_args!("the ranks tie {name} or another tensor in different ways"))
        });
    };
    let range = |held: &Held| cut(held).map_or(0..0, |cut| cut.range);
    holders.retain(|(_, held)| !range(held).is_empty());
    holders.sort_by_key(|(_, held)| range(held).start);
    let misfit = |problem: fmt::Arguments| {
        Error::invalid(format_args!(
            "nothing was committed: along dimension {dim} of {name}, {problem}; the slices have to cover it exactly once"
        ))
    };
    let (mut end, mut previous) = (0, 0);
    for (rank, range) in
        holders.iter().map(|(rank, held)| (*rank, range(held))).chain([(0, shape[dim]..shape[dim])])
    {
        if range.start > end {
            return Err(misfit(format_args!("no rank has {:?}", end..range.start)));
        } else if range.start < end {
            return Err(misfit(format_args!(
                "rank {previous} and rank {rank} both have {:?}",
                range.start..end.min(range.end)
            )));
        }
        (end, previous) = (range.end, rank);
    }
    let slices = Vec::from_iter(holders.into_iter().flat_map(|(_, held)| held.tensor.slices));
    Ok(Tensor { shape, dim: if slices.len() > 1 { dim } else { 0 }, slices, ..first.tensor })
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
