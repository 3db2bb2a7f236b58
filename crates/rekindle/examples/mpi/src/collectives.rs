//! All that this program asks of MPI is one all-gather.

use mpi::{datatype::PartitionMut, topology::SimpleCommunicator, traits::*};
use rekindle_train::candle_core::{Result, Tensor};

/// What each rank has, in the order of the ranks.
pub fn all_gather<T: Equivalence + Clone + Default>(
    world: &SimpleCommunicator,
    own: &[T],
) -> Vec<Vec<T>> {
    let mut counts = vec![0; world.size() as usize];
    world.all_gather_into(&(own.len() as i32), &mut counts[..]);
    let starts = Vec::from_iter((0..counts.len()).map(|rank| counts[..rank].iter().sum::<i32>()));
    let mut all = vec![T::default(); counts.iter().sum::<i32>() as usize];
    world.all_gather_varcount_into(
        own,
        &mut PartitionMut::new(&mut all[..], &counts[..], &starts[..]),
    );
    starts
        .iter()
        .zip(&counts)
        .map(|(&start, &count)| all[start as usize..][..count as usize].to_vec())
        .collect()
}

/// Sums in the order of the ranks. An all-reduce picks its own order, and with it the last bits.
pub fn sum(world: &SimpleCommunicator, own: &Tensor) -> Result<Tensor> {
    let all = all_gather(world, &own.flatten_all()?.to_vec1::<f32>()?);
    all.into_iter().try_fold(own.zeros_like()?, |sum, part| {
        sum + Tensor::from_vec(part, own.shape(), own.device())?
    })
}

/// The rows of all ranks, as a tensor like `whole`.
pub fn join_rows(world: &SimpleCommunicator, own: &Tensor, whole: &Tensor) -> Result<Tensor> {
    let all = all_gather(world, &own.flatten_all()?.to_vec1::<f32>()?);
    Tensor::from_vec(all.concat(), whole.shape(), whole.device())
}
