//! Ids and labels. They are checked on the host, since out of range a GPU would give zeros, read out
//! of bounds, or end its context.

use candle_core::{DType, Device, Result, Tensor};

/// Integers of any dtype and on any device, in row-major order.
pub fn read(indices: &Tensor) -> Result<Vec<i64>> {
    let on_host = indices.detach().to_device(&Device::Cpu)?;
    on_host.flatten_all()?.to_dtype(DType::I64)?.to_vec1()
}
