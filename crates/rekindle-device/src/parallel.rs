//! The one pool of threads that rekindle's arithmetic runs on, which is candle's own.

use std::sync::LazyLock;
use std::{cell::Cell, ops::Range};

use candle_core::utils::barrier_pool;
use parking_lot::Mutex;

thread_local! {
    static IS_WORKING: Cell<bool> = const { Cell::new(false) };
}

/// How many threads a call of [`for_each`] from here would have.
pub fn threads() -> usize {
    // The pool takes one job at a time, so a job within a job would wait for ever.
    if IS_WORKING.get() { 1 } else { barrier_pool().n_workers() + 1 }
}

/// Calls `work` on each item, on the caller's thread and those of candle's element-wise operations.
///
/// Those spin for a while after each job. So they start at once, and threads of any other pool
/// would have to fight them for the cores.
pub fn for_each<T>(items: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    if items.len() <= 1 || threads() == 1 {
        return items.for_each(work);
    }
    let queue = Mutex::new(items);
    barrier_pool().execute(|_| {
        IS_WORKING.set(true);
        loop {
            // Not a `while let`, which would hold the lock during the work.
            let next = queue.lock().next();
            let Some(item) = next else { break };
            work(item);
        }
        IS_WORKING.set(false);
    });
}

/// Compiles `work` once for each width of register, and runs the widest that the processor has.
/// That reaches only what is inlined into it, so mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    instruction_set().dispatch(work)
}

/// The widest vector instructions of this processor. If `REKINDLE_NO_AVX512` is set, it leaves out those.
pub fn instruction_set() -> pulp::Arch {
    static CHOSEN: LazyLock<pulp::Arch> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if std::env::var_os("REKINDLE_NO_AVX512").is_some() {
            return pulp::x86::V3::try_new().map_or(pulp::Arch::Scalar, pulp::Arch::V3);
        }
        pulp::Arch::new()
    });
    *CHOSEN
}

/// Cuts a range into pieces of `size`. The last may be shorter.
#[inline(always)]
pub fn ranges(
    whole: Range<usize>,
    size: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let end = whole.end;
    whole.step_by(size).map(move |start| start..end.min(start + size))
}
