//! Tunes the C library's allocator, if the program asks for that.

/// Has glibc's `malloc` keep freed memory for reuse, in the whole process. Call it at the start of a
/// program that trains on the CPU.
///
/// A step frees all its tensors at its end. By default glibc then hands their memory back to the
/// system, and the next step spends up to a fifth of its time on faulting it in again. The peak stays
/// the same, but the process no longer shrinks. With any other C library this does nothing.
#[cfg_attr(
    all(target_os = "linux", target_env = "gnu"),
    expect(unsafe_code, reason = "`mallopt` has no safe wrapper")
)]
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these set two limits under the allocator's own lock, and any value is sound.
    unsafe {
        // The most that glibc accepts. Larger blocks still go straight back.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}
