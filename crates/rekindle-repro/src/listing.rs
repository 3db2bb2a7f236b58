use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use indexmap::IndexMap;
use serde::Serialize;

use crate::event::{Argument, Launch, Tensor};

/// Bounds the memory for a trace whose launches all differ.
const MAX_GROUPS: usize = 10_000;

/// The launches of a trace, from [`Trace::list`](crate::Trace::list).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Listing {
    /// How many there are.
    pub launches: u64,
    /// In the order of their first launches.
    pub kernels: Vec<Kernel>,
    /// What could not be read or listed.
    pub warnings: Vec<String>,
}

/// The launches of the kernels of one name.
///
/// Arguments are flattened and shown as text: a tensor `x` has `x.shape`, `x.stride` and so on. The
/// grid and the launch options count too, but addresses and contents do not.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Kernel {
    /// Its name.
    pub name: String,
    /// The arguments that all its launches have alike.
    pub common: BTreeMap<String, String>,
    /// The names of the others.
    pub varying: Vec<String>,
    /// In the order of their first launches.
    pub groups: Vec<Group>,
}

/// Launches that have the same arguments.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// Their indices.
    pub indices: Vec<RangeInclusive<u64>>,
    /// What they have for the arguments that [vary](Kernel::varying).
    pub arguments: BTreeMap<String, String>,
}

/// Names and values, in one allocation.
type Flat = String;

#[derive(Default)]
pub struct Grouper {
    kernels: IndexMap<String, IndexMap<Flat, Vec<RangeInclusive<u64>>>>,
    groups: usize,
    left_out: u64,
}

impl Grouper {
    pub fn add(&mut self, index: u64, launch: &Launch) {
        let flat = flatten(launch);
        let is_full = self.groups == MAX_GROUPS;
        match self.kernels.get_mut(&launch.name).and_then(|groups| groups.get_mut(&flat)) {
            Some(ranges) => match ranges.last_mut().filter(|last| last.end() + 1 == index) {
                Some(last) => *last = *last.start()..=index,
                None => ranges.push(index..=index),
            },
            None if is_full => self.left_out += 1,
            None => {
                self.groups += 1;
                self.kernels
                    .entry(launch.name.clone())
                    .or_default()
                    .entry(flat)
                    .or_default()
                    .push(index..=index);
            }
        }
    }

    pub fn finish(self, launches: u64, mut warnings: Vec<String>) -> Listing {
        if self.left_out > 0 {
            warnings.push(format!(
                "the list ends at {MAX_GROUPS} groups, and leaves out {} launches",
                self.left_out
            ));
        }
        let kernels = self.kernels.into_iter().map(|(name, groups)| Kernel::new(name, groups));
        Listing { launches, kernels: kernels.collect(), warnings }
    }
}

impl Kernel {
    fn new(name: String, groups: IndexMap<Flat, Vec<RangeInclusive<u64>>>) -> Self {
        let mut common = groups.keys().next().map(unflatten).unwrap_or_default();
        let mut names = BTreeSet::new();
        for own in groups.keys().map(unflatten) {
            common.retain(|name, value| own.get(name) == Some(value));
            names.extend(own.into_keys());
        }
        let groups = groups.into_iter().map(|(flat, indices)| {
            let mut arguments = unflatten(&flat);
            arguments.retain(|name, _| !common.contains_key(name));
            Group { indices, arguments }
        });
        let varying = names.into_iter().filter(|name| !common.contains_key(name)).collect();
        Self { name, groups: groups.collect(), varying, common }
    }
}

fn flatten(launch: &Launch) -> Flat {
    let mut flat = vec![("grid".to_owned(), launch.grid.to_string())];
    flat.extend(
        launch.compilation_metadata.options().map(|(name, value)| (name.into(), value.to_string())),
    );
    for (name, argument) in launch.arguments() {
        let fields = match argument {
            Ok(Argument::Tensor(tensor)) => tensor_fields(tensor).into(),
            Ok(Argument::Descriptor(descriptor)) => {
                let block = (".block_shape", format!("{:?}", descriptor.block_shape));
                tensor_fields(descriptor.base).into_iter().chain([block]).collect()
            }
            Ok(Argument::Other(other)) => {
                vec![(
                    "",
                    other
                        .value
                        .map(|value| value.get().into())
                        .or(other.repr)
                        .unwrap_or(other.kind),
                )]
            }
            Err(_) => vec![("", "unreadable".into())],
        };
        flat.extend(fields.into_iter().map(|(field, value)| (format!("{name}{field}"), value)));
    }
    serde_json::to_string(&flat).unwrap_or_default()
}

fn unflatten(flat: &Flat) -> BTreeMap<String, String> {
    BTreeMap::from_iter(serde_json::from_str::<Vec<_>>(flat).unwrap_or_default())
}

fn tensor_fields(tensor: Tensor) -> [(&'static str, String); 5] {
    [
        (".dtype", tensor.dtype),
        (".device", tensor.device.unwrap_or_default()),
        (".shape", format!("{:?}", tensor.shape)),
        (".stride", format!("{:?}", tensor.stride.unwrap_or_default())),
        (".offset", tensor.storage_offset.to_string()),
    ]
}
