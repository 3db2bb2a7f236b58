use std::{collections::BTreeMap, fmt, fs::File, path::Path, sync::Arc};

use crate::{Error, Result, content::Content, files};

/// What a data set is, so that a resume on other data is refused by name.
///
/// It is saved among the loader's settings, as `data.sources.SOURCE.config.NAME` and
/// `data.sources.SOURCE.files.FILE`. Leave out what may change freely, such as where the data lies.
///
/// # Example
///
/// ```
/// use rekindle_data::{Identity, from_fn};
///
/// # let directory = tempfile::tempdir()?;
/// # let labels = directory.path().join("labels.csv");
/// # std::fs::write(&labels, "cat.jpg,0")?;
/// let identity = Identity::new().with("crop", 224).with_files(&labels)?;
/// let dataset = from_fn(1, |index, _| Ok(index as u32)).with_identity(identity);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub(crate) config: BTreeMap<String, String>,
    /// What can be said of each file at once: its size, and a hash of a few samples.
    pub(crate) files: BTreeMap<String, String>,
    pub(crate) contents: BTreeMap<String, Arc<Content>>,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.config == other.config && self.files == other.files
    }
}

impl Eq for Identity {}

impl Identity {
    /// One that says nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a value of your own, such as a version or a tokenizer's name.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.config.insert(name.to_owned(), value.to_string());
        self
    }

    /// Adds the files that a path or a pattern names: each one's name, and a hash of its content. A
    /// loader then refuses any change to them, at a resume or during the run, as it does for
    /// [token files](crate::Tokens#changed-files). Every checkpoint lists them, so of a million
    /// images, give the index.
    ///
    /// # Errors
    ///
    /// If no file matches, one cannot be read, or one of the same name has been added before.
    pub fn with_files(mut self, pattern: impl AsRef<Path>) -> Result<Self> {
        for files::Found { path, name } in files::find(pattern.as_ref())? {
            if self.files.contains_key(&name) {
                let problem =
                    "has the name of a file that was added before; give one pattern for both";
                return Err(Error::bad_file(&path, problem));
            }
            let file = File::open(&path).map_err(Error::io(&path))?;
            let content = Content::open(&path, &file)?;
            let size = content.size();
            let hash = files::sampled_hash(&file, size).map_err(Error::io(&path))?;
            self.files.insert(name.clone(), format!("{size} bytes, hash {hash:016x}"));
            self.contents.insert(name, Arc::new(content));
        }
        Ok(self)
    }
}
