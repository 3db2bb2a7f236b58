#![doc = include_str!("../README.md")]

mod error;
mod exchange;

use std::{error::Error as StdError, fmt, mem::ManuallyDrop, sync::Arc};

pub use error::Error;
pub use mpi;
use mpi::{Threading, environment, topology::SimpleCommunicator, traits::Communicator};
pub use rekindle_runtime as runtime;
use rekindle_runtime::{
    Collectives, Rank,
    candle_core::{DType, Tensor, WithDType},
};
use send_wrapper::SendWrapper;

type BoxError = Box<dyn StdError + Send + Sync>;

/// rekindle and candle have threads, but none of them calls MPI.
const THREADING: Threading = Threading::Funneled;

/// One rank's [`Collectives`] over an MPI communicator. Clones share it, and work only on the thread
/// that made it.
#[derive(Clone)]
pub struct Mpi {
    rank: Rank,
    /// It is never freed: that is a collective call, which a rank that has failed cannot make.
    communicator: Arc<SendWrapper<&'static SimpleCommunicator>>,
}

impl Mpi {
    /// Starts MPI, and runs `job` as one rank of all that the launcher has started. Without a
    /// launcher it is the only one.
    ///
    /// MPI is finalised only if `job` succeeds, since that waits for the other ranks. After an error
    /// or a panic, let the process end: the launcher then ends the others.
    ///
    /// # Errors
    ///
    /// If `job` fails, MPI has been started before, it does not allow threads, or it has not joined
    /// the launcher's processes.
    pub fn run<T, E: From<Error>>(job: impl FnOnce(Self) -> Result<T, E>) -> Result<T, E> {
        let started = mpi::initialize_with_threading(THREADING);
        // `new` checks the level that was granted.
        let (universe, _) = started.ok_or(Error::AlreadyStarted)?;
        let universe = ManuallyDrop::new(universe);
        let mpi = Self::new(universe.world())?;

        let launched = Rank::from_env().map_err(Error::Rank)?.world_size();
        if launched > 1 && mpi.rank.world_size() == 1 {
            return Err(Error::NotJoined { launched }.into());
        }
        let result = job(mpi)?;
        drop(ManuallyDrop::into_inner(universe));
        Ok(result)
    }

    /// For a program that starts and ends MPI itself. All ranks of `communicator` call this.
    ///
    /// ```
    /// use rekindle_mpi::{Error, Mpi, mpi};
    ///
    /// // Ask for `Threading::Funneled`: MPI's default level allows a process only one thread.
    /// let universe = mpi::initialize().expect("MPI has not been started yet");
    /// assert!(matches!(Mpi::new(universe.world()), Err(Error::SingleThreaded)));
    /// ```
    ///
    /// # Errors
    ///
    /// If MPI was started with less than [`Threading::Funneled`], or this process is not one of the
    /// communicator's ranks.
    pub fn new(communicator: SimpleCommunicator) -> Result<Self, Error> {
        if environment::threading_support() < THREADING {
            return Err(Error::SingleThreaded);
        }
        let local = communicator.split_shared(communicator.rank()).rank();
        let rank = Rank::new(communicator.rank() as usize, communicator.size() as usize)?;
        let communicator: &'static SimpleCommunicator = Box::leak(Box::new(communicator));
        Ok(Self {
            rank: rank.with_local(local as usize),
            communicator: Arc::new(SendWrapper::new(communicator)),
        })
    }

    fn communicator(&self) -> Result<&SimpleCommunicator, Error> {
        if !self.communicator.valid() {
            return Err(Error::OtherThread);
        }
        if environment::is_finalized() {
            return Err(Error::Finalized);
        }
        Ok(&self.communicator)
    }

    fn sum_as<T: WithDType + exchange::Summable>(
        &self,
        values: &Tensor,
    ) -> Result<Tensor, BoxError> {
        let mut on_host = values.to_vec1::<T>()?;
        exchange::sum_in_order(self.communicator()?, &mut on_host);
        Ok(Tensor::from_vec(on_host, values.shape(), values.device())?)
    }
}

impl Collectives for Mpi {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, BoxError> {
        Ok(exchange::all_gather(self.communicator()?, bytes)?)
    }

    fn sum(&self, values: &Tensor) -> Result<Tensor, BoxError> {
        match values.dtype() {
            DType::F64 => self.sum_as::<f64>(values),
            _ => self.sum_as::<f32>(values),
        }
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mpi").field("rank", &self.rank).finish_non_exhaustive()
    }
}
