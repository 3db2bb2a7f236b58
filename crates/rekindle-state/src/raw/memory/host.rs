//! Maps a tensor's row-major bytes onto host memory, whatever its strides.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{CpuStorage, DType, Error, Layout, Result, Storage};

use super::bits;

macro_rules! as_bytes {
    ($storage:expr, $cast:ident) => {
        as_bytes!($storage, $cast, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:expr, $cast:ident, $($variant:ident)*) => {
        match $storage {
            $(CpuStorage::$variant(values) => $cast(values),)*
        }
    };
}

pub fn bytes(storage: &Storage) -> Result<&[u8]> {
    match storage {
        Storage::Cpu(storage) => Ok(as_bytes!(storage, cast_slice)),
        _ => Err(Error::msg("reading a GPU tensor needs rekindle's `cuda` or `metal` feature")),
    }
}

pub fn bytes_mut(storage: &mut CpuStorage) -> &mut [u8] {
    as_bytes!(storage, cast_slice_mut)
}

/// A range of a contiguous tensor's bytes.
pub fn lend<'a>(
    storage: &'a Storage,
    layout: &Layout,
    range: Range<usize>,
) -> crate::Result<&'a [u8]> {
    let start = start_byte(storage.dtype(), layout);
    Ok(bytes(storage)?.get(start + range.start..start + range.end).ok_or_else(too_short)?)
}

pub fn gather(
    memory: &[u8],
    dtype: DType,
    layout: &Layout,
    offset: usize,
    out: &mut [u8],
) -> Result<()> {
    for (from, to) in runs(dtype, layout, offset, out.len()) {
        out[to].copy_from_slice(memory.get(from).ok_or_else(too_short)?);
    }
    Ok(())
}

pub fn scatter(
    memory: &mut [u8],
    dtype: DType,
    layout: &Layout,
    offset: usize,
    bytes: &[u8],
) -> Result<()> {
    for (to, from) in runs(dtype, layout, offset, bytes.len()) {
        memory.get_mut(to).ok_or_else(too_short)?.copy_from_slice(&bytes[from]);
    }
    Ok(())
}

pub fn start_byte(dtype: DType, layout: &Layout) -> usize {
    layout.start_offset() * bits(dtype) / 8
}

/// Splits `len` row-major bytes from `offset` on into runs that are adjacent in memory. Each is
/// given as its range in memory and its range among those `len` bytes.
fn runs(
    dtype: DType,
    layout: &Layout,
    offset: usize,
    len: usize,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let mut outer: Vec<_> = layout.dims().iter().zip(layout.stride()).collect();
    let mut run_elements = 1;
    while let Some((dim, _)) = outer.pop_if(|(dim, stride)| **dim == 1 || **stride == run_elements)
    {
        run_elements *= dim;
    }
    let (bits, base) = (bits(dtype), start_byte(dtype, layout));
    let run_size = run_elements * bits / 8;
    let mut done = 0;
    std::iter::from_fn(move || {
        (done < len).then(|| {
            let (mut index, within) = ((offset + done) / run_size, (offset + done) % run_size);
            let mut element = 0;
            for &(dim, stride) in outer.iter().rev() {
                element += index % dim * stride;
                index /= dim;
            }
            let start = base + element * bits / 8 + within;
            let taken = (run_size - within).min(len - done);
            done += taken;
            (start..start + taken, done - taken..done)
        })
    })
}

pub fn too_short() -> Error {
    Error::msg("a tensor's storage is shorter than its shape needs")
}
