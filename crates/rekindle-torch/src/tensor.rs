//! A tensor as the source has it: a view of a storage, with any offset and strides.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use rekindle_checkpoint::{Error, Result};
use rekindle_state::raw::memory;

use crate::file::{Storage, WINDOW};

const MAX_RANK: usize = 32;
/// A view that repeats its elements is stored with each repeat, so a small file could ask for much.
const MAX_EXPANDED_SIZE: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub struct View {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub was_bool: bool,
    storage: Arc<Storage>,
    /// The first byte.
    start: u64,
    /// Empty if the bytes are in order.
    axes: Vec<Axis>,
}

/// A dimension, with its steps in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Axis {
    len: usize,
    source_step: usize,
    step: usize,
}

impl View {
    /// A tensor that fills its storage.
    pub fn whole(storage: Storage, dtype: DType, shape: Vec<usize>) -> Self {
        Self { dtype, shape, was_bool: false, storage: storage.into(), start: 0, axes: Vec::new() }
    }

    /// `offset` and `strides` are in elements.
    pub fn strided(
        storage: &Arc<Storage>,
        dtype: DType,
        offset: usize,
        shape: Vec<usize>,
        strides: &[usize],
    ) -> Result<Self, &'static str> {
        const OUTSIDE: &str = "a tensor lies outside its storage";
        if shape.len() != strides.len() || shape.len() > MAX_RANK {
            return Err("a tensor has over 32 dimensions, or not one stride for each");
        }
        let nonzero = Vec::from_iter(shape.iter().map(|len| *len.max(&1)));
        memory::checked_size(dtype, &nonzero).ok_or("a tensor is too large")?;
        let mut view = Self {
            dtype,
            shape,
            was_bool: false,
            storage: storage.clone(),
            start: 0,
            axes: Vec::new(),
        };
        if view.shape.contains(&0) {
            return Ok(view);
        }
        let width = dtype.size_in_bytes();
        let start = offset.checked_mul(width).ok_or(OUTSIDE)?;
        let (mut size, mut last) = (width, start);
        for (&len, stride) in view.shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            let source_step = stride.checked_mul(width).ok_or(OUTSIDE)?;
            let reach = source_step.checked_mul(len - 1);
            last = reach.and_then(|reach| last.checked_add(reach)).ok_or(OUTSIDE)?;
            view.axes.insert(0, Axis { len, source_step, step: size });
            size *= len;
        }
        if (last as u64).saturating_add(width as u64) > storage.size {
            return Err(OUTSIDE);
        }
        if size as u64 > storage.size.max(MAX_EXPANDED_SIZE) {
            return Err("a tensor repeats its elements to over 1 GiB");
        }
        if view.axes.iter().all(|axis| axis.source_step == axis.step) {
            view.axes.clear();
        }
        view.start = start as u64;
        Ok(view)
    }

    /// Equal for two names of one tensor.
    pub fn identity(&self) -> impl Ord + use<> {
        let Self { dtype, shape, storage, start, axes, .. } = self.clone();
        (Arc::as_ptr(&storage).addr(), start, dtype.as_str(), shape, axes)
    }

    pub fn load(&self) -> Result<Tensor> {
        let tensor = memory::allocate(self.dtype, &self.shape, &Device::Cpu)?;
        let whole = 0..memory::size(&tensor);
        memory::fill::<Error>(&tensor, whole, &mut Vec::new(), |out| match self.axes.is_empty() {
            true => self.storage.read(self.start, out),
            false => self.gather(self.start, self.axes.clone(), out),
        })?;
        Ok(tensor)
    }

    /// Halves the view until its part of the storage fits the window.
    fn gather(&self, start: u64, mut axes: Vec<Axis>, out: &mut [u8]) -> Result<()> {
        let (width, reach) =
            (self.dtype.size_in_bytes(), |axis: &Axis| (axis.len - 1) * axis.source_step);
        let extent = width + axes.iter().map(reach).sum::<usize>();
        let widest = (0..axes.len()).max_by_key(|index| reach(&axes[*index]));
        let Some(widest) = widest.filter(|_| extent > WINDOW) else {
            let mut window = vec![0; extent];
            self.storage.read(start, &mut window)?;
            copy(&axes, width, &window, out);
            return Ok(());
        };
        let Axis { len, source_step, step } = axes[widest];
        axes[widest].len = len / 2;
        self.gather(start, axes.clone(), out)?;
        axes[widest].len = len - len / 2;
        self.gather(start + (len / 2 * source_step) as u64, axes, &mut out[len / 2 * step..])
    }
}

fn copy(axes: &[Axis], width: usize, source: &[u8], out: &mut [u8]) {
    let Some((axis, inner)) = axes.split_first() else {
        return out[..width].copy_from_slice(&source[..width]);
    };
    for index in 0..axis.len {
        copy(inner, width, &source[index * axis.source_step..], &mut out[index * axis.step..]);
    }
}

#[cfg(test)]
mod tests {
    use rekindle_checkpoint::raw::Folder;

    use super::*;
    use crate::file::File;

    #[test]
    fn a_view_that_reaches_past_the_window_is_gathered_exactly() -> anyhow::Result<()> {
        let (rows, columns) = (2101, 2111);
        let values = Vec::from_iter(0..(rows * columns) as u32);
        let path = tempfile::NamedTempFile::new()?;
        std::fs::write(&path, Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())))?;
        let (folder, key) = Folder::open(path.path(), &[])?;
        let file = File::open(&folder, &key.unwrap())?;
        assert!(file.size > WINDOW as u64);
        let storage = Storage::new(&file, "0", 0, file.size, None)?.into();

        // Three columns, far apart, as rows.
        let view = View::strided(&storage, DType::U32, 5, vec![3, rows], &[1000, columns]).unwrap();
        let column = |index: usize| {
            Vec::from_iter(values[5 + 1000 * index..].iter().step_by(columns).copied())
        };
        assert_eq!(view.load()?.to_vec2::<u32>()?, [0, 1, 2].map(column));
        Ok(())
    }
}
