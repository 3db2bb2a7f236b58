//! Arguments that are not tensors.

use serde_json::Value;

use super::{dtype::dtype, repr};
use crate::{
    event::Other,
    python::{literal, quote},
};

/// A Python expression for it, unless the trace holds too little.
pub fn expression(other: &Other) -> Option<String> {
    if let Some(value) = &other.value {
        return from_value(&other.kind, value.get());
    }
    if other.kind == "NoneType" {
        return Some("None".into());
    }
    let repr = other.repr.as_deref()?;
    from_repr(&other.kind, repr).or_else(|| Some(repr::rebuild(repr)?.expression))
}

/// The jitted functions that its expression names.
pub fn functions(other: &Other) -> Vec<String> {
    let rebuilt = other.repr.as_deref().and_then(repr::rebuild);
    rebuilt.map(|rebuilt| rebuilt.functions).unwrap_or_default()
}

fn from_value(kind: &str, json: &str) -> Option<String> {
    let value: Value = serde_json::from_str(json).ok()?;
    // An integer is copied digit by digit, since it may have more than 64 bits.
    let is_integer = json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    if is_integer {
        return Some(if kind == "float" { format!("{json}.0") } else { json.to_owned() });
    }
    // JSON has no infinity or NaN, so such a float is a string.
    if kind == "float"
        && let Value::String(text) = &value
    {
        let float: f64 = text.parse().ok()?;
        return Some(format!("float(\"{float}\")"));
    }
    Some(literal(&value))
}

fn from_repr(kind: &str, repr: &str) -> Option<String> {
    match kind {
        "dtype" => dtype(repr),
        "constexpr" => {
            let inner = repr.strip_prefix("constexpr[")?.strip_suffix(']')?;
            dtype(inner).or_else(|| literal_eval(inner))
        }
        "Size" => {
            let inner = repr.strip_prefix("torch.Size(")?.strip_suffix(')')?;
            let list = literal_eval(inner)?;
            Some(format!("tuple({list})"))
        }
        _ => literal_eval(repr),
    }
}

/// Numbers, and tuples and lists of them. Python reads the text, and does not run it.
fn literal_eval(repr: &str) -> Option<String> {
    if repr.is_empty() {
        return None;
    }
    for word in repr.split(['(', ')', '[', ']', ',', ' ']).filter(|word| !word.is_empty()) {
        let is_number = word.parse::<f64>().is_ok_and(f64::is_finite);
        if !is_number && !matches!(word, "True" | "False" | "None") {
            return None;
        }
    }
    Some(format!("ast.literal_eval({})", quote(repr)))
}
