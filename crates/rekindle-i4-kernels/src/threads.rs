use std::{
    hint,
    num::NonZeroUsize,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

/// The multiplications that are worth waking a thread for: about 20 µs of them.
const WORK_PER_THREAD: u64 = 1 << 22;
/// About as long as it takes to wake a thread.
const SPINS: usize = 2000;

/// How many threads to use; `None` goes by the amount of work.
#[derive(Clone, Copy, Debug)]
pub struct Threads(pub Option<NonZeroUsize>);

impl Threads {
    /// Runs the tasks on this thread and, if they take `work` multiplications or more, on rayon's.
    pub fn run<T>(
        self,
        work: u64,
        tasks: impl ExactSizeIterator<Item = T> + Send,
        run: impl Fn(T) + Sync,
    ) {
        let threads = match (self.0, work / WORK_PER_THREAD) {
            (Some(threads), _) => threads.get(),
            (None, 0 | 1) => 1,
            (None, worthwhile) => worthwhile.min(rayon::current_num_threads() as u64) as usize,
        };
        let helpers = threads.min(tasks.len()).saturating_sub(1);
        if helpers == 0 {
            return tasks.for_each(run);
        }
        let (tasks, busy) = (Mutex::new(tasks), AtomicUsize::new(helpers));
        let drain = || std::iter::from_fn(|| tasks.lock().next()).for_each(&run);
        rayon::in_place_scope(|scope| {
            for _ in 0..helpers {
                scope.spawn(|_| {
                    drain();
                    busy.fetch_sub(1, Relaxed);
                });
            }
            drain();
            // The scope would go to sleep for helpers that are a moment from done.
            (0..SPINS).take_while(|_| busy.load(Relaxed) > 0).for_each(|_| hint::spin_loop());
        });
    }
}
