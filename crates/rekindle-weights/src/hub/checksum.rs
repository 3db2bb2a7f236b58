//! Checks a file against its `ETag` on the hub, which is a hash of its content.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the file has the hash that `etag` is. A mirror's tag may be no hash, and gives `None`.
pub fn matches(path: &Path, etag: &str) -> io::Result<Option<bool>> {
    let etag = etag.to_ascii_lowercase();
    if is_hex(&etag, 64) {
        return Ok(Some(hash(&SHA256, "", path)? == etag));
    }
    if !is_hex(&etag, 40) {
        return Ok(None);
    }
    // A small file's tag is its id in git. Some mirrors hash the content alone.
    let git_header = format!("blob {}\0", path.metadata()?.len());
    let sha1 = &SHA1_FOR_LEGACY_USE_ONLY;
    Ok(Some(hash(sha1, &git_header, path)? == etag || hash(sha1, "", path)? == etag))
}

/// The hash of `header` and then the file, in hexadecimal.
fn hash(algorithm: &'static Algorithm, header: &str, path: &Path) -> io::Result<String> {
    let mut hasher = Context::new(algorithm);
    hasher.update(header.as_bytes());
    let mut file = File::open(path)?;
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
