//! Each operation has two paths: fused kernels on the CPU, and a portable one that is built from
//! candle's own operations.

use std::cell::Cell;

use candle_core::{DType, Result, Tensor, bail};

thread_local! {
    static IS_PORTABLE_FORCED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with the path that GPUs take, so that tests can check it on the CPU.
pub fn with_portable_path<R>(work: impl FnOnce() -> R) -> R {
    let before = IS_PORTABLE_FORCED.replace(true);
    let result = work();
    IS_PORTABLE_FORCED.set(before);
    result
}

/// Whether the fused kernels take these operands, which have to be floats on one device.
pub fn is_fused(name: &str, operands: &[&Tensor]) -> Result<bool> {
    let device = operands[0].device();
    for operand in operands {
        if !matches!(operand.dtype(), DType::F32 | DType::BF16 | DType::F16 | DType::F64) {
            bail!("{name} takes f32, bf16, f16 or f64, and got {:?}; cast it", operand.dtype());
        }
        if !operand.device().same_device(device) {
            let first = device.location();
            let other = operand.device().location();
            bail!("{name} got tensors on {first:?} and on {other:?}; move them to one device");
        }
    }
    let has_f64 = operands.iter().any(|operand| operand.dtype() == DType::F64);
    Ok(device.is_cpu() && !has_f64 && !IS_PORTABLE_FORCED.get())
}

/// The dtype that values are summed in.
pub fn wide_dtype(dtype: DType) -> DType {
    match dtype {
        DType::BF16 | DType::F16 => DType::F32,
        other => other,
    }
}

pub fn widen(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(wide_dtype(tensor.dtype()))
}
