//! The part of a model that comes from a [`Base`], and what a checkpoint records in its place.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Device, Var};
use rekindle_state::{
    Base, Role,
    raw::{
        BaseSettings, BaseTensor, LoraSettings, ModelSettings, base_tensors, without_peft_prefix,
    },
};

use super::Registry;
use crate::Result;

impl Registry {
    /// The base's tensor for a parameter. A model may be built under PEFT's prefix.
    pub fn base_tensor(&self, name: &str) -> Option<&BaseTensor> {
        let tensors = base_tensors(self.base.as_ref()?);
        let name = self.pretrained_name(name);
        tensors.get(&name).or_else(|| tensors.get(without_peft_prefix(&name)))
    }

    /// Reads a parameter from the base, straight into the memory that it stays in.
    pub fn load_from_base(
        &mut self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> Result<Option<Var>> {
        let Some(tensor) = self.base_tensor(name) else { return Ok(None) };
        let var = Var::zeros(tensor.shape.as_slice(), dtype, device)?;
        tensor.read_into(&var)?;
        self.from_base.insert(name.to_owned());
        // One that trains now and is frozen later has to be stored all the same.
        if self.role(name) == Role::Frozen {
            self.unstored.insert(name.to_owned());
        }
        Ok(Some(var))
    }

    /// Whether checkpoints leave this parameter to the base.
    pub fn is_unstored(&self, name: &str) -> bool {
        self.unstored.contains(name) && self.role(name) == Role::Frozen
    }

    /// The base's tensors that the model has not asked for.
    pub fn unused_of_base(&self) -> Vec<String> {
        let used = BTreeSet::from_iter(self.from_base.iter().map(|name| self.name_in_base(name)));
        let names = self.base.iter().flat_map(|base| base_tensors(base).keys());
        names.filter(|name| !used.contains(without_peft_prefix(name))).cloned().collect()
    }

    fn name_in_base(&self, name: &str) -> String {
        without_peft_prefix(&self.pretrained_name(name)).to_owned()
    }

    /// Notes the settings of the adapter that is being built, if `name` is its first matrix.
    pub fn record_adapter(&mut self, name: &str) {
        let Some((layer, built)) = rekindle_nn::raw::adapter_being_built(name) else { return };
        let lora = self
            .lora
            .get_or_insert_with(|| LoraSettings { targets: BTreeSet::new(), ..built.clone() });
        if built.alpha != lora.alpha {
            lora.alphas.insert(layer.to_owned(), built.alpha);
        }
        lora.targets.extend(built.targets);
    }

    /// `None` for a model that its tensors describe in full.
    pub fn settings(&self) -> Option<ModelSettings> {
        let base = self.base.as_ref().and_then(|base| self.base_settings(base));
        let lora = self.lora.clone();
        let mut base_names = BTreeMap::new();
        for name in &self.from_base {
            let name_in_base = self.name_in_base(name);
            if name_in_base != without_peft_prefix(name) {
                base_names.insert(without_peft_prefix(name).to_owned(), name_in_base);
            }
        }
        let has_any = base.is_some() || lora.is_some() || !base_names.is_empty();
        has_any.then_some(ModelSettings { base, lora, base_names })
    }

    fn base_settings(&self, base: &Base) -> Option<BaseSettings> {
        let unstored = self.vars.iter().filter(|(name, _)| self.is_unstored(name));
        let dtypes: BTreeSet<String> =
            unstored.map(|(_, var)| var.dtype().as_str().into()).collect();
        if dtypes.is_empty() {
            return None;
        }
        Some(BaseSettings { source: base.source().into(), hash: base.hash().into(), dtypes })
    }
}
