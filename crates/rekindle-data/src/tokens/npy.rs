//! The header of a `.npy` file: a magic, a version, a length, and then text such as
//! `{'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }`.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::encoding::Encoding;

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// A key, and a value that is a string, a tuple or a word.
static FIELD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"['"](\w+)['"]\s*:\s*(?:['"]([^'"]*)['"]|\(([^)]*)\)|(\w+))"#)
        .expect("the pattern is valid")
});

pub struct Header {
    /// In bytes.
    pub size: u64,
    pub encoding: Encoding,
    pub count: u64,
}

/// The error says what is wrong with the file.
pub fn parse(start: &[u8]) -> Result<Header, String> {
    let damaged = || "has a .npy header that is cut or damaged; copy or write it again".to_owned();
    let (text, offset) = header_text(start).ok_or_else(damaged)?;
    let shape = field(text, "shape").and_then(parse_shape).ok_or_else(damaged)?;
    let count = shape.iter().try_fold(1_u64, |count, &len| count.checked_mul(len));
    let count = count.ok_or_else(damaged)?;

    // Records have a list here, which is no field.
    let dtype = field(text, "descr").unwrap_or("records");
    let Some(encoding) = encoding_of(dtype) else {
        return Err(format!(
            "has the dtype `{dtype}`, and tokens are little-endian integers; if it does hold tokens, \
             save `array.astype('<u4')`"
        ));
    };
    let is_by_rows = field(text, "fortran_order").ok_or_else(damaged)? == "False";
    if !is_by_rows && shape.len() > 1 {
        return Err("is in Fortran order; save `numpy.ascontiguousarray(array)`".into());
    }
    Ok(Header { size: offset as u64, encoding, count })
}

/// The text, and where it ends.
fn header_text(start: &[u8]) -> Option<(&str, usize)> {
    let (len, rest) = match start.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None,
    };
    let text = str::from_utf8(rest.get(..len as usize)?).ok()?;
    Some((text, start.len() - rest.len() + text.len()))
}

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let groups = FIELD.captures_iter(text).find(|groups| &groups[1] == key)?;
    let value = groups.get(2).or(groups.get(3)).or(groups.get(4))?;
    Some(value.as_str())
}

fn parse_shape(tuple: &str) -> Option<Vec<u64>> {
    let lens = tuple.split(',').map(str::trim).filter(|len| !len.is_empty());
    lens.map(|len| len.parse().ok()).collect()
}

fn encoding_of(dtype: &str) -> Option<Encoding> {
    match dtype {
        "|u1" | "<u1" => Some(Encoding::U8),
        "<u2" => Some(Encoding::U16),
        "<u4" => Some(Encoding::U32),
        "<u8" => Some(Encoding::U64),
        "|i1" | "<i1" => Some(Encoding::I8),
        "<i2" => Some(Encoding::I16),
        "<i4" => Some(Encoding::I32),
        "<i8" => Some(Encoding::I64),
        _ => None,
    }
}
