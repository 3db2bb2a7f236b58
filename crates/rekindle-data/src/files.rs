//! Finding files, and telling their contents apart without reading all of them.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use glob::{MatchOptions, Pattern};
use twox_hash::XxHash3_128;

use crate::{Error, Result};

// Stored hashes mean something only with these, so they are part of the format.
const SAMPLED_BLOCKS: u64 = 8;
const BLOCK_SIZE: u64 = 4096;

pub struct Found {
    pub path: PathBuf,
    /// The path below the directory that all matches share. It stays the same when they move.
    pub name: String,
}

/// The files that a path or a pattern names, in the order of their paths. There is at least one.
pub fn find(pattern: &Path) -> Result<Vec<Found>> {
    // Files are opened again later, perhaps from another working directory.
    let absolute = std::path::absolute(pattern).map_err(Error::io(pattern))?;
    let mut paths = if absolute.exists() { vec![absolute] } else { expand(&absolute)? };
    paths.sort();
    let (Some(first), Some(last)) = (paths.first(), paths.last()) else {
        return Err(Error::NoFiles { pattern: pattern.to_owned() });
    };
    let shared = first.ancestors().skip(1).find(|directory| last.starts_with(directory));
    let shared_depth = shared.map_or(0, |directory| directory.iter().count());

    let mut found = Vec::new();
    for path in paths {
        if !fs::metadata(&path).map_err(Error::io(&path))?.is_file() {
            let problem = "is not a file; give a pattern that matches only files, as `data/*.bin`";
            return Err(Error::bad_file(&path, problem));
        }
        let parts = path.iter().skip(shared_depth).map(|part| part.to_string_lossy());
        let name = Vec::from_iter(parts).join("/");
        found.push(Found { path, name });
    }
    Ok(found)
}

fn expand(pattern: &Path) -> Result<Vec<PathBuf>> {
    let invalid = |problem: &str| {
        Error::invalid(format_args!(
            "`{}` is neither a file nor a valid pattern: {problem}",
            pattern.display()
        ))
    };
    let text = pattern.to_str().ok_or_else(|| invalid("it is not UTF-8"))?;
    // The part that exists is meant literally, even if it is a directory such as `data[v2]`.
    let existing = pattern.ancestors().find(|ancestor| ancestor.exists());
    let (literal, rest) = text.split_at(existing.map_or(0, |path| path.as_os_str().len()));
    let escaped = Pattern::escape(literal) + rest;

    // As in a shell, `*` leaves out hidden files, such as those of a copy that is under way.
    let as_in_a_shell = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let escaped_pattern = Pattern::new(&escaped).map_err(|error| invalid(error.msg))?;
    let mut paths = Vec::new();
    for entry in glob::glob(&escaped).map_err(|error| invalid(error.msg))? {
        let path = entry
            .map_err(|error| Error::Io { path: error.path().to_owned(), cause: error.into() })?;
        // Filtered here, since `glob_with` panics on a name that is not UTF-8 under this option.
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
        if !is_hidden || escaped_pattern.matches_path_with(&path, as_in_a_shell) {
            paths.push(path);
        }
    }
    Ok(paths)
}

/// A hash of a few blocks, spread evenly from the file's start to its end. A small file counts whole.
/// It tells most other files apart at once, while the hash of the whole content may take a while.
pub fn sampled_hash(file: &File, size: u64) -> io::Result<u64> {
    let mut sample = vec![0; size.min(SAMPLED_BLOCKS * BLOCK_SIZE) as usize];
    if sample.len() as u64 == size {
        read_exact_at(file, &mut sample, 0)?;
    } else {
        let last_start = size - BLOCK_SIZE;
        let gaps = SAMPLED_BLOCKS - 1;
        for (number, block) in (0..).zip(sample.chunks_mut(BLOCK_SIZE as usize)) {
            let start = if number == gaps { last_start } else { last_start / gaps * number };
            read_exact_at(file, block, start)?;
        }
    }
    Ok(XxHash3_128::oneshot(&sample) as u64)
}

#[cfg(unix)]
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

/// This moves the file's cursor, so threads must not share the file.
#[cfg(not(unix))]
pub fn read_exact_at(mut file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    use std::io::{Read, Seek};
    file.seek(io::SeekFrom::Start(offset))?;
    file.read_exact(buffer)
}
