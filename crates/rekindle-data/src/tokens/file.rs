//! One token file. It is read and not mapped, since touching a mapped file that has been cut kills
//! the process.

use std::{
    fs::File,
    ops::Range,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use super::{
    encoding::Width,
    layout::{Layout, MAX_HEADER_SIZE},
};
use crate::{
    Error, Result,
    content::Content,
    files::{Found, read_exact_at, sampled_hash},
};

/// Well below the usual limits of 256 and 1,024. Further files are opened for each read: with
/// shuffled windows, a cache of the latest would seldom hit. Only on Unix can threads share a file.
const MAX_KEPT_OPEN: usize = if cfg!(unix) { 64 } else { 0 };

static FREE_SLOTS: AtomicUsize = AtomicUsize::new(MAX_KEPT_OPEN);

pub struct TokenFile {
    pub name: String,
    path: PathBuf,
    layout: Layout,
    pub content: Arc<Content>,
    sampled_hash: u64,
    kept: Option<KeptOpen>,
}

impl TokenFile {
    pub fn open(found: Found, width: Option<Width>) -> Result<Self> {
        let Found { path, name } = found;
        let file = File::open(&path).map_err(Error::io(&path))?;
        let content = Arc::new(Content::open(&path, &file)?);
        let size = content.size();

        let mut start = vec![0; size.min(MAX_HEADER_SIZE) as usize];
        read_exact_at(&file, &mut start, 0).map_err(Error::io(&path))?;
        let layout = Layout::of(&path, &start, size, width)?;
        let sampled_hash = sampled_hash(&file, size).map_err(Error::io(&path))?;
        Ok(Self { name, path, layout, content, sampled_hash, kept: KeptOpen::if_room(file) })
    }

    pub fn count(&self) -> u64 {
        self.layout.count
    }

    /// Its entry among the loader's settings.
    pub fn summary(&self) -> String {
        format!(
            "{} {} tokens, hash {:016x}",
            self.layout.count, self.layout.encoding, self.sampled_hash
        )
    }

    /// Appends the tokens in `range`.
    pub fn read(&self, range: Range<u64>, tokens: &mut Vec<u32>) -> Result<()> {
        let file = match &self.kept {
            Some(KeptOpen(file)) => file,
            None => &File::open(&self.path).map_err(Error::io(&self.path))?,
        };
        let Layout { offset, encoding, .. } = self.layout;
        let mut bytes = vec![0; ((range.end - range.start) * encoding.size()) as usize];
        let outcome = read_exact_at(file, &mut bytes, offset + range.start * encoding.size());
        // After the read, so that it vouches for these bytes. If the read failed, it may say why.
        self.content.check_unchanged(file)?;
        outcome.map_err(Error::io(&self.path))?;

        encoding.decode(&bytes, tokens).map_err(|number| {
            let problem = format_args!(
                "holds {number} among its tokens {range:?}, and a token is from 0 to {}",
                u32::MAX
            );
            Error::bad_file(&self.path, problem)
        })
    }
}

/// An open file that holds one of the process's slots.
struct KeptOpen(File);

impl KeptOpen {
    fn if_room(file: File) -> Option<Self> {
        let take_one = |free: usize| free.checked_sub(1);
        FREE_SLOTS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).ok()?;
        Some(Self(file))
    }
}

impl Drop for KeptOpen {
    fn drop(&mut self) {
        FREE_SLOTS.fetch_add(1, Ordering::Relaxed);
    }
}
