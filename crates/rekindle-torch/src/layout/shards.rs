//! Weights in several files, with an index.

use std::collections::BTreeMap;

use rekindle_checkpoint::{Result, raw::Folder};
use rekindle_weights::ShardIndex;

use super::{Layout, corrupt, read_text};
use crate::{
    archive::{self, Content},
    error::full_list,
    file::File,
    item::Item,
};

/// Reads the tensors that an index lists. Returns them, and the names of the shards.
pub fn read(folder: &Folder, file: &File) -> Result<(Layout, Vec<String>)> {
    let index = ShardIndex::parse(&read_text(file)?, file).map_err(corrupt)?;
    let mut entries = Vec::new();
    let mut has_checksums = true;
    let mut left_out = Vec::new();
    for (shard, names) in index.shards() {
        let content = archive::read(&File::open(folder, shard)?)?;
        has_checksums &= content.has_checksums;

        let mut tensors: BTreeMap<_, _> = content.root.entries().iter().cloned().collect();
        for name in names {
            let Some(entry) = tensors.remove_entry(name.as_str()) else {
                let problem = format_args!("puts {name:?} in {shard:?}, which lacks it");
                return Err(file.corrupt(problem));
            };
            entries.push(entry);
        }
        if !tensors.is_empty() {
            let names = full_list(tensors.keys());
            left_out.push(format!("{names} in {shard:?}: the index does not list them there"));
        }
    }
    let content = Content { root: Item::Dict(entries), has_checksums };
    Ok((Layout { left_out, ..content.into() }, index.shards().keys().cloned().collect()))
}
