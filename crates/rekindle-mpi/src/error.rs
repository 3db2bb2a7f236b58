use rekindle_runtime::candle_core;

/// Why MPI cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A process can start MPI only once.
    #[error("MPI has been started already; give its communicator to `Mpi::new`")]
    AlreadyStarted,

    /// MPI allows the process only one thread, and saves and kernels need more.
    #[error(
        "MPI has granted only MPI_THREAD_SINGLE, and training needs MPI_THREAD_FUNNELED; start it with \
         `mpi::initialize_with_threading(Threading::Funneled)`, and use a build of MPI that has threads"
    )]
    SingleThreaded,

    /// The launcher does not speak MPI's protocol, so each process would train alone.
    #[error(
        "the launcher has started {launched} processes, and MPI sees only this one; start them with \
         `mpirun`, or with `srun --mpi=pmix`"
    )]
    #[non_exhaustive]
    NotJoined {
        /// How many the launcher's variables speak of.
        launched: usize,
    },

    /// A call came from another thread than the one that made the [`Mpi`](crate::Mpi).
    #[error("an `Mpi` works only on the thread that made it; train on that thread")]
    OtherThread,

    /// A call came after the end of MPI.
    #[error("MPI has been finalised; finish the run within `Mpi::run`")]
    Finalized,

    /// The ranks' messages together are longer than MPI can count.
    #[error("the ranks have sent {size} bytes, and an all-gather takes at most 2 GiB")]
    #[non_exhaustive]
    TooLarge {
        /// Their total.
        size: u64,
    },

    /// The rank is unclear.
    #[error(transparent)]
    Rank(#[from] rekindle_runtime::Error),
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}
