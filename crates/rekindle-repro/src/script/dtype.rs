//! Dtypes as arguments of a kernel.

use super::view::element_size;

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

/// A dtype of Triton's or of PyTorch's.
pub fn dtype(name: &str) -> Option<String> {
    if let Some((_, written)) = TRITON_DTYPES.iter().find(|(printed, _)| *printed == name) {
        return Some(format!("tl.{written}"));
    }
    let is_torch_dtype = element_size(name).is_some();
    is_torch_dtype.then(|| name.to_owned())
}
