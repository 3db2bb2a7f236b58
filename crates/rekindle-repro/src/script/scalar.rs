//! Arguments that are not tensors.

use serde_json::Value;

use super::tensors::element_size;
use crate::{
    event::Other,
    python::{literal, quote},
};

/// Triton prints a dtype by another name than the one that it is written by.
const TRITON_DTYPES: [(&str, &str); 18] = [
    ("int1", "int1"),
    ("int8", "int8"),
    ("int16", "int16"),
    ("int32", "int32"),
    ("int64", "int64"),
    ("uint8", "uint8"),
    ("uint16", "uint16"),
    ("uint32", "uint32"),
    ("uint64", "uint64"),
    ("fp16", "float16"),
    ("bf16", "bfloat16"),
    ("fp32", "float32"),
    ("fp64", "float64"),
    ("fp8e4nv", "float8e4nv"),
    ("fp8e4b8", "float8e4b8"),
    ("fp8e4b15", "float8e4b15"),
    ("fp8e5", "float8e5"),
    ("fp8e5b16", "float8e5b16"),
];

/// A Python expression for it, unless the trace holds too little.
pub fn expression(other: &Other) -> Option<String> {
    if let Some(raw) = &other.value {
        let is_integer =
            raw.get().trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        return match (&*other.kind, serde_json::from_str(raw.get()).ok()?) {
            ("float", _) if is_integer => Some(format!("{}.0", raw.get())),
            (_, _) if is_integer => Some(raw.get().into()),
            ("float", Value::String(text)) => {
                text.parse::<f64>().ok().map(|float| format!("float(\"{float}\")"))
            }
            (_, value) => Some(literal(&value)),
        };
    }
    match (&*other.kind, other.repr.as_deref()) {
        ("NoneType", _) => Some("None".into()),
        ("dtype", repr) => dtype(repr?),
        ("constexpr", repr) => {
            let inner = repr?.strip_prefix("constexpr[")?.strip_suffix(']')?;
            dtype(inner).or_else(|| plain(inner))
        }
        ("Size", repr) => plain(repr?.strip_prefix("torch.Size(")?.strip_suffix(')')?)
            .map(|list| format!("tuple({list})")),
        (_, repr) => plain(repr?),
    }
}

fn dtype(name: &str) -> Option<String> {
    let of_triton = TRITON_DTYPES.iter().find(|(printed, _)| *printed == name);
    of_triton
        .map(|(_, written)| format!("tl.{written}"))
        .or(element_size(name).map(|_| name.into()))
}

/// Numbers, and tuples and lists of them. Python reads the text, and does not run it.
fn plain(repr: &str) -> Option<String> {
    let mut words = repr.split(['(', ')', '[', ']', ',', ' ']).filter(|word| !word.is_empty());
    let is_number = |word: &str| word.parse::<f64>().is_ok_and(f64::is_finite);
    let is_plain = words.all(|word| matches!(word, "True" | "False" | "None") || is_number(word));
    (is_plain && !repr.is_empty()).then(|| format!("ast.literal_eval({})", quote(repr)))
}
