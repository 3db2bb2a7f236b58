use std::{
    fmt,
    io::{self, Read},
    num::ParseIntError,
    str::FromStr,
};

use twox_hash::XxHash3_128;

/// Small enough to stay in a core's own cache.
const PIECE_SIZE: usize = 128 << 10;

/// An XXH3-128 hash, stored as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hash(pub u128);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes))
    }

    /// Fills `out` from `reader`, and hashes each piece as it comes.
    pub fn of_read(reader: &mut dyn Read, out: &mut [u8]) -> io::Result<Self> {
        let mut hasher = XxHash3_128::new();
        for piece in out.chunks_mut(PIECE_SIZE) {
            reader.read_exact(piece)?;
            hasher.write(piece);
        }
        Ok(Self(hasher.finish_128()))
    }

    /// Hashes the next `size` bytes of `reader`, and holds only a piece of them at a time.
    pub fn of_next(reader: &mut dyn Read, size: usize, piece: &mut Vec<u8>) -> io::Result<Self> {
        let mut hasher = XxHash3_128::new();
        for start in (0..size).step_by(PIECE_SIZE) {
            piece.resize(PIECE_SIZE.min(size - start), 0);
            reader.read_exact(piece)?;
            hasher.write(piece);
        }
        Ok(Self(hasher.finish_128()))
    }

    /// The hash of these hashes, each as 16 big-endian bytes.
    pub fn of_hashes<'a>(hashes: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut bytes = Vec::new();
        for hash in hashes {
            bytes.extend(hash.0.to_be_bytes());
        }
        Self::of(&bytes)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Hash {
    type Err = ParseIntError;

    fn from_str(digits: &str) -> Result<Self, ParseIntError> {
        u128::from_str_radix(digits, 16).map(Self)
    }
}

super::stored_as_text!(Hash);
