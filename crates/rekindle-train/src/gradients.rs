use std::collections::BTreeMap;

use candle_core::{DType, Tensor, Var};
use serde::Serialize;

use crate::{
    Error, Params, Result,
    error::{invalid, require},
};

/// Gradients by the names of their parameters, and always in that order.
///
/// Those of 16-bit parameters are held in `f32`.
#[derive(Clone, Debug, Default)]
pub struct Gradients(BTreeMap<String, (Var, Tensor)>);

/// A bound on the norm of all the gradients, taken as one vector.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Clipping {
    /// On the sum of the absolute values.
    L1(f64),
    /// On the Euclidean norm. This is the usual one.
    L2(f64),
    /// On the largest absolute value.
    Max(f64),
}

impl Gradients {
    /// Runs the backward pass, and takes the gradient of each trainable parameter.
    ///
    /// # Errors
    ///
    /// [`Error::MissingGradient`] if one gets none, unless that is
    /// [allowed](Params::allow_missing_gradients). candle would skip it silently.
    pub fn of(loss: &Tensor, params: &Params) -> Result<Self> {
        params.integrity.check()?;
        let mut store = loss.backward()?;
        let (mut gradients, mut missing) = (Self::default(), Vec::new());
        for (name, parameter) in params.trainable() {
            match store.remove(&parameter) {
                Some(gradient) => gradients.insert(name, &parameter, &gradient)?,
                None if params.may_lack_gradient(&name) => {}
                None => missing.push(name),
            }
        }
        if missing.is_empty() {
            Ok(gradients)
        } else {
            Err(Error::MissingGradient { parameters: missing })
        }
    }

    /// Sets one parameter's gradient: for instance to its mean over several processes.
    pub fn insert(
        &mut self,
        name: impl Into<String>,
        parameter: &Var,
        gradient: &Tensor,
    ) -> Result<()> {
        let name = name.into();
        if gradient.shape() != parameter.shape() {
            let (found, expected) = (gradient.shape(), parameter.shape());
            return Err(invalid(format_args!(
                "the gradient of `{name}` has shape {found:?}, and must have the parameter's, {expected:?}"
            )));
        }
        let gradient =
            gradient.detach().to_dtype(working_dtype(parameter))?.to_device(parameter.device())?;
        self.0.insert(name, (parameter.clone(), gradient));
        Ok(())
    }

    /// Each name, with its parameter and its gradient.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Var, &Tensor)> {
        self.0.iter().map(|(name, (parameter, gradient))| (name.as_str(), parameter, gradient))
    }

    /// Scales the gradients down to the bound, as PyTorch's `clip_grad_norm_` does, and returns
    /// the norm that they had.
    pub fn clip(&mut self, clipping: Clipping) -> Result<f64> {
        let (Clipping::L1(bound) | Clipping::L2(bound) | Clipping::Max(bound)) = clipping;
        require(bound > 0., "clipping", bound, "above 0")?;
        let part = |gradient: &Tensor| match clipping {
            Clipping::L1(_) => gradient.abs()?.sum_all(),
            Clipping::L2(_) => gradient.sqr()?.sum_all(),
            Clipping::Max(_) => gradient.abs()?.max_all(),
        };
        // All are queued before any is read, so that a GPU does not idle between them.
        let gradients = self.iter().map(|(.., gradient)| gradient).filter(|g| g.elem_count() > 0);
        let parts = gradients.map(part).collect::<Result<Vec<_>, _>>()?;
        let parts = parts.iter().map(to_f64).collect::<Result<Vec<_>>>()?.into_iter();
        let norm = match clipping {
            Clipping::L1(_) => parts.sum(),
            Clipping::L2(_) => parts.sum::<f64>().sqrt(),
            Clipping::Max(_) => parts.fold(0., f64::max),
        };
        let factor = bound / (norm + 1e-6);
        if factor < 1. {
            self.scale(factor)?;
        }
        Ok(norm)
    }

    pub(crate) fn scale(&mut self, factor: f64) -> Result<()> {
        for (_, gradient) in self.0.values_mut() {
            *gradient = gradient.affine(factor, 0.)?;
        }
        Ok(())
    }

    /// Adds `other`, whose names may differ.
    pub(crate) fn add(&mut self, other: &Self) -> Result<()> {
        for (name, (parameter, gradient)) in &other.0 {
            let sum =
                self.0.get(name).map_or_else(|| Ok(gradient.clone()), |(_, own)| own + gradient)?;
            self.0.insert(name.clone(), (parameter.clone(), sum));
        }
        Ok(())
    }
}

/// The dtype that a parameter is updated in. In 16 bits, a small update would be rounded away.
pub(crate) fn working_dtype(parameter: &Tensor) -> DType {
    if parameter.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

/// The only element of a tensor. It is cast on the host, since Metal has no `f64`.
pub(crate) fn to_f64(tensor: &Tensor) -> Result<f64> {
    Ok(tensor
        .to_device(&candle_core::Device::Cpu)?
        .reshape(())?
        .to_dtype(DType::F64)?
        .to_scalar()?)
}
