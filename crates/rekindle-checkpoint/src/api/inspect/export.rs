//! Exports of a checkpoint. `rekindle-weights` writes them, and this gives it the tensors.

use std::{cell::OnceCell, collections::BTreeMap, error::Error as StdError, path::Path};

use candle_core::{Device, Tensor};
use rekindle_state::MODEL;
use rekindle_weights::{
    Base, BaseRecord, ExportOptions, Exported, ModelSettings, Provenance, TensorSource, TensorSpec,
    TrainedModel,
};

use crate::{
    Checkpoint, Result,
    base::progress::Meter,
    pipeline::restore::{Name, Stored},
};

impl Checkpoint {
    /// The pretrained model that a component, such as [`MODEL`], was built from, if there is one.
    /// The record can [open](BaseRecord::open) it, and names the hub's commit to resume on.
    pub fn base_record(&self, component: &str) -> Option<BaseRecord> {
        self.provenance(component).base().cloned()
    }

    /// Writes the model's tensors under their own names to the safetensors file `out`. Tied names
    /// get a copy each. Memory is bounded by the largest tensor.
    ///
    /// No file is replaced until all have been written and synced. Only the files of an earlier
    /// export are ever replaced or removed.
    ///
    /// ```
    /// use rekindle_checkpoint::candle_core::{DType, Device};
    /// use rekindle_checkpoint::candle_nn::{Init, VarMap};
    /// use rekindle_checkpoint::{Checkpointer, Components, ExportOptions, Pick, Store};
    ///
    /// let store = Store::memory();
    /// let model = VarMap::new();
    /// model.get((2, 3), "weight", Init::Const(1.), DType::F32, &Device::Cpu)?;
    /// let mut state = Components::new().with("model", model);
    /// Checkpointer::new(&store, "demo").resume(&mut state)?.save(&state)?;
    ///
    /// let directory = tempfile::tempdir()?;
    /// let out = directory.path().join("model.safetensors");
    /// let options = ExportOptions::new().dtype(DType::BF16);
    /// let exported = store.checkpoint(&Pick::Head)?.export(&out, &options)?;
    /// assert_eq!(exported.files, [out]);
    /// assert_eq!(exported.size, 2 * 3 * 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the file would not be a whole model and
    ///   [`trainable_only`](ExportOptions::trainable_only) is not given, if `out` is a directory or
    ///   is named like another format, or if the folder has other files in the export's way.
    /// - [`NotFound`](crate::ErrorKind::NotFound) if there is no such component, or it has no tensors.
    /// - [`NonFinite`](crate::ErrorKind::NonFinite) if a weight is not finite after its cast.
    /// - [`System`](crate::ErrorKind::System) if a file cannot be written.
    /// - Reading fails as in [`restore`](Self::restore).
    pub fn export(&self, out: impl AsRef<Path>, options: &ExportOptions) -> Result<Exported> {
        self.with_model(options, |model| model.export(out, options))
    }

    /// Writes the adapters into `folder`, for PEFT. Other layers that have trained go with them.
    ///
    /// If `base` is given, it is checked. Otherwise it is opened where it was, and only if needed.
    ///
    /// ```
    /// # use rekindle_checkpoint::{Checkpoint, ExportOptions, Result};
    /// # fn export(checkpoint: &Checkpoint) -> Result<()> {
    /// checkpoint.export_adapter("served/adapter", None, &ExportOptions::new())?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`NotFound`](crate::ErrorKind::NotFound) if the model has no adapters, or if the base is
    ///   needed and has moved.
    /// - [`Mismatch`](crate::ErrorKind::Mismatch) if it was trained on another base.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if PEFT would not compute what the trained
    ///   model does, if `options` ask for shards, or if `folder` holds a whole model.
    /// - Otherwise as [`export`](Self::export).
    pub fn export_adapter(
        &self,
        folder: impl AsRef<Path>,
        base: Option<&Base>,
        options: &ExportOptions,
    ) -> Result<Exported> {
        self.with_model(options, |model| model.export_adapter(folder, base, options))
    }

    /// Writes a whole model into `folder`, for `from_pretrained`: the base with the adapters merged
    /// into it and the stored weights in place of its own, and its configuration and tokenizer.
    ///
    /// Unless `options` name a dtype, it is one that keeps all of the training: `f32` for adapters.
    ///
    /// ```
    /// # use rekindle_checkpoint::{Checkpoint, ExportOptions, Result};
    /// # use rekindle_checkpoint::weights::Base;
    /// # fn export(checkpoint: &Checkpoint) -> Result<()> {
    /// let base = Base::open("models/llama")?;
    /// checkpoint.export_merged("served/model", &base, &ExportOptions::new())?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Mismatch`](crate::ErrorKind::Mismatch) if the model was trained on other weights, or with
    ///   another configuration or tokenizer.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `folder` is the base's own or holds an adapter,
    ///   or if an adapter or a weight does not fit the base.
    /// - Otherwise as [`export`](Self::export).
    pub fn export_merged(
        &self,
        folder: impl AsRef<Path>,
        base: &Base,
        options: &ExportOptions,
    ) -> Result<Exported> {
        self.with_model(options, |model| model.export_merged(folder, base, options))
    }

    fn with_model(
        &self,
        options: &ExportOptions,
        export: impl FnOnce(&TrainedModel) -> rekindle_weights::Result<Exported>,
    ) -> Result<Exported> {
        let component = options.component_name();
        let mut specs = BTreeMap::new();
        for (name, tensor) in &self.component(component)?.tensors {
            let spec = TensorSpec::new(tensor.dtype.into(), tensor.shape.clone(), tensor.role);
            specs.insert(name.clone(), spec);
        }
        self.stored.check_files(specs.keys().map(|name| (component, name.as_str())))?;

        let source = StoredTensors { stored: &self.stored, component, meter: OnceCell::new() };
        let model = TrainedModel::new(specs, self.provenance(component), &source);
        Ok(export(&model)?)
    }

    /// A component with no base or adapters of its own, such as a moving average, has the model's.
    fn provenance(&self, component: &str) -> Provenance {
        let manifest = &self.stored.manifest;
        // A user's own component may have any settings, or none.
        let settings_of = |name| self.settings::<ModelSettings>(name).unwrap_or_default();
        let inputs_of = |name| Some(manifest.components.get(name)?.inputs.clone());
        let own = settings_of(component);
        let has_inputs = inputs_of(component).is_some_and(|inputs| !inputs.is_empty());
        let has_own = own.base.is_some() || own.lora.is_some() || has_inputs;
        let described = if has_own { component } else { MODEL };

        let inputs = inputs_of(described).unwrap_or_default();
        let extras = manifest.origin.as_ref().map(|origin| origin.extras.clone());
        Provenance::new(settings_of(described), &inputs, &extras.unwrap_or_default())
    }
}

/// The tensors of one component, whose files have been checked.
struct StoredTensors<'a> {
    stored: &'a Stored,
    component: &'a str,
    meter: OnceCell<Meter>,
}

impl StoredTensors<'_> {
    fn full_names<'n>(&'n self, names: &[&'n str]) -> Vec<Name<'n>> {
        names.iter().map(|name| (self.component, *name)).collect()
    }
}

impl TensorSource for StoredTensors<'_> {
    fn expect(&self, names: &[&str]) {
        let total = self.stored.size_of(&self.full_names(names));
        self.meter.get_or_init(|| self.stored.storage.read_meter(total));
    }

    fn load(&self, names: &[&str]) -> Result<Vec<Tensor>, Box<dyn StdError + Send + Sync>> {
        let silent = Meter::silent();
        let meter = self.meter.get().unwrap_or(&silent);
        Ok(self.stored.load(&self.full_names(names), &Device::Cpu, meter)?)
    }
}
