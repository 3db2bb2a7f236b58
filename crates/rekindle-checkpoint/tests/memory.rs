//! Saves and restores stream. This is a binary of its own, so that it can count every allocation.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rekindle_checkpoint::{
    Checkpointer, SaveOptions, Store, Value,
    candle_core::{DType, Device},
    candle_nn::{Init, VarMap},
    object_store::local::LocalFileSystem,
};

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[expect(unsafe_code, reason = "an allocator cannot be written without it")]
// SAFETY: both calls are passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The most that `work` allocates at one time, in MiB.
fn extra<T>(work: impl FnOnce() -> rekindle_checkpoint::Result<T>) -> usize {
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    work().unwrap();
    (PEAK.load(Relaxed) - before) >> 20
}

/// A snapshot is mapped and not allocated, so the system has to be asked. In MiB.
fn resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    line.trim().strip_suffix(" kB")?.parse().ok().map(|kib: usize| kib >> 10)
}

#[test]
fn no_save_or_restore_holds_a_second_copy_but_the_one_snapshot() -> anyhow::Result<()> {
    const SIZE: usize = 400;
    // One tensor is most of the state, so copying one tensor at a time would not pass.
    let mut weights = VarMap::new();
    for (name, size) in [("large", SIZE - 40), ("small", 40)] {
        weights.get(size << 18, name, Init::Const(1.), DType::F32, &Device::Cpu)?;
    }
    bulky_values_cost_about_their_text()?;
    let (direct, indirect) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let objects = Store::from_object_store(
        LocalFileSystem::new_with_prefix(&indirect).map(std::sync::Arc::new)?,
        "",
    )?;
    for (store, bound) in [(Store::open(&direct)?, 8), (objects, 200)] {
        let mut run = Checkpointer::new(&store, "test").keep_last(1).resume(&mut weights)?;
        // The second reads a share of the first back.
        for _ in 0..2 {
            assert!(extra(|| run.save(&weights)) <= bound, "{store}");
        }
        assert!(extra(|| store.head()?.unwrap().restore(&mut weights)) <= bound, "{store}");

        let before = resident();
        for _ in 0..2 {
            let options = SaveOptions::new().full_rewrite();
            assert!(
                extra(|| run.save_in_background(&weights, &options).and_then(|()| run.wait()))
                    <= bound,
                "{store}"
            );
        }
        if cfg!(target_os = "linux") {
            assert!(resident().unwrap() <= before.unwrap() + SIZE + 8 + bound, "{store}");
        }
    }
    Ok(())
}

/// Not a test of its own, since one that ran beside the other would disturb its count.
fn bulky_values_cost_about_their_text() -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let mut value = Value(vec![200_u8; 1 << 20]);
    let mut run = Checkpointer::open(&directory, "test")?.resume(&mut value)?;
    // Its text takes 4 MiB.
    assert!(extra(|| run.save(&value)) <= 20);

    let too_large = Value(vec![0_u8; 200 << 20]);
    let refuse = || {
        let error = run.save(&too_large).unwrap_err();
        assert!(error.to_string().contains("in a tensor"), "{error}");
        Ok(())
    };
    assert_eq!(extra(refuse), 0);
    Ok(())
}
