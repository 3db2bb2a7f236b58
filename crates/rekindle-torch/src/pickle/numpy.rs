//! The scalars of `numpy`, which is what a rate or a step becomes once that has computed it.

use super::Node;
use crate::item::Item;

/// What calling `function` would give, if it is one of the three that rebuild a scalar.
pub fn call(function: &str, arguments: [Option<&Node>; 2]) -> Option<Node> {
    Some(match (function, arguments) {
        // Protocol 2 has no bytes, and writes them as Latin-1 text.
        ("_codecs.encode", [Some(Node::Leaf(Item::Text(text))), _]) if text.len() <= 16 => {
            bytes(&Vec::from_iter(text.chars().map(|c| c as u8)))
        }
        ("numpy.dtype", [Some(Node::Leaf(Item::Text(code))), _]) if code.len() == 2 => {
            Node::Leaf(Item::Object(format!("numpy.{code}").into()))
        }
        (
            "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar",
            [Some(Node::Leaf(Item::Object(dtype))), Some(&Node::Word(bits))],
        ) => Node::Leaf(match &**dtype {
            "numpy.f8" => Item::Float(f64::from_bits(bits)),
            "numpy.f4" => Item::Float(f32::from_bits(bits as u32).into()),
            "numpy.i8" => Item::Int(bits as i64),
            "numpy.i4" => Item::Int((bits as i32).into()),
            "numpy.b1" => Item::Bool(bits != 0),
            _ => return None,
        }),
        _ => return None,
    })
}

/// Bytes are kept only if they might be a scalar's.
pub fn bytes(bytes: &[u8]) -> Node {
    match bytes.len() {
        ..=8 => Node::Word(bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte))),
        _ => Node::Leaf(Item::Object("bytes".into())),
    }
}
