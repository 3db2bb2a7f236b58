//! A job whose ranks are threads.

use std::{ops::Range, sync::mpsc, thread};

use rekindle_checkpoint::{runtime::Rank, state::Placement};

use super::*;

/// Runs `work` on each rank. An all-gather fails once a rank that it waits for has ended.
pub fn job<T: Send>(world_size: usize, work: impl Fn(Rank, Ranks) -> T + Sync) -> Vec<T> {
    let channels = || (0..world_size).map(|_| mpsc::channel::<Vec<u8>>()).unzip();
    let (outboxes, lines): (Vec<Vec<_>>, Vec<Vec<_>>) = (0..world_size).map(|_| channels()).unzip();
    let mut lines = Vec::from_iter(lines.into_iter().map(Vec::into_iter));
    thread::scope(|scope| {
        let start = |(index, outbox): (usize, Vec<mpsc::Sender<_>>)| {
            let inbox = Vec::from_iter(lines.iter_mut().flat_map(Iterator::next));
            let (rank, work) = (Rank::new(index, world_size).unwrap(), &work);
            scope.spawn(move || {
                let own_thread = thread::current().id();
                let ranks = Ranks::new(rank, move |bytes| {
                    assert_eq!(thread::current().id(), own_thread);
                    outbox.iter().for_each(|line| _ = line.send(bytes.to_vec()));
                    inbox.iter().map(|line| Ok(line.recv()?)).collect()
                });
                work(rank, ranks)
            })
        };
        let threads = Vec::from_iter(outboxes.into_iter().enumerate().map(start));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// One rank's tensors, as the model.
#[derive(Default)]
pub struct Placed(pub Vec<(String, Tensor, Placement)>);

impl Placed {
    pub fn with(mut self, name: &str, tensor: &Tensor, placement: Placement) -> Self {
        self.0.push((name.into(), tensor.force_contiguous().unwrap(), placement));
        self
    }

    pub fn with_slice(self, name: &str, whole: &Tensor, dim: usize, range: Range<usize>) -> Self {
        let placement = Placement::Sliced { dim, start: range.start, total: whole.dims()[dim] };
        self.with(name, &whole.narrow(dim, range.start, range.len()).unwrap(), placement)
    }

    /// The same, as a new process has it.
    pub fn blank(&self) -> Self {
        Self(
            self.0
                .iter()
                .map(|(name, t, how)| (name.clone(), t.zeros_like().unwrap(), *how))
                .collect(),
        )
    }

    pub fn values(&self) -> Vec<Vec<f32>> {
        self.0.iter().map(|(_, tensor, _)| values(tensor)).collect()
    }
}

impl Stateful for Placed {
    fn state(&self) -> state::Result<State> {
        Ok(self.0.iter().fold(State::new(), |state, (name, tensor, placement)| {
            state.tensor(name, tensor, Role::Trainable).place(name, *placement)
        }))
    }

    fn restore(&mut self, _: &Restored<'_>) -> state::Result<()> {
        Ok(())
    }
}

/// A tensor whose elements all differ.
pub fn counting(shape: &[usize]) -> Tensor {
    let len = shape.iter().product::<usize>() as u32;
    Tensor::from_iter((1..=len).map(|value| value as f32), CPU).unwrap().reshape(shape).unwrap()
}

/// Has a job save once, and returns what each rank was told.
pub fn save_on<S: Stateful>(
    store: &Store,
    world_size: usize,
    state: impl Fn(Rank) -> S + Sync,
) -> Vec<rekindle_checkpoint::Result<CheckpointInfo>> {
    job(world_size, |rank, ranks| {
        writer(store).resume_with_ranks(ranks, &mut state(rank))?.save(&state(rank))
    })
}
