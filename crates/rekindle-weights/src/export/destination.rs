//! The folder that an export goes into, where older files may take precedence over it.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use crate::{Error, Result};

/// What transformers and diffusers call a model's weights.
const DEFAULT_STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];
const PICKLED_STEMS: [&str; 2] = ["pytorch_model", "diffusion_pytorch_model"];
const ADAPTER_STEM: &str = "adapter_model";
const ADAPTER_CONFIG: &str = "adapter_config.json";

pub struct Destination<'a> {
    out: &'a Path,
    directory: &'a Path,
    stem: String,
}

impl<'a> Destination<'a> {
    pub fn new(out: &'a Path) -> Result<Self> {
        let is_directory = out.is_dir() || out.to_string_lossy().ends_with(std::path::is_separator);
        let Some(stem) = out.file_stem().filter(|_| !is_directory) else {
            let example = out.join("model.safetensors");
            return Err(Error::invalid(format_args!(
                "{out:?} is a directory; give a file, such as {example:?}"
            )));
        };
        let directory = out.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok(Self {
            out,
            directory: directory.unwrap_or(Path::new(".")),
            stem: stem.display().to_string(),
        })
    }

    /// The paths of `count` shards. A single one is `out` itself.
    pub fn shard_paths(&self, count: usize) -> Result<Vec<PathBuf>> {
        let out = self.out;
        if count == 1 {
            return Ok(vec![out.to_owned()]);
        }
        if out.exists() {
            return Err(Error::invalid(format_args!(
                "{out:?} exists, and loaders would take it in place of the new shards; remove it"
            )));
        }
        let name = |index| format!("{}-{index:05}-of-{count:05}.safetensors", self.stem);
        Ok((1..=count).map(|index| out.with_file_name(name(index))).collect())
    }

    pub fn index_path(&self) -> PathBuf {
        self.out.with_added_extension("index.json")
    }

    /// Refuses an export under a loader's default name if a loader would take other weights from
    /// the folder. Returns a note on each file that wins only on request, or over another name.
    pub fn check_rivals(&self) -> Result<Vec<String>> {
        let is_default = DEFAULT_STEMS.contains(&self.stem.as_str());
        let others = DEFAULT_STEMS.into_iter().filter(|stem| *stem != self.stem);
        let mut rivals = self.existing(others, "safetensors");
        let adapter = self.out.with_file_name(ADAPTER_CONFIG);
        if is_default && adapter.exists() {
            rivals.push(adapter);
        }
        // transformers would take the weights beside an adapter for its base.
        if (is_default || self.stem == ADAPTER_STEM)
            && let Some(rival) = rivals.first()
        {
            return Err(Error::invalid(format_args!(
                "{rival:?} exists, and `from_pretrained` would take other weights by it; remove it, \
                 or export into another folder"
            )));
        }

        let mut notes = Vec::new();
        for rival in rivals {
            notes
                .push(format!("`from_pretrained` takes {rival:?} by default, and not this export"));
        }
        for pickled in self.existing(PICKLED_STEMS, "bin") {
            notes.push(format!(
                "{pickled:?} has other weights, for a loader that does not take safetensors"
            ));
        }
        Ok(notes)
    }

    /// The files of weights, and the indexes, that the folder has under these names.
    fn existing<'s>(&self, stems: impl IntoIterator<Item = &'s str>, format: &str) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for stem in stems {
            paths.push(self.out.with_file_name(format!("{stem}.{format}")));
            paths.push(self.out.with_file_name(format!("{stem}.{format}.index.json")));
        }
        paths.retain(|path| path.exists());
        paths
    }

    /// Removes the indexes of an earlier export under this name. diffusers prefers one to `out`.
    pub fn remove_indexes(&self) -> Result<Vec<PathBuf>> {
        let mut indexes = vec![self.index_path()];
        if let Some((stem, variant)) = self.stem.split_once('.') {
            indexes
                .push(self.out.with_file_name(format!("{stem}.safetensors.index.{variant}.json")));
        }
        indexes.retain(|path| path.exists());
        self.remove(indexes)
    }

    /// Removes the shards of an earlier export under this name. Some loaders take all that they find.
    pub fn remove_shards_but(&self, kept: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let failed = |error| Error::unwritable(self.directory, error);
        let mut shards = Vec::new();
        for entry in fs::read_dir(self.directory).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name();
            let path = self.out.with_file_name(&name);
            if self.is_shard(&name.to_string_lossy()) && !kept.contains(&path) {
                shards.push(path);
            }
        }
        shards.sort();
        self.remove(shards)
    }

    fn is_shard(&self, name: &str) -> bool {
        let numbers = name
            .strip_prefix(&format!("{}-", self.stem))
            .and_then(|rest| rest.strip_suffix(".safetensors"));
        let Some((index, count)) = numbers.and_then(|numbers| numbers.split_once("-of-")) else {
            return false;
        };
        index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok()
    }

    /// Removes files, and makes that and every earlier rename in the folder durable.
    fn remove(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        for path in &paths {
            fs::remove_file(path).map_err(|error| Error::unwritable(path, error))?;
        }
        sync_directory(self.directory).map_err(|error| Error::unwritable(self.directory, error))?;
        Ok(paths)
    }
}

fn sync_directory(directory: &Path) -> io::Result<()> {
    // Only on Unix can a directory be opened, and some file systems there cannot sync one.
    if !cfg!(unix) {
        return Ok(());
    }
    match File::open(directory)?.sync_all() {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        result => result,
    }
}
