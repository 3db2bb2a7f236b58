//! Reads a pickle as data. Nothing that it names is imported or called: a few of PyTorch's
//! constructors are understood, and any other call gives an opaque object.

mod machine;
mod numpy;
mod torch;

use std::{collections::HashMap, sync::Arc};

use machine::Machine;

use crate::{
    file::Storage,
    item::{Item, Text},
};

/// A checkpoint of 50,000 tensors takes about 6 MB, and a million values.
pub const MAX_SIZE: u64 = 64 << 20;
const MAX_VALUES: usize = 4_000_000;
const MAX_DEPTH: usize = 64;

/// A tensor's storage, by its key in the pickle.
pub type Storages = HashMap<String, Arc<Storage>>;

/// What is wrong with a pickle.
type Result<T> = std::result::Result<T, &'static str>;

/// Containers hold indices, since a pickle may change one after it has been referred to.
#[derive(Debug)]
enum Node {
    Leaf(Item),
    List(Vec<usize>),
    /// Keys and values in turn.
    Dict(Vec<usize>),
    Global(Text),
    /// Up to eight bytes, as a little-endian number.
    Word(u64),
    /// With the name of its class, which tells its dtype.
    Storage(Arc<Storage>, Text),
}

pub fn read(bytes: &[u8], storages: &Storages) -> Result<Item> {
    let (nodes, root) = Machine::new(bytes, storages).run()?;
    unfold(&nodes, root, 0, &mut { MAX_VALUES })
}

/// A value that is referred to twice is copied, so it counts twice.
fn unfold(nodes: &[Node], index: usize, depth: usize, budget: &mut usize) -> Result<Item> {
    *budget = budget.checked_sub(1).ok_or(TOO_MANY)?;
    if depth > MAX_DEPTH {
        return Err("it is nested over 64 levels deep, or holds itself");
    }
    let mut child = |index: &usize| unfold(nodes, *index, depth + 1, budget);
    Ok(match &nodes[index] {
        Node::Leaf(item) => item.clone(),
        Node::List(items) => Item::List(items.iter().map(child).collect::<Result<_>>()?),
        Node::Dict(entries) => {
            let entry = |[key, value]: &[usize; 2]| Ok((child(key)?.key(), child(value)?));
            Item::Dict(entries.as_chunks().0.iter().map(entry).collect::<Result<_>>()?)
        }
        Node::Word(_) => Item::Object("bytes".into()),
        Node::Global(name) | Node::Storage(_, name) => Item::Object(name.clone()),
    })
}

const TOO_MANY: &str = "it holds over 4,000,000 values";

#[cfg(test)]
mod tests;
