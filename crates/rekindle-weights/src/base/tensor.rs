//! One tensor of a base, which stays in its file until it is read.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::Path,
    sync::Arc,
};

use candle_core::{DType, Device, Tensor};
use twox_hash::XxHash3_128;

use crate::{Error, Result};

/// How many bytes of a tensor are read at a time. It is a multiple of every element's size.
const CHUNK_SIZE: usize = 4 << 20;

/// One tensor of a [`Base`](crate::Base), which stays in its file until it is read.
#[derive(Debug)]
pub struct BaseTensor {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) file: Arc<Path>,
    pub(super) offset: u64,
    pub(super) size: usize,
    pub(super) hash: u128,
}

impl BaseTensor {
    /// The dtype that it has in its file.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Reads it into a new tensor on the CPU.
    ///
    /// # Errors
    ///
    /// As [`read_into`](Self::read_into).
    pub fn read(&self, dtype: DType) -> Result<Tensor> {
        let values = Tensor::zeros(self.shape(), dtype, &Device::Cpu)?;
        self.read_into(&values)?;
        Ok(values)
    }

    /// Fills a contiguous tensor of this shape, of any dtype and on any device, a chunk at a time.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or has changed since it was opened.
    pub fn read_into(&self, target: &Tensor) -> Result<()> {
        let flat = target.detach().flatten_all()?;
        let element_size = self.dtype.size_in_bytes();
        let hash = self.for_each_chunk(|start, bytes| {
            let part = Tensor::from_raw_buffer(
                bytes,
                self.dtype,
                &[bytes.len() / element_size],
                &Device::Cpu,
            )?;
            let part = rekindle_device::cast(&part, target.dtype())?.to_device(target.device())?;
            Ok(flat.slice_set(&part, 0, start / element_size)?)
        })?;
        if hash != self.hash {
            return Err(Error::invalid_file(
                &self.file,
                "has changed since it was opened; start again",
            ));
        }
        Ok(())
    }

    /// Whether the two have the same dtype, shape and values.
    pub(crate) fn equals(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.hash) == (other.dtype, &other.shape, other.hash)
    }

    /// Passes on each chunk of its bytes, after the chunk's start. Returns the hash of them all.
    pub(super) fn for_each_chunk(
        &self,
        mut consume: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<u128> {
        let failed = |error| Error::unreadable(&self.file, error);
        let mut file = File::open(&self.file).map_err(failed)?;
        file.seek(SeekFrom::Start(self.offset)).map_err(failed)?;

        let mut hasher = XxHash3_128::new();
        let mut buffer = vec![0; self.size.min(CHUNK_SIZE)];
        for start in (0..self.size).step_by(CHUNK_SIZE) {
            let chunk = &mut buffer[..CHUNK_SIZE.min(self.size - start)];
            file.read_exact(chunk).map_err(failed)?;
            hasher.write(chunk);
            consume(start, chunk)?;
        }
        Ok(hasher.finish_128())
    }
}
