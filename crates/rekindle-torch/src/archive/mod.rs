//! Detects the format of a file, and opens it.

mod safetensors_file;
mod torch_zip;

use std::collections::HashMap;

use rekindle_checkpoint::Result;

use crate::{file::File, item::Item};

/// Enough of a file's start to tell every format.
const PREFIX_SIZE: usize = 64;
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const GIT_LFS_MAGIC: &[u8] = b"version https://git-lfs";
/// The magic number of the format before PyTorch 1.6, as its first pickle has it.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// What a checkpoint holds. The bytes of its tensors have not been read yet.
pub struct Content {
    pub root: Item,
    pub has_checksums: bool,
}

/// The metadata of a safetensors file. Other formats have none.
pub fn metadata(file: &File) -> Result<HashMap<String, String>> {
    let Some(header_size) = safetensors_file::header_size(&file.read(0, PREFIX_SIZE)?) else {
        return Ok(HashMap::new());
    };
    let header = safetensors_file::read_header(file, header_size)?;
    Ok(header.metadata().clone().unwrap_or_default())
}

pub fn read(file: &File) -> Result<Content> {
    let prefix = file.read(0, PREFIX_SIZE)?;
    if prefix.starts_with(ZIP_MAGIC) {
        return torch_zip::read(file);
    }
    if let Some(header_size) = safetensors_file::header_size(&prefix) {
        return safetensors_file::read(file, header_size);
    }

    // The file cannot be imported. What follows only chooses the most helpful message.
    if prefix.windows(LEGACY_MAGIC.len()).any(|window| window == LEGACY_MAGIC) {
        return Err(file.unsupported(
            "is in PyTorch's legacy format, from before 1.6; load it in PyTorch, and save it again \
             with `torch.save`",
        ));
    }
    if prefix.starts_with(GIT_LFS_MAGIC) {
        return Err(file.unsupported("is a Git LFS pointer, and not the file; run `git lfs pull`"));
    }
    if prefix.starts_with(GZIP_MAGIC) || prefix.starts_with(ZSTD_MAGIC) {
        return Err(file.unsupported("is compressed; unpack it first"));
    }
    if prefix.is_empty() {
        return Err(file.corrupt("is empty, so its save or its copy did not finish"));
    }
    Err(file.unsupported("is neither a `torch.save` file nor a safetensors file"))
}
