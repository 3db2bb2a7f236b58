//! Tells from a file's first bytes where its tokens lie.

use std::{collections::BTreeSet, path::Path};

use super::{
    encoding::{Encoding, Width},
    megatron::{self, Index},
    npy,
};
use crate::{Error, Result};

/// Enough for any header of tokens. That of a `.npy` file is padded to 128 bytes, or to a page.
pub const MAX_HEADER_SIZE: u64 = 16 << 10;

/// llm.c's header is 256 `i32`s, of which the first are the magic, the version and the count.
const LLMC_HEADER_SIZE: u64 = 1024;
/// The magic, version and tokens of its files for GPT-2, and for Llama 3.
const LLMC_KINDS: [(u32, u32, Encoding); 2] =
    [(20240520, 1, Encoding::U16), (20240801, 7, Encoding::U32)];

/// LitGPT's packed files start with this, a version (`u64`), the type's code (`u8`) and the count (`u64`).
const LITGPT_MAGIC: &[u8] = b"LITPKDS";
const LITGPT_HEADER_SIZE: usize = 24;

#[derive(Clone, Copy)]
pub struct Layout {
    /// The size of the header.
    pub offset: u64,
    pub encoding: Encoding,
    pub count: u64,
}

impl Layout {
    /// Of a file of `size` bytes that begins with `start`.
    pub fn of(path: &Path, start: &[u8], size: u64, width: Option<Width>) -> Result<Self> {
        let bad_file = |problem: String| Error::bad_file(path, problem);
        if size == 0 {
            return Err(Error::bad_file(path, "is empty; write it again, or remove it"));
        }
        if start.starts_with(megatron::INDEX_MAGIC) {
            return Err(Error::bad_file(
                path,
                "is Megatron's index; give the `.bin` file beside it",
            ));
        }
        // The name says nothing: Dolma and OLMo call their raw files `.npy`.
        if let Some(layout) = parse_header(start).map_err(bad_file)? {
            return layout.check(size, width).map_err(bad_file);
        }
        if let Some(index) = megatron::index_of(path)? {
            return Self::indexed(path, &index, size, width).map_err(bad_file);
        }
        let Some(width) = width else { return Err(Error::UnknownWidth { path: path.to_owned() }) };
        if width == Width::U16 && looks_like_u32(start) {
            let problem =
                "has every second `u16` below 4, so it holds `u32` tokens; give `Width::U32`";
            return Err(Error::bad_file(path, problem));
        }
        Self::raw(size, width.into()).map_err(bad_file)
    }

    fn indexed(
        path: &Path,
        index: &Index,
        size: u64,
        width: Option<Width>,
    ) -> Result<Self, String> {
        let name = path.with_extension("idx");
        let name = name.file_name().unwrap_or_default().display();
        let Index { encoding, size: expected } = *index;
        if let Some(given) = width.map(Encoding::from)
            && given.size() != encoding.size()
        {
            return Err(format!(
                "holds {encoding} tokens of {} bytes by its index `{name}`, and not {given}; use \
                 `Tokens::open`",
                encoding.size()
            ));
        }
        if size != expected {
            return Err(format!(
                "has {size} bytes, and its index `{name}` says {expected}; copy or write both again"
            ));
        }
        // A checkpoint records the type, so it has to be the same with and without `Width::U32`.
        let encoding = if encoding == Encoding::I32 { Encoding::U32 } else { encoding };
        Self::raw(size, encoding)
    }

    fn raw(size: u64, encoding: Encoding) -> Result<Self, String> {
        if !size.is_multiple_of(encoding.size()) {
            return Err(format!(
                "has {size} bytes, which is no whole number of {encoding} tokens; it is cut, or has \
                 another width"
            ));
        }
        Ok(Self { offset: 0, encoding, count: size / encoding.size() })
    }

    /// Compares a header with the file's size, and with the width that the program gave.
    fn check(self, size: u64, width: Option<Width>) -> Result<Self, String> {
        let Self { offset, encoding, count } = self;
        if let Some(given) = width.map(Encoding::from)
            && given.size() != encoding.size()
        {
            return Err(format!(
                "holds {encoding} tokens by its header, and not {given}; use `Tokens::open`"
            ));
        }
        let expected = u128::from(offset) + u128::from(count) * u128::from(encoding.size());
        if u128::from(size) != expected {
            let verdict = if u128::from(size) < expected { "is cut" } else { "is too long" };
            return Err(format!(
                "{verdict}: it has {size} bytes, and its header's {count} {encoding} tokens need \
                 {expected}; copy or write it again"
            ));
        }
        Ok(self)
    }
}

/// `None` if the file has no header that we know.
fn parse_header(start: &[u8]) -> Result<Option<Layout>, String> {
    if start.starts_with(npy::MAGIC) {
        let npy::Header { size, encoding, count } = npy::parse(start)?;
        Ok(Some(Layout { offset: size, encoding, count }))
    } else if start.starts_with(LITGPT_MAGIC) {
        parse_litgpt(start).map(Some)
    } else {
        parse_llmc(start)
    }
}

/// Read as `u16`, such a file gives valid tokens, and nothing else would show the mistake. Its upper
/// halves are below 4 for vocabularies of up to 262,144, which every second token of a text never is.
fn looks_like_u32(start: &[u8]) -> bool {
    const ENOUGH_TOKENS: usize = 16;
    let (words, _) = start.as_chunks::<4>();
    let tokens = BTreeSet::from_iter(words.iter().copied().map(u32::from_le_bytes));
    tokens.len() >= ENOUGH_TOKENS && tokens.iter().all(|token| token >> 16 < 4)
}

fn parse_litgpt(start: &[u8]) -> Result<Layout, String> {
    let damaged =
        || "has a LitGPT header that is cut or damaged; copy or write it again".to_owned();
    let header: &[u8; LITGPT_HEADER_SIZE] = start.first_chunk().ok_or_else(damaged)?;
    let (before_count, count) = header.split_last_chunk::<8>().ok_or_else(damaged)?;
    let encoding =
        before_count.last().copied().and_then(megatron::encoding_of).ok_or_else(damaged)?;
    Ok(Layout { offset: LITGPT_HEADER_SIZE as u64, encoding, count: u64::from_le_bytes(*count) })
}

/// `None` if the file is not llm.c's.
fn parse_llmc(start: &[u8]) -> Result<Option<Layout>, String> {
    let (words, _) = start.as_chunks::<4>();
    let word = |index: usize| words.get(index).copied().map(u32::from_le_bytes);
    let kind = LLMC_KINDS.into_iter().find(|&(magic, ..)| word(0) == Some(magic));
    let Some((_, known_version, encoding)) = kind else { return Ok(None) };
    let (Some(version), Some(count)) = (word(1), word(2)) else {
        return Err("is cut within its llm.c header; copy or write it again".into());
    };
    if version != known_version {
        return Err(format!(
            "has an llm.c header of version {version}, and only {known_version} is known with its \
             magic; convert it to .npy"
        ));
    }
    Ok(Some(Layout { offset: LLMC_HEADER_SIZE, encoding, count: count.into() }))
}
