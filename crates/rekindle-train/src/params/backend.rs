//! Answers a `VarBuilder`'s requests.

use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_nn::{Init, var_builder::SimpleBackend};
use rekindle_state::{Placement, Rng, Role, raw::whole_dims};

use super::{Params, Registry, init};
use crate::{Result, error::invalid};

pub struct Backend(pub Params);

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        Ok(self.0.registry.lock().request(name, Some((shape, init)), dtype, device)?)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        Ok(self.0.registry.lock().request(name, None, dtype, device)?)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let registry = self.0.registry.lock();
        let name = registry.owner(name);
        registry.vars.contains_key(name) || registry.starting.contains_key(name)
    }
}

impl Registry {
    fn request(
        &mut self,
        name: &str,
        hint: Option<(Shape, Init)>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let owner = self.owner(name).to_owned();
        let known = self.vars.get(&owner).map(Var::as_tensor).or(self.starting.get(&owner));
        if let (Some(known), Some((shape, _))) = (known, &hint)
            && known.shape() != shape
        {
            return Err(invalid(format_args!(
                "the model asks for `{name}` with shape {shape:?}, but it has shape {:?}; check the \
                 model's configuration",
                known.shape()
            )));
        }
        if !self.vars.contains_key(&owner) {
            let values = match (self.starting.remove(&owner), hint) {
                (Some(values), _) => values,
                (None, Some((shape, init))) => self.seed_new(&owner, &shape, init)?,
                (None, None) => {
                    return Err(invalid(format_args!(
                        "the model asks for `{name}` without a shape, so it cannot be made; give it \
                         in `Params::starting_from`"
                    )));
                }
            };
            // This copies, so that training never writes into the caller's tensors.
            let var = Var::from_tensor(&values.detach().to_dtype(dtype)?.to_device(device)?)?;
            self.vars.insert(owner.clone(), var);
        }
        let var = &self.vars[&owner];
        // No gradient is computed for a detached tensor, and it shares the storage all the same.
        Ok(if self.role(&owner) == Role::Frozen {
            var.as_detached_tensor()
        } else {
            var.as_tensor().clone()
        })
    }

    fn seed_new(&mut self, name: &str, shape: &Shape, init: Init) -> Result<Tensor> {
        // `VarBuilder::get` gives no hint, which arrives here as zeros. Only a bias looks the same.
        let is_like_a_bias = shape.rank() < 2 && name.contains("bias");
        if matches!(init, Init::Const(0.)) && !is_like_a_bias && self.role(name) == Role::Trainable
        {
            tracing::warn!(
                "`{name}` starts as a trainable zero; if the model meant to load it, give it in \
                 `Params::starting_from`"
            );
            self.zeros.insert(name.to_owned());
        }
        self.seeded.insert(name.to_owned());
        let stream = Rng::seeded(self.seed).stream(name);
        match self.placements.get(name) {
            Some(&placement @ Placement::Sliced { dim, start, .. }) => {
                let whole = init::draw(init, &whole_dims(placement, shape.dims()).into(), &stream)?;
                Ok(whole.narrow(dim, start, shape.dim(dim)?)?)
            }
            _ => init::draw(init, shape, &stream),
        }
    }
}
