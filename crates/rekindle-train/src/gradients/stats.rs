//! All that a step has to know of a batch, for one wait on its GPU.

use std::collections::BTreeMap;

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};

use super::{Clipping, Gradients, to_f64};
use crate::Result;

pub struct GradientStats {
    /// 0 if none was given.
    pub loss: f64,
    /// The first parameter whose gradient holds a NaN, an infinity, or a value too large to square.
    pub non_finite: Option<String>,
    /// What each gradient adds to the norm, if there is clipping.
    pub norm_parts: BTreeMap<String, f64>,
}

/// Tensors of one element, which may still be being computed.
#[derive(Default)]
struct Scalars(Vec<Tensor>);

impl GradientStats {
    pub fn of(
        gradients: &Gradients,
        loss: Option<&Tensor>,
        clipping: Option<Clipping>,
    ) -> Result<Self> {
        let mut scalars = Scalars::default();
        let loss = loss.map(|loss| scalars.push(loss.detach()));
        let mut queued = Vec::new();
        // An empty slice has no maximum, and adds nothing to a sum.
        for (name, _, gradient) in
            gradients.iter().filter(|(.., gradient)| gradient.elem_count() > 0)
        {
            // No term exceeds its sum, so the norm's own sum also serves to check the terms.
            let limit = magnitude_limit(gradient.dtype());
            let (total, total_limit, maximum) = match clipping {
                Some(Clipping::L1(_)) => (sum(&gradient.abs()?)?, limit, None),
                Some(Clipping::Max(_)) => {
                    let magnitudes = gradient.abs()?;
                    (sum(&magnitudes)?, limit, Some(magnitudes.max_all()?))
                }
                None if is_within_limit_on_host(gradient) => continue,
                Some(Clipping::L2(_)) | None => (sum(&gradient.sqr()?)?, limit * limit, None),
            };
            let total = scalars.push(total);
            let part = maximum.map_or(total, |maximum| scalars.push(maximum));
            queued.push((name, gradient, total, total_limit, part));
        }

        let values = scalars.read()?;
        let loss = loss.map_or(0., |index| values[index]);
        let mut stats = Self { loss, non_finite: None, norm_parts: BTreeMap::new() };
        for (name, gradient, total, total_limit, part) in queued {
            // Many sound values may add up to a large sum, so a second look settles it.
            let is_unusable = !values[total].is_finite()
                || (values[total] >= total_limit && exceeds_limit(gradient)?);
            if is_unusable && stats.non_finite.is_none() {
                stats.non_finite = Some(name.to_owned());
            }
            if clipping.is_some() {
                // candle's maximum may pass a NaN over.
                let part = if values[total].is_nan() { f64::NAN } else { values[part] };
                stats.norm_parts.insert(name.to_owned(), part);
            }
        }
        Ok(stats)
    }
}

impl Scalars {
    /// Returns where its value will be.
    fn push(&mut self, scalar: Tensor) -> usize {
        self.0.push(scalar);
        self.0.len() - 1
    }

    /// Those on one GPU come back in one copy.
    fn read(self) -> Result<Vec<f64>> {
        let mut values = vec![0.; self.0.len()];
        let mut unread = Vec::from_iter(self.0.iter().enumerate());
        while let Some(&(_, first)) = unread.first() {
            let on_device =
                unread.extract_if(.., |(_, scalar)| scalar.device().same_device(first.device()));
            let (indices, scalars): (Vec<usize>, Vec<&Tensor>) = on_device.unzip();
            // Metal has no `f64`.
            let is_wide = scalars.iter().any(|scalar| scalar.dtype() == DType::F64);
            let dtype = if is_wide { DType::F64 } else { DType::F32 };
            let mut cast = Vec::new();
            for scalar in scalars {
                cast.push(scalar.reshape(1)?.to_dtype(dtype)?);
            }
            let on_host = Tensor::cat(&cast, 0)?.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
            for (index, value) in indices.into_iter().zip(on_host.to_vec1()?) {
                values[index] = value;
            }
        }
        Ok(values)
    }
}

/// On a GPU, candle gives each result of a sum one block of threads. So rows are summed first.
fn sum(tensor: &Tensor) -> Result<Tensor> {
    if tensor.device().is_cpu() {
        // Unlike candle's, this adds in the same order on every processor.
        return Ok(rekindle_nn::ops::sum_all(tensor)?);
    }
    if tensor.rank() < 2 {
        return Ok(tensor.sum_all()?);
    }
    Ok(tensor.flatten_from(1)?.sum(1)?.sum_all()?)
}

/// From this magnitude on, a gradient counts as not finite. Its square would overflow Adam's second
/// moment, or come within a factor of 4 of that, and no checkpoint could be saved afterwards.
fn magnitude_limit(dtype: DType) -> f64 {
    if dtype == DType::F64 { 2f64.powi(511) } else { 2f64.powi(63) }
}

fn exceeds_limit(tensor: &Tensor) -> Result<bool> {
    Ok(to_f64(&tensor.abs()?.max_all()?)? >= magnitude_limit(tensor.dtype()))
}

/// False also if the answer cannot be read straight from memory.
fn is_within_limit_on_host(tensor: &Tensor) -> bool {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(values)) = &*storage else { return false };
    let Some((start, end)) = layout.contiguous_offsets() else { return false };
    let limit = magnitude_limit(DType::F32) as f32;
    // With no early exit, the loop is vectorised. A NaN is below no limit.
    let mut is_within = true;
    for value in &values[start..end] {
        is_within &= value.abs() < limit;
    }
    is_within
}
