use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use crate::{
    Error, Listing, Result, Script,
    event::{COMPILATION, Compilation, LAUNCH, Launch, Payload},
    input::{self, Line},
    listing::Grouper,
};

/// About the most that is kept of kernels' sources, in case their launch is the one that is wanted.
const SOURCE_BUDGET: usize = 16 << 20;

/// A trace that tritonparse has recorded, raw or parsed. Each call reads all of it, as a stream.
#[derive(Clone, Debug)]
pub struct Trace {
    path: PathBuf,
    files: Vec<PathBuf>,
}

impl Trace {
    /// A file, or the files of a folder that have `.ndjson` in their names, in the order of those.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let files = list_files(&path).map_err(Error::io("read", &path))?;
        Ok(Self { path, files })
    }

    /// The files that it is read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Groups the launches by kernel and arguments.
    pub fn list(&self) -> Result<Listing> {
        let mut grouper = Grouper::default();
        let (launches, warnings) = self.read(|line, index| match &*line.event_type {
            LAUNCH => line.parse().map(|launch| grouper.add(index, &launch)),
            _ => Ok(()),
        })?;
        Ok(grouper.finish(launches, warnings))
    }

    /// Writes the script for one launch. They count from 0, in the order of the files.
    pub fn script(&self, index: u64) -> Result<Script> {
        let (mut launch, mut sources, mut kept) = (None::<Launch>, HashMap::new(), 0);
        let (launches, warnings) = self.read(|line, next| {
            match &*line.event_type {
                LAUNCH if next == index => launch = Some(line.parse()?),
                COMPILATION if kept < SOURCE_BUDGET => {
                    let Some((size, payload)) = with_source(&line)? else { return Ok(()) };
                    sources.entry(payload.metadata.hash.clone()).or_insert_with(|| {
                        kept += size + 4096;
                        payload
                    });
                }
                _ => {}
            }
            Ok(())
        })?;
        let launch = launch.ok_or(Error::NoSuchLaunch { index, launches })?;
        let hash = &launch.compilation_metadata.hash;
        let mut compilation = sources.remove(hash);
        if compilation.is_none() && kept >= SOURCE_BUDGET {
            self.read(|line, _| {
                if compilation.is_none() && line.event_type == COMPILATION {
                    compilation = with_source(&line)?
                        .map(|(_, found)| found)
                        .filter(|found| found.metadata.hash == *hash);
                }
                Ok(())
            })?;
        }
        let folder = self.files[0].parent().unwrap_or(&self.path);
        let script =
            Script::new(index, &launch, &compilation.unwrap_or_default(), folder, warnings);
        script.map_err(|problem| Error::Irreproducible { index, problem })
    }

    /// Visits each line, with the number of launches before it. Returns their count, and warnings.
    fn read(&self, mut visit: impl FnMut(Line, u64) -> Result<()>) -> Result<(u64, Vec<String>)> {
        let (mut launches, mut warnings) = (0, Vec::new());
        for file in &self.files {
            warnings.extend(input::read(file, |line| {
                let before = launches;
                launches += u64::from(line.event_type == LAUNCH);
                visit(line, before)
            })?);
        }
        if launches == 0 {
            return Err(Error::NoLaunches { path: self.path.clone(), warnings });
        }
        Ok((launches, warnings))
    }
}

/// A compilation that has its kernel's source, after the size of that.
fn with_source(line: &Line) -> Result<Option<(usize, Payload)>> {
    let Compilation { payload } = line.parse()?;
    Ok(payload.python_source.as_ref().map(|source| source.code.len()).map(|size| (size, payload)))
}

fn list_files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.contains(".ndjson") && !name.starts_with('.') && !file.is_dir()
    });
    files.sort();
    if files.is_empty() {
        let advice = "it has no .ndjson file; give the folder that holds them, or one file";
        return Err(io::Error::new(io::ErrorKind::NotFound, advice));
    }
    Ok(files)
}
