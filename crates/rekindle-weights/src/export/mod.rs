//! One component's tensors as safetensors files that stand alone.

mod adapter;
mod destination;
mod merged;
mod model;
mod options;
mod staged;
mod writer;

use std::{collections::BTreeMap, path::Path};

use candle_core::DType;
use rekindle_state::Role;

use self::writer::{Entry, Origin};
pub use self::{
    model::{TensorSource, TensorSpec, TrainedModel},
    options::{ExportOptions, Exported},
};
use crate::{Base, Error, ModelSettings, Result, peft};

impl TrainedModel<'_> {
    /// Writes the files.
    ///
    /// # Errors
    ///
    /// If they would not be the trained model, or cannot be written.
    pub fn export(&self, out: impl AsRef<Path>, options: &ExportOptions) -> Result<Exported> {
        let model = Model::of(self, options)?;
        let entries = model.entries();
        let has_adapters = entries.iter().any(|entry| peft::is_adapter(&entry.name));
        let mut exported =
            writer::write(self.source, entries, Vec::new(), out.as_ref(), options.max_shard_size)?;
        if has_adapters {
            exported.notes.push(
                "transformers would ignore the adapters in this file, and load the untuned model; export \
                 them for PEFT with `--adapter`, or into their base with `--merge --base DIR`"
                    .into(),
            );
        }
        if let Some(base) = model.settings.base.filter(|_| !options.trainable_only) {
            exported.notes.push(format!(
                "the frozen weights of {} are neither in the checkpoint nor in this file; `--merge` adds them",
                base.source
            ));
        }
        Ok(exported)
    }
}

/// The component that is exported.
struct Model<'a> {
    tensors: &'a BTreeMap<String, TensorSpec>,
    settings: ModelSettings,
    options: &'a ExportOptions,
}

impl<'a> Model<'a> {
    fn of(trained: &'a TrainedModel, options: &'a ExportOptions) -> Result<Self> {
        options.validate()?;
        let component = options.component_name();
        let model = Self { tensors: &trained.tensors, settings: trained.settings.clone(), options };
        if model.entries().is_empty() {
            let kind = if options.trainable_only { "trainable tensors" } else { "tensors" };
            let message = format_args!("component {component:?} has no {kind}; export another");
            return Err(Error::NotFound(message.to_string()));
        }
        Ok(model)
    }

    /// Its tensors under their own names.
    fn entries(&self) -> Vec<Entry<'a>> {
        let mut entries = Vec::new();
        for (name, tensor) in self.tensors {
            if self.options.trainable_only && tensor.role != Role::Trainable {
                continue;
            }
            entries.push(Entry {
                name: name.clone(),
                dtype: cast_dtype(tensor.dtype, self.options.dtype),
                shape: &tensor.shape,
                role: tensor.role,
                origin: Origin::Stored(name),
                adapter: None,
            });
        }
        entries
    }

    /// Refuses another base than the one that it was trained on. Returns a note if it cannot tell.
    fn check_base(&self, base: &Base) -> Result<Option<String>> {
        let Some(recorded) = &self.settings.base else {
            return Ok(Some(format!(
                "the checkpoint records no base, so {} could not be checked",
                base.source()
            )));
        };
        if recorded.hash == base.hash() {
            return Ok(None);
        }
        let message = format_args!(
            "the checkpoint was trained on {} (hash {}), and {} has other weights (hash {}); give that base",
            recorded.source,
            recorded.hash,
            base.source(),
            base.hash()
        );
        Err(Error::Mismatch(message.to_string()))
    }

    /// The dtype that the run held its base in, if that was one.
    fn base_dtype(&self) -> Option<DType> {
        let dtypes = self
            .settings
            .base
            .as_ref()?
            .dtypes
            .iter()
            .filter_map(|name| name.parse::<DType>().ok());
        let floats: Vec<DType> = dtypes.filter(DType::is_float).collect();
        if let [only] = floats[..] { Some(only) } else { None }
    }
}

/// The dtype that a tensor is written in.
fn cast_dtype(own: DType, wanted: Option<DType>) -> DType {
    match wanted {
        Some(dtype) if own.is_float() && !rekindle_device::is_opaque(own) => dtype,
        _ => own,
    }
}
