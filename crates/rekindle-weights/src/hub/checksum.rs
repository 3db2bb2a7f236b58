//! Checks a file against its `ETag` on the hub, which is a hash of its content.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the file has the hash that `etag` is. A mirror's tag may be no hash, and gives `None`.
pub fn matches(path: &Path, etag: &str) -> io::Result<Option<bool>> {
    let mut file = File::open(path)?;
    let mut hasher = if is_hex(etag, 64) {
        Context::new(&SHA256)
    } else if is_hex(etag, 40) {
        // A small file's tag is its id in git.
        let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        hasher.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        hasher
    } else {
        return Ok(None);
    };
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    let digest = hasher.finish();
    let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(Some(found.eq_ignore_ascii_case(etag)))
}
