//! The pickle opcodes of protocols 2 to 5.

use std::collections::HashMap;

use super::{MAX_VALUES, Node, Result, Storages, TOO_MANY, numpy, torch};
use crate::item::Item;

const CUT: &str = "it ends too early";
const UNBALANCED: &str = "it uses a value that it has not given";
const MAX_NAME: usize = 1024;

pub struct Machine<'a> {
    input: &'a [u8],
    storages: &'a Storages,
    nodes: Vec<Node>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u64, usize>,
}

impl<'a> Machine<'a> {
    pub fn new(input: &'a [u8], storages: &'a Storages) -> Self {
        let (nodes, stack, marks, memo) = Default::default();
        Self { input, storages, nodes, stack, marks, memo }
    }

    /// Returns all values, and the index of the result.
    pub fn run(mut self) -> Result<(Vec<Node>, usize)> {
        loop {
            match self.take(1)?[0] {
                b'.' => return self.pop().map(|root| (self.nodes, root)),
                opcode => self.execute(opcode)?,
            }
            let sizes = [self.nodes.len(), self.stack.len(), self.marks.len(), self.memo.len()];
            if sizes.iter().any(|size| *size > MAX_VALUES) {
                return Err(TOO_MANY);
            }
        }
    }

    fn execute(&mut self, opcode: u8) -> Result<()> {
        let node = match opcode {
            b'N' => Node::Leaf(Item::None),
            0x88 | 0x89 => Node::Leaf(Item::Bool(opcode == 0x88)),
            b'K' => Node::Leaf(Item::Int(self.unsigned(1)? as i64)),
            b'M' => Node::Leaf(Item::Int(self.unsigned(2)? as i64)),
            b'J' => Node::Leaf(integer(self.take(4)?)),
            0x8a => Node::Leaf(integer(self.counted(1)?)),
            0x8b => Node::Leaf(integer(self.counted(4)?)),
            b'G' => Node::Leaf(Item::Float(f64::from_bits(self.unsigned(8)?.swap_bytes()))),
            0x8c | b'U' => text(self.counted(1)?),
            b'X' | b'T' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => numpy::bytes(self.counted(1)?),
            b'B' => numpy::bytes(self.counted(4)?),
            0x8e | 0x96 => numpy::bytes(self.counted(8)?),
            // Lists, tuples and sets are all alike here.
            b']' | b')' | 0x8f => Node::List(Vec::new()),
            b't' | 0x91 => Node::List(self.pop_marked()?),
            0x85..=0x87 => Node::List(self.pop_last(usize::from(opcode - 0x84))?),
            b'}' => Node::Dict(Vec::new()),
            b'c' => global(self.line()?, self.line()?)?,
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                let part = |index: usize| match &self.nodes[index] {
                    Node::Leaf(Item::Text(text)) => Ok(text.as_bytes()),
                    _ => Err("it names a class by something other than text"),
                };
                global(part(module)?, part(name)?)?
            }
            // Calls and constructors, the last with keywords.
            b'R' | 0x81 | 0x92 => {
                let call = self.pop_last(if opcode == 0x92 { 3 } else { 2 })?;
                torch::call(&self.nodes, call[0], call[1])?
            }
            b'Q' => {
                let id = self.pop()?;
                torch::storage(&self.nodes, id, self.storages)?
            }
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(())
    }

    /// The opcodes that make no value.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            // The protocol's number, and a frame's length.
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // An object's attributes are dropped too.
            b'0' | b'b' => _ = self.pop()?,
            b'1' => _ = self.pop_marked()?,
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.unsigned(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(UNBALANCED)?);
            }
            b'a' | b'e' | 0x90 => {
                let new = if opcode == b'a' { self.pop_last(1) } else { self.pop_marked() }?;
                let top = self.top()?;
                if let Node::List(items) = &mut self.nodes[top] {
                    items.extend(new);
                }
            }
            b's' | b'u' => {
                let new = if opcode == b's' { self.pop_last(2) } else { self.pop_marked() }?;
                let top = self.top()?;
                match &mut self.nodes[top] {
                    _ if new.len() % 2 == 1 => return Err(UNBALANCED),
                    Node::Dict(entries) => entries.extend(new),
                    // An object that is given entries is some kind of dict.
                    other => *other = Node::Dict(new),
                }
            }
            _ => return Err("it has an instruction that `torch.save` does not write"),
        }
        Ok(())
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.input.split_off(..len).ok_or(CUT)
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// Bytes that follow their length.
    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let len = self.unsigned(width)?;
        self.take(len.try_into().map_err(|_| CUT)?)
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let len = self.input.iter().position(|byte| *byte == b'\n').ok_or(CUT)?;
        Ok(&self.take(len + 1)?[..len])
    }

    fn top(&self) -> Result<usize> {
        self.stack.last().copied().ok_or(UNBALANCED)
    }

    fn pop(&mut self) -> Result<usize> {
        self.stack.pop().ok_or(UNBALANCED)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<usize>> {
        let start = self.stack.len().checked_sub(count).ok_or(UNBALANCED)?;
        Ok(self.stack.split_off(start))
    }

    fn pop_marked(&mut self) -> Result<Vec<usize>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or(UNBALANCED)?)
    }
}

/// Little-endian, in two's complement.
fn integer(bytes: &[u8]) -> Item {
    if bytes.len() > 8 {
        return Item::Object("int".into());
    }
    let sign = if bytes.last().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
    Item::Int(bytes.iter().rfold(sign, |number, byte| number << 8 | i64::from(*byte)))
}

fn text(bytes: &[u8]) -> Node {
    Node::Leaf(Item::Text(String::from_utf8_lossy(bytes).into()))
}

fn global(module: &[u8], name: &[u8]) -> Result<Node> {
    if module.len() + name.len() > MAX_NAME {
        return Err("it names a class in over 1,024 bytes");
    }
    Ok(Node::Global(String::from_utf8_lossy(&[module, b".", name].concat()).into()))
}
