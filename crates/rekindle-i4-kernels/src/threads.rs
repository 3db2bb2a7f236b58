//! Shares tasks between the caller's thread and those of a pool.

use std::num::NonZeroUsize;

use parking_lot::Mutex;

/// The multiplications that are worth waking a thread for: about 20 µs of them.
const WORK_PER_THREAD: u64 = 1 << 22;

/// How many threads to use; `None` goes by the amount of work.
#[derive(Clone, Copy, Debug)]
pub struct Threads(pub Option<NonZeroUsize>);

impl Threads {
    /// Runs the tasks on this thread and, if that is worthwhile, on the pool's. Together they take
    /// about as long as `work` multiplications.
    pub fn run<T>(
        self,
        work: u64,
        tasks: impl ExactSizeIterator<Item = T> + Send,
        run: impl Fn(T) + Sync,
    ) {
        let threads = self.count(work).min(tasks.len());
        if threads <= 1 {
            for task in tasks {
                run(task);
            }
            return;
        }

        let queue = Mutex::new(tasks);
        // A closure of its own, so that the lock is released before the task runs.
        let next_task = || queue.lock().next();
        pool::run_on(threads, || {
            while let Some(task) = next_task() {
                run(task);
            }
        });
    }

    /// The number of threads for `work` multiplications.
    fn count(self, work: u64) -> usize {
        if let Some(threads) = self.0 {
            return threads.get();
        }
        let worthwhile = work / WORK_PER_THREAD;
        if worthwhile <= 1 {
            // Asking the pool for its size would start it.
            return 1;
        }
        worthwhile.min(pool::size() as u64) as usize
    }
}

/// Beside candle, a second pool would fight its spinning threads for the cores.
#[cfg(feature = "candle")]
mod pool {
    pub use rekindle_device::parallel::threads as size;

    pub fn run_on(threads: usize, work: impl Fn() + Sync) {
        rekindle_device::parallel::for_each(0..threads, |_| work());
    }
}

#[cfg(not(feature = "candle"))]
mod pool {
    use std::{
        hint,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    pub use rayon::current_num_threads as size;

    /// About as long as it takes to wake a thread.
    const SPINS: usize = 2000;

    pub fn run_on(threads: usize, work: impl Fn() + Sync) {
        // This thread is one of them.
        let workers = threads - 1;
        let busy_workers = AtomicUsize::new(workers);
        rayon::in_place_scope(|scope| {
            for _ in 0..workers {
                scope.spawn(|_| {
                    work();
                    busy_workers.fetch_sub(1, Relaxed);
                });
            }
            work();

            // Spin briefly, or the scope would go to sleep for workers that are almost done.
            for _ in 0..SPINS {
                if busy_workers.load(Relaxed) == 0 {
                    break;
                }
                hint::spin_loop();
            }
        });
    }
}
