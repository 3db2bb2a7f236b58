//! A file that appears whole or not at all.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// Takes the next bytes of a file.
pub type Put<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// A file that is written and synced under a temporary name. It is deleted unless it is published.
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    /// Writes the file beside `path`, so that publishing it is a rename.
    pub fn write(path: PathBuf, produce: impl FnOnce(Put) -> Result<()>) -> Result<Self> {
        let failed = |error: io::Error| Error::unwritable(&path, error);
        let directory = path.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(directory).map_err(failed)?;
        // tempfile's own files are readable by their owner alone.
        let file = tempfile::Builder::new().make_in(directory, |path| File::create_new(path));
        let file = file.map_err(failed)?;

        let mut writer = BufWriter::new(file.as_file());
        produce(&mut |bytes| writer.write_all(bytes).map_err(failed))?;
        let flushed = writer.into_inner().map_err(|error| failed(error.into()))?;
        flushed.sync_all().map_err(failed)?;
        Ok(Self { file, path })
    }

    /// Gives the file its real name, in place of any that has it.
    pub fn publish(self) -> Result<PathBuf> {
        match self.file.persist(&self.path) {
            Ok(_) => Ok(self.path),
            Err(failed) => Err(Error::unwritable(&self.path, failed.error)),
        }
    }
}
