//! Tells what kind of file it is, and opens it.

use std::{collections::HashMap, io::BufReader, sync::Arc};

use candle_core::DType;
use rekindle_checkpoint::{Error, Result};
use safetensors::{Dtype, tensor::Metadata};
use zip::{CompressionMethod, ZipArchive, result::ZipError};

use crate::{
    file::{File, Storage},
    item::Item,
    pickle,
    tensor::View,
};

/// The most that safetensors readers accept.
const MAX_HEADER: u64 = 100_000_000;
/// The magic number of the format before PyTorch 1.6, as its first pickle has it.
const LEGACY: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub struct Content {
    pub root: Item,
    pub has_checksums: bool,
}

pub fn read(file: &File) -> Result<Content> {
    let start = file.read(0, 64)?;
    match &start[..] {
        [b'P', b'K', 3, 4, ..] => read_zip(file),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => read_safetensors(file, &start),
        _ if start.windows(LEGACY.len()).any(|window| window == LEGACY) => Err(file.unsupported(
            "is in PyTorch's legacy format, from before 1.6; load it in PyTorch, and save it again \
             with `torch.save`",
        )),
        _ if start.starts_with(b"version https://git-lfs") => {
            Err(file.unsupported("is a Git LFS pointer, and not the file; run `git lfs pull`"))
        }
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Err(file.unsupported("is compressed; unpack it first"))
        }
        [] => Err(file.damaged("is empty, so its save or its copy did not finish")),
        _ => Err(file.unsupported("is neither a `torch.save` file nor a safetensors file")),
    }
}

fn read_zip(file: &File) -> Result<Content> {
    let (entries, has_checksums) = list_zip(file)?;
    let read = |entry: &Storage| {
        if entry.size > pickle::MAX_SIZE {
            return Err(file.unsupported(format_args!("has a {:?} of over 64 MiB", entry.name)));
        }
        let mut bytes = vec![0; entry.size as usize];
        entry.read(0, &mut bytes).map(|()| bytes)
    };
    if entries
        .get("byteorder")
        .map(|entry| read(entry))
        .transpose()?
        .is_some_and(|o| o != b"little")
    {
        return Err(file.unsupported("is big-endian; save it again on a little-endian machine"));
    }
    let not_torch = || file.unsupported("is a zip file with no `data.pkl`; unpack it first");
    let bytes = read(entries.get("data.pkl").ok_or_else(not_torch)?)?;
    let storage =
        |(name, entry): (String, _)| Some((name.strip_prefix("data/")?.to_owned(), entry));
    let root = pickle::read(&bytes, &entries.into_iter().filter_map(storage).collect())
        .map_err(|why| file.unsupported(format_args!("has a pickle that cannot be read: {why}")))?;
    Ok(Content { root, has_checksums })
}

/// The entries, by their names below the archive's one folder, and whether they have CRCs.
fn list_zip(file: &File) -> Result<(HashMap<String, Arc<Storage>>, bool)> {
    let failed = |error: ZipError| {
        let own = if let ZipError::Io(io) = &error { io.get_ref() } else { None };
        own.and_then(|own| own.downcast_ref::<Error>()).cloned().unwrap_or_else(|| {
            file.damaged(format_args!(
                "is cut short or damaged, as when a save or a copy does not finish ({error}); use \
                 another copy"
            ))
        })
    };
    let mut zip = ZipArchive::new(BufReader::new(file.cursor())).map_err(failed)?;
    let (mut listed, mut is_packed) = (Vec::new(), false);
    for index in 0..zip.len() {
        let entry = zip.by_index_raw(index).map_err(failed)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if name.ends_with("/constants.pkl") {
            return Err(file.unsupported("is a TorchScript program; save its `state_dict()`"));
        }
        is_packed |= entry.compression() != CompressionMethod::Stored || entry.encrypted();
        listed.push((name, entry.data_start().unwrap_or(file.size), entry.size(), entry.crc32()));
    }
    // Only now, since a TorchScript program has compressed entries before the one that tells it.
    if is_packed {
        return Err(file.unsupported("is compressed, as no `torch.save` file is; unpack it first"));
    }
    // PyTorch can be told to write zeros in their place.
    let has_checksums = listed.iter().any(|(.., crc)| *crc != 0);
    let mut entries = HashMap::new();
    for (path, start, size, crc) in listed {
        let name = path.split_once('/').map_or(&*path, |(_, name)| name);
        let storage = Storage::new(file, name, start, size, has_checksums.then_some(crc))?;
        entries.insert(name.to_owned(), Arc::new(storage));
    }
    Ok((entries, has_checksums))
}

fn read_safetensors(file: &File, start: &[u8]) -> Result<Content> {
    let header_size = start.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    if header_size > MAX_HEADER {
        return Err(file.unsupported("has a header of over 100,000,000 bytes"));
    }
    let header = serde_json::from_slice::<Metadata>(&file.read(8, header_size as usize)?);
    let header = header.map_err(|error| {
        file.damaged(format_args!("is cut short or damaged in its header ({error}); copy it again"))
    })?;
    let mut entries = Vec::new();
    for (name, info) in header.tensors() {
        let (first, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
        let start = first.saturating_add(8 + header_size);
        let storage = Storage::new(file, &name, start, end - first, None)?;
        let was_bool = info.dtype == Dtype::BOOL;
        let item = match DType::try_from(if was_bool { Dtype::U8 } else { info.dtype }) {
            Ok(dtype) => {
                let mut view = View::whole(storage, dtype, info.shape.clone());
                view.was_bool = was_bool;
                Item::Tensor(view.into())
            }
            Err(_) => {
                Item::Unheld(format!("is of {}, which candle has no dtype for", info.dtype).into())
            }
        };
        entries.push((name.into(), item));
    }
    entries.sort_by(|(a, _): &(Arc<str>, _), (b, _)| a.cmp(b));
    Ok(Content { root: Item::Dict(entries), has_checksums: false })
}
