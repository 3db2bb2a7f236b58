//! A tensor's bytes in row-major order, read and written in place, a range at a time.

#[cfg(feature = "cuda")]
mod cuda;
mod host;

use std::{borrow::Cow, cell::Cell, ops::Range};

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Storage, Tensor};

use super::LiveTensor;
use crate::{Error, Result};

#[cfg(target_endian = "big")]
compile_error!("tensors are stored as they lie in memory, and safetensors is little-endian");

/// Equal for two tensors that are the same view of the same storage, while both are alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub storage: usize,
    offset: usize,
    dims: Vec<usize>,
    stride: Vec<usize>,
}

pub fn identity(tensor: &Tensor) -> Identity {
    let (storage, layout) = tensor.storage_and_layout();
    Identity {
        storage: std::ptr::from_ref::<Storage>(&storage).addr(),
        offset: layout.start_offset(),
        dims: layout.dims().to_vec(),
        stride: layout.stride().to_vec(),
    }
}

fn bits(dtype: DType) -> usize {
    safetensors::Dtype::from(dtype).bitsize()
}

/// The size of a tensor, or `None` if that overflows or is not a whole number of bytes.
pub fn checked_size(dtype: DType, dims: &[usize]) -> Option<usize> {
    let bits = dims.iter().try_fold(bits(dtype), |bits, &dim| bits.checked_mul(dim))?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

/// The size of a live tensor in bytes.
pub fn size(tensor: &Tensor) -> usize {
    tensor.elem_count() * bits(tensor.dtype()) / 8
}

pub(super) fn check_restorable(live: &LiveTensor) -> Result<(), &'static str> {
    let LiveTensor { tensor, variable, .. } = live;
    let (dtype, layout) = (tensor.dtype(), tensor.layout());
    let repeats = |(dim, stride): (&usize, &usize)| *dim > 1 && *stride == 0;
    let is_broadcast =
        tensor.elem_count() > 0 && layout.dims().iter().zip(layout.stride()).any(repeats);
    if checked_size(dtype, tensor.dims()).is_none() {
        Err("does not fill a whole number of bytes; pad it")
    } else if bits(dtype) < 8 && !(layout.is_contiguous() && layout.start_offset() == 0) {
        Err("is a view of a dtype narrower than a byte; save the whole tensor")
    } else if is_broadcast && !variable {
        Err("is a broadcast view, which cannot be restored in place; make it contiguous")
    } else if tensor.device().is_metal() && !layout.is_contiguous() && !variable {
        Err("is not contiguous, so Metal cannot restore it in place; make it contiguous")
    } else {
        Ok(())
    }
}

/// A new tensor for [`write`] to fill.
pub fn allocate(dtype: DType, dims: &[usize], device: &Device) -> Result<Tensor> {
    let size = checked_size(dtype, dims)
        .ok_or_else(|| Error::invalid(format_args!("shape {dims:?}"), "is too large"))?;
    if is_opaque(dtype) {
        return Ok(Tensor::from_raw_buffer(&vec![0; size], dtype, dims, device)?);
    }
    Ok(Tensor::zeros(dims, dtype, device)?)
}

/// Whether candle only carries this dtype, and cannot make, copy or compute with it.
pub fn is_opaque(dtype: DType) -> bool {
    matches!(dtype, DType::F4 | DType::F6E2M3 | DType::F6E3M2 | DType::F8E8M0)
}

/// `to_dtype`, which never returns from a cast of `F8E4M3` straight to `F64`.
pub fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let is_trap = (tensor.dtype(), dtype) == (DType::F8E4M3, DType::F64);
    Ok(tensor.to_dtype(if is_trap { DType::F32 } else { dtype })?.to_dtype(dtype)?)
}

/// A hash of a tensor's bytes alone.
pub fn hash(tensor: &Tensor) -> Result<u128> {
    let mut hasher = twox_hash::XxHash3_128::new();
    for_each_chunk::<Error>(tensor, 4 << 20, &mut Vec::new(), |chunk| {
        hasher.write(chunk);
        Ok(())
    })?;
    Ok(hasher.finish_128())
}

/// Waits for the GPU work that this thread has queued on the tensors' devices. candle has a
/// stream for each thread, so another thread's copy would otherwise race that work.
pub fn synchronize<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let mut done: Vec<&Device> = Vec::new();
    for device in tensors.into_iter().map(Tensor::device) {
        if !done.iter().any(|other| other.same_device(device)) {
            device.synchronize()?;
            done.push(device);
        }
    }
    Ok(())
}

/// Passes a tensor's bytes to `consume` in chunks of `chunk_size`, a multiple of 8.
///
/// A contiguous CPU tensor is lent, under its read lock. Others go through `scratch`.
pub fn for_each_chunk<E: From<Error>>(
    tensor: &Tensor,
    chunk_size: usize,
    scratch: &mut Vec<u8>,
    mut consume: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let size = size(tensor);
    let tensor = if tensor.device().is_cpu() || size == 0 {
        Cow::Borrowed(tensor)
    } else {
        Cow::Owned(tensor.contiguous().map_err(Error::from)?)
    };
    for start in (0..size).step_by(chunk_size) {
        let range = start..size.min(start + chunk_size);
        if tensor.device().is_cpu() && tensor.is_contiguous() {
            let (storage, layout) = tensor.storage_and_layout();
            consume(host::lend(&storage, layout, range)?)?;
        } else {
            scratch.resize(range.len(), 0);
            read(&tensor, start, scratch)?;
            consume(scratch)?;
        }
    }
    Ok(())
}

/// Copies the bytes from `offset` on. The tensor is on the CPU, or contiguous.
fn read(tensor: &Tensor, offset: usize, out: &mut [u8]) -> Result<()> {
    if tensor.device().is_metal() {
        let part = tensor.flatten_all()?;
        let Range { start, end } = elements(tensor.dtype(), offset, out.len());
        let part = part.narrow(0, start, end - start)?.force_contiguous()?;
        return read(&part.to_device(&Device::Cpu)?, 0, out);
    }
    let (storage, layout) = tensor.storage_and_layout();
    read_locked(&storage, layout, offset, out)
}

/// Copies the bytes from `offset` on, through a read lock that the caller already holds. The
/// storage is on the CPU, or on CUDA and contiguous.
pub fn read_locked(
    storage: &Storage,
    layout: &Layout,
    offset: usize,
    out: &mut [u8],
) -> Result<()> {
    match storage {
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => Ok(cuda::read(storage, layout, offset, out)?),
        _ => Ok(host::gather(host::bytes(storage)?, storage.dtype(), layout, offset, out)?),
    }
}

/// Has `produce` make a range of a tensor's bytes.
///
/// A contiguous CPU tensor is lent, under its write lock. Others go through `scratch`.
pub fn fill<E: From<Error>>(
    tensor: &Tensor,
    range: Range<usize>,
    scratch: &mut Vec<u8>,
    produce: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    if tensor.device().is_cpu() && tensor.is_contiguous() {
        let start = host::start_byte(tensor.dtype(), tensor.layout());
        let range = start + range.start..start + range.end;
        let lend = |storage: &mut CpuStorage| host::bytes_mut(storage).get_mut(range).map(produce);
        return lock_mut(tensor, lend)?.ok_or_else(|| Error::from(host::too_short()))?;
    }
    scratch.resize(range.len(), 0);
    produce(scratch)?;
    Ok(write(tensor, range.start, scratch)?)
}

/// Runs `change` on a CPU tensor's whole storage, under its write lock.
pub fn lock_mut<R>(tensor: &Tensor, change: impl FnOnce(&mut CpuStorage) -> R) -> Result<R> {
    struct Once<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<F: FnOnce(&mut CpuStorage) -> R, R> InplaceOp1 for Once<F, R> {
        fn name(&self) -> &'static str {
            "rekindle-in-place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            self.1.set(self.0.take().map(|change| change(storage)));
            Ok(())
        }
    }

    let op = Once(Cell::new(Some(change)), Cell::new(None));
    tensor.inplace_op1(&op)?;
    op.1.take().ok_or_else(|| Error::invalid("the tensor", "is not on the CPU"))
}

/// Overwrites the bytes from `offset` on. The write is complete on return, on any device.
pub fn write(tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
    let dtype = tensor.dtype();
    if tensor.device().is_cpu() || (tensor.device().is_cuda() && cfg!(feature = "cuda")) {
        return Ok(tensor.inplace_op1(&Overwrite { dtype, offset, bytes })?);
    }
    let elements = elements(dtype, offset, bytes.len());
    let part = Tensor::from_raw_buffer(bytes, dtype, &[elements.len()], tensor.device())?;
    tensor.flatten_all()?.slice_set(&part, 0, elements.start)?;
    Ok(tensor.device().synchronize()?)
}

/// The elements that a range of bytes holds.
fn elements(dtype: DType, offset: usize, len: usize) -> Range<usize> {
    offset * 8 / bits(dtype)..(offset + len) * 8 / bits(dtype)
}

struct Overwrite<'a> {
    dtype: DType,
    offset: usize,
    bytes: &'a [u8],
}

impl InplaceOp1 for Overwrite<'_> {
    fn name(&self) -> &'static str {
        "rekindle-restore"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        host::scatter(host::bytes_mut(storage), self.dtype, layout, self.offset, self.bytes)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &mut candle_core::CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<()> {
        cuda::write(storage, layout, self.offset, self.bytes)
    }
}
