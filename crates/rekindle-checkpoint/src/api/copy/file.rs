//! One shard or segment on its way from store to store, checked against its manifest.

use std::io::{self, Read, Write};

use super::source::Source;
use crate::{
    Error, ErrorKind, Result,
    base::progress::Meter,
    format::{Hash, shard},
    pipeline::restore::Stored,
    storage::Storage,
};

pub struct Needed<'a> {
    pub key: String,
    pub size: u64,
    /// The newest checkpoint that names it, in the source.
    pub owner: &'a Stored,
    /// `None` for a shard, which has its hashes in the manifest's `files`.
    pub segment_hash: Option<Hash>,
}

/// Why bytes did not get through.
enum Fault {
    Read(io::Error),
    Checksum,
    Write(io::Error),
}

impl Needed<'_> {
    /// The file appears in `to` only if all its bytes were sound.
    pub fn copy(&self, source: &Source, to: &Storage, meter: &Meter) -> Result<()> {
        let mut produce = |out: &mut dyn Write| match self.pass_on(source, out, meter) {
            Ok(()) => Ok(()),
            Err(Fault::Write(error)) => Err(error),
            // `Storage::failed` unwraps these again.
            Err(Fault::Read(error)) => Err(io::Error::other(self.unreadable(error))),
            Err(Fault::Checksum) => Err(io::Error::other(self.damaged())),
        };
        let uploaded = to.backend.upload_atomically(&self.key, self.size, &mut produce);
        uploaded.map_err(|error| to.failed("write", &self.key, error))
    }

    pub fn has_its_size_in(&self, storage: &Storage) -> Result<bool> {
        Ok(storage.size(&self.key)? == Some(self.size))
    }

    /// Reads all of it.
    pub fn is_sound_in(&self, storage: &Storage, meter: &Meter) -> Result<bool> {
        if !self.has_its_size_in(storage)? {
            return Ok(false);
        }
        let source = Source::Stored { storage, key: &self.key, size: self.size };
        match self.pass_on(&source, &mut io::sink(), meter) {
            Ok(()) => Ok(true),
            Err(Fault::Checksum) => Ok(false),
            Err(Fault::Read(error) | Fault::Write(error)) => {
                Err(storage.failed("read", &self.key, error))
            }
        }
    }

    fn pass_on(&self, source: &Source, out: &mut dyn Write, meter: &Meter) -> Result<(), Fault> {
        let mut reader = source.reader().map_err(Fault::Read)?;
        let mut pass_on_piece = |size: u64, piece: &mut Vec<u8>| {
            piece.clear();
            reader.by_ref().take(size).read_to_end(piece).map_err(Fault::Read)?;
            if piece.len() as u64 != size {
                return Err(Fault::Read(io::ErrorKind::UnexpectedEof.into()));
            }
            out.write_all(piece).map_err(Fault::Write)?;
            meter.advance(size);
            Ok(Hash::of(piece))
        };
        let require = |is_sound: bool| if is_sound { Ok(()) } else { Err(Fault::Checksum) };
        let mut piece = Vec::new();
        if let Some(hash) = self.segment_hash {
            return require(pass_on_piece(self.size, &mut piece)? == hash);
        }

        let manifest = &self.owner.manifest;
        let file = &manifest.files[&self.key];
        require(pass_on_piece(file.header_size, &mut piece)? == file.header)?;
        let ranges = shard::chunk_ranges(&piece, file.size, manifest.chunk_size);
        let mut hashes = Vec::new();
        for (start, end) in ranges.ok_or(Fault::Checksum)? {
            hashes.push(pass_on_piece(end - start, &mut piece)?);
        }
        require(Hash::of_hashes(&hashes) == file.data)
    }

    fn unreadable(&self, error: io::Error) -> Error {
        // A server refuses a range beyond the end, and NFS calls a deleted file stale.
        let error = match self.owner.storage.size(&self.key) {
            Ok(None) => io::ErrorKind::NotFound.into(),
            Ok(Some(size)) if size < self.size => io::ErrorKind::UnexpectedEof.into(),
            _ => error,
        };
        self.owner.unreadable(&self.key, error)
    }

    /// Reads the file again, so that the error can name the tensor.
    fn damaged(&self) -> Error {
        let mut held = Vec::new();
        for (component, name, tensor) in self.owner.manifest.tensors() {
            if tensor.slices.iter().any(|slice| slice.file == self.key) {
                held.push(((component, name), None));
            }
        }
        match self.owner.check_bytes(held.into_iter()) {
            Err(error) if error.kind() == ErrorKind::Corrupt => error,
            _ => self.owner.storage.corrupt(&self.key, "fails its checksum"),
        }
    }
}
