mod encoding;
mod file;
mod layout;
mod megatron;
mod npy;
mod windows;

use std::{fmt, ops::Range, path::Path, sync::Arc};

pub use encoding::Width;
use file::TokenFile;
pub use windows::Windows;

use crate::{Error, Identity, Result, files};

/// Token files, read as one long row of tokens. Clones share the files.
///
/// | File | Told by | Tokens |
/// |---|---|---|
/// | llm.c | its header | `u16` (GPT-2) or `u32` (Llama 3) |
/// | `.npy` | its header | integers of 8 to 64 bits; of several dimensions, row after row |
/// | LitGPT's packed files | its header | integers of 8 to 64 bits |
/// | Megatron's `.bin` | the `.idx` beside it, which a pattern passes over | likewise |
/// | raw, as nanoGPT writes them, and Dolma and OLMo under the name `.npy` | [`open_with_width`](Self::open_with_width) | `u16` or `u32` |
///
/// All are little-endian. Only what is asked for is read, and nothing is mapped, so the files may be
/// larger than memory, and one that is cut during the run gives an error. The whole process keeps
/// at most 64 of them open.
///
/// # Changed files
///
/// A [`Loader`](crate::Loader) hashes each file once, and refuses any change to it, at a resume or
/// during the run. A start waits 2 seconds for the hashes at most, and the rest is done in the
/// background. Files may move, or be touched, and are then hashed again.
///
/// # Example
///
/// ```
/// use rekindle_data::{Error, Tokens, Width};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("train.bin");
/// std::fs::write(&path, [0; 400])?;
/// assert!(matches!(Tokens::open(&path), Err(Error::UnknownWidth { .. })));
/// assert_eq!(Tokens::open_with_width(&path, Width::U16)?.count(), 200);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Tokens {
    shards: Arc<[Shard]>,
}

struct Shard {
    file: TokenFile,
    /// Its place in the whole row.
    tokens: Range<u64>,
}

impl Tokens {
    /// Opens a file with a header, or all that match a pattern such as `data/train*.bin`, in the
    /// order of their paths: `10.bin` comes before `2.bin`. A path that exists is never a pattern.
    ///
    /// # Errors
    ///
    /// [`Error::NoFiles`] if nothing matches,
    /// [`Error::UnknownWidth`] if a file has no header, and
    /// [`Error::BadFile`] if one is empty, is not of the size that its header
    /// gives, or does not hold tokens.
    pub fn open(pattern: impl AsRef<Path>) -> Result<Self> {
        Self::open_all(pattern.as_ref(), None)
    }

    /// Like [`open`](Self::open), but a file with no header holds raw tokens of this width.
    ///
    /// # Errors
    ///
    /// As `open`, and if a raw file ends within a token, or a header gives another width.
    pub fn open_with_width(pattern: impl AsRef<Path>, width: Width) -> Result<Self> {
        Self::open_all(pattern.as_ref(), Some(width))
    }

    /// How many tokens all the files hold.
    pub fn count(&self) -> u64 {
        self.shards.last().map_or(0, |shard| shard.tokens.end)
    }

    /// The data set of windows of `len` tokens. Each starts on the last token of the one before, so
    /// with windows of the context's length plus 1, every token is predicted once an epoch. To change
    /// that, set the [stride](Windows::stride).
    pub fn windows(&self, len: usize) -> Windows {
        Windows::new(self.clone(), len)
    }

    fn open_all(pattern: &Path, width: Option<Width>) -> Result<Self> {
        let mut shards = Vec::new();
        let mut start = 0_u64;
        let mut token_files = files::find(pattern)?;
        token_files.retain(|found| !megatron::is_index(&found.path));
        if token_files.is_empty() {
            let problem = "names only an index; give the `.bin` file beside it";
            return Err(Error::bad_file(pattern, problem));
        }
        for found in token_files {
            let file = TokenFile::open(found, width)?;
            let end = start.saturating_add(file.count());
            shards.push(Shard { file, tokens: start..end });
            start = end;
        }
        Ok(Self { shards: shards.into() })
    }

    /// `range` lies within the row, and may span files.
    fn read(&self, range: Range<u64>) -> Result<Vec<u32>> {
        let mut tokens = Vec::with_capacity((range.end - range.start) as usize);
        let first = self.shards.partition_point(|shard| shard.tokens.end <= range.start);
        for shard in self.shards[first..].iter().take_while(|shard| shard.tokens.start < range.end)
        {
            let start = range.start.max(shard.tokens.start) - shard.tokens.start;
            let end = range.end.min(shard.tokens.end) - shard.tokens.start;
            shard.file.read(start..end, &mut tokens)?;
        }
        Ok(tokens)
    }

    fn identity(&self) -> Identity {
        let mut identity = Identity::new();
        for Shard { file, .. } in self.shards.iter() {
            identity.files.insert(file.name.clone(), file.summary());
            identity.contents.insert(file.name.clone(), file.content.clone());
        }
        identity
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens")
            .field("files", &self.shards.len())
            .field("count", &self.count())
            .finish()
    }
}
