use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use super::{Reader, aligned_buffer, cache, enable_for_read, enable_for_write, or_buffered, write};
use crate::storage::local::buffered;

const MIB: usize = 1 << 20;

/// Beside the test's own executable, since the usual temporary directory is often in memory.
fn directory_on_disk() -> tempfile::TempDir {
    tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap()
}

fn random_bytes(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes
}

/// Returns whether the file system took the flag.
fn write_directly(path: &Path, bytes: &[u8]) -> bool {
    let file = File::create(path).unwrap();
    let is_direct = enable_for_write(&file, bytes.len() as u64);
    let mut produce = |out: &mut dyn Write| {
        for piece in bytes.chunks(MIB + 7) {
            out.write_all(piece)?;
        }
        Ok(())
    };
    write(&file, bytes.len() as u64, &mut produce).unwrap();
    is_direct
}

#[test]
fn files_of_any_size_are_written_and_read_back_exactly() {
    let directory = directory_on_disk();
    let path = directory.path().join("shard");
    for size in [MIB, MIB + 1, 4 * MIB - 1, 4 * MIB, 8 * MIB + 4096, 13 * MIB + 5] {
        let bytes = random_bytes(size);
        write_directly(&path, &bytes);
        // The last range reaches past the end of the file.
        for (start, end) in [(0, size), (4095, size - 1), (size - 1, size), (9, size + 2 * MIB)] {
            let file = File::open(&path).unwrap();
            let _ = super::set_direct(&file, true);
            let mut read = Vec::new();
            Reader::new(file, start as u64..end as u64).unwrap().read_to_end(&mut read).unwrap();
            assert!(read == bytes[start..end.min(size)], "{start}..{end} of {size}");
        }
        assert!(fs::read(&path).unwrap() == bytes, "{size}");
    }
}

#[test]
fn a_file_system_without_direct_io_gets_the_same_bytes() {
    let directory = directory_on_disk();
    let path = directory.path().join("shard");
    let bytes = random_bytes(9 * MIB + 3);
    buffered::write(&File::create(&path).unwrap(), &mut |out| out.write_all(&bytes)).unwrap();
    assert!(fs::read(&path).unwrap() == bytes);
}

#[test]
fn a_request_that_is_refused_goes_through_the_page_cache() {
    let directory = directory_on_disk();
    let path = directory.path().join("shard");
    let file = File::create(&path).unwrap();
    enable_for_write(&file, MIB as u64);
    // No disk takes this alignment.
    or_buffered(&file, || file.write_all_at(b"abc", 1)).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"\0abc");
}

#[test]
fn the_failure_of_either_side_is_the_one_that_is_reported() {
    let bytes = random_bytes(13 * MIB);
    let full_disk = File::options().write(true).open("/dev/full").unwrap();
    let error = write(&full_disk, 13 << 20, &mut |out| out.write_all(&bytes)).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);

    let mut fail_halfway = |out: &mut dyn Write| {
        out.write_all(&bytes[..5 * MIB])?;
        Err(io::ErrorKind::InvalidData.into())
    };
    let error = write(&tempfile::tempfile().unwrap(), 13 << 20, &mut fail_halfway).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}

#[test]
#[ignore = "needs a disk with direct I/O under the target directory"]
fn direct_io_leaves_the_page_cache_alone_and_a_read_uses_what_is_there() {
    let directory = directory_on_disk();
    let path = directory.path().join("shard");
    assert!(write_directly(&path, &random_bytes(8 * MIB)));
    let range = 100..4 * MIB as u64;

    let file = File::open(&path).unwrap();
    assert!(enable_for_read(&file, &range));
    io::copy(&mut Reader::new(file, range.clone()).unwrap(), &mut io::sink()).unwrap();
    assert!(!cache::holds_most_of(&File::open(&path).unwrap(), &range));

    fs::read(&path).unwrap();
    assert!(!enable_for_read(&File::open(&path).unwrap(), &range));
}

#[test]
fn a_buffer_is_left_out_of_a_fork() {
    let buffer = aligned_buffer(4 * MIB).unwrap();
    let address = buffer.as_ptr() as usize;
    let holds_buffer = |line: &str| {
        let range = line.split(' ').next().and_then(|range| range.split_once('-'));
        let Some((start, end)) = range else { return false };
        let parse = |digits| usize::from_str_radix(digits, 16).unwrap_or(0);
        (parse(start)..parse(end)).contains(&address)
    };
    let mappings = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = mappings.lines().skip_while(|line| !holds_buffer(line));
    let flags = lines.find(|line| line.starts_with("VmFlags:")).unwrap();
    assert!(flags.split(' ').any(|flag| flag == "dc"), "{flags}");
}
