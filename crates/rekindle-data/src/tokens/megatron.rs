//! Megatron's token files. `corpus.bin` holds bare tokens, and `corpus.idx` says of which type.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use super::encoding::Encoding;
use crate::{Error, Result, files::read_exact_at};

pub const INDEX_MAGIC: &[u8] = b"MMIDIDX\0\0";

/// The magic, a version (`u64`), the type's code (`u8`), and the numbers of sequences and of documents
/// (`u64` each). Each sequence's length (`i32`) follows, and then each one's offset in bytes (`i64`).
const HEADER_SIZE: usize = 34;
const CODE_AT: usize = 17;

/// What an index says of its token file.
pub struct Index {
    pub encoding: Encoding,
    /// In bytes.
    pub size: u64,
}

pub fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("idx"))
}

/// The index beside a token file, if there is one.
pub fn index_of(tokens: &Path) -> Result<Option<Index>> {
    let path = tokens.with_extension("idx");
    let file = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(Error::io(&path))?,
    };
    let mut header = Vec::new();
    (&file).take(HEADER_SIZE as u64).read_to_end(&mut header).map_err(Error::io(&path))?;
    // Other tools have files of this name too.
    if !header.starts_with(INDEX_MAGIC) {
        return Ok(None);
    }
    let index = parse(&file, &header).ok_or_else(|| {
        Error::bad_file(
            &path,
            "is cut or damaged, or is not an index of integers; copy or write it again",
        )
    })?;
    Ok(Some(index))
}

/// The type that Megatron, and LitGPT after it, mean by a code.
pub fn encoding_of(code: u8) -> Option<Encoding> {
    match code {
        1 => Some(Encoding::U8),
        2 => Some(Encoding::I8),
        3 => Some(Encoding::I16),
        4 => Some(Encoding::I32),
        5 => Some(Encoding::I64),
        8 => Some(Encoding::U16),
        _ => None,
    }
}

fn parse(file: &File, header: &[u8]) -> Option<Index> {
    let encoding = encoding_of(*header.get(CODE_AT)?)?;
    let sequences = u64::from_le_bytes(*header.get(CODE_AT + 1..)?.first_chunk()?);
    let Some(last) = sequences.checked_sub(1) else { return Some(Index { encoding, size: 0 }) };

    // The token file ends where its last sequence does.
    let lengths_at = HEADER_SIZE as u64;
    let offsets_at = lengths_at.checked_add(sequences.checked_mul(4)?)?;
    let length = u32::from_le_bytes(read_array(file, lengths_at + 4 * last)?);
    let offset =
        u64::from_le_bytes(read_array(file, offsets_at.checked_add(last.checked_mul(8)?)?)?);
    let size = offset.checked_add(u64::from(length) * encoding.size())?;
    Some(Index { encoding, size })
}

fn read_array<const SIZE: usize>(file: &File, offset: u64) -> Option<[u8; SIZE]> {
    let mut bytes = [0; SIZE];
    read_exact_at(file, &mut bytes, offset).ok()?;
    Some(bytes)
}
