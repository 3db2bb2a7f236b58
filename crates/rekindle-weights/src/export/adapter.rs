//! LoRA's adapters, as a folder for PEFT.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use rekindle_state::Role;
use serde_json::{Value as Json, json};

use super::{ExportOptions, Exported, Model, TrainedModel, writer};
use crate::{
    Base, Error, LoraSettings, Result,
    file_name::{ADAPTER_CONFIG as CONFIG, ADAPTER_WEIGHTS as WEIGHTS},
    peft::{LayerKind, PREFIX, is_adapter, without_prefix},
};

/// One layer's two matrices.
#[derive(Clone, Copy)]
pub struct Adapter<'a> {
    pub down: &'a str,
    pub up: &'a str,
    /// That of the weight which it adapts.
    pub shape: [usize; 2],
    pub scale: f64,
    rank: usize,
    alpha: f64,
}

impl TrainedModel<'_> {
    /// Writes the files.
    ///
    /// # Errors
    ///
    /// If they would not be the trained model, or cannot be written.
    pub fn export_adapter(
        &self,
        folder: impl AsRef<Path>,
        base: Option<&Base>,
        options: &ExportOptions,
    ) -> Result<Exported> {
        if options.max_shard_size.is_some() {
            return Err(Error::invalid(
                "PEFT does not read an adapter in shards; leave out their size",
            ));
        }
        let model = Model::of(self, options)?;
        let adapters = model.adapters()?;
        let (Some(lora), Some(first)) = (&model.settings.lora, adapters.values().next()) else {
            let message = "the checkpoint has no adapters; export its weights as they are";
            return Err(Error::NotFound(message.into()));
        };
        if let Some((name, name_in_base)) = model.settings.base_names.first_key_value() {
            return Err(Error::invalid(format_args!(
                "the model calls the base's `{name_in_base}` `{name}`, so PEFT would not find its \
                 layers; export the model merged"
            )));
        }
        let base_notes = base.map(|base| model.check_base(base)).transpose()?;

        let mut entries = model.entries();
        let trained = entries
            .iter()
            .filter(|entry| entry.role == Role::Trainable && !is_adapter(&entry.name));
        let whole_modules: BTreeSet<String> =
            trained.map(|entry| module_of(&entry.name).to_owned()).collect();
        if let Some(module) =
            whole_modules.iter().find(|module| adapters.contains_key(module.as_str()))
        {
            return Err(Error::invalid(format_args!(
                "`{module}` has an adapter and has trained itself too, which PEFT cannot load; freeze \
                 what is not an adapter, or export the model merged"
            )));
        }
        entries.retain(|entry| {
            is_adapter(&entry.name) || whole_modules.contains(module_of(&entry.name))
        });
        for entry in &mut entries {
            entry.name = format!("{PREFIX}.{}", without_prefix(&entry.name));
        }

        let mut config = config(lora, first, &adapters);
        let recorded_source = model.settings.base.as_ref().map(|base| base.source.as_str());
        config["base_model_name_or_path"] = json!(recorded_source.or(base.map(Base::source)));
        if !whole_modules.is_empty() {
            config["modules_to_save"] = json!(whole_modules);
        }
        let companions = vec![(CONFIG, format!("{config:#}\n").into_bytes())];
        let mut exported =
            writer::write(self.source, entries, companions, &folder.as_ref().join(WEIGHTS), None)?;
        exported.notes.extend(base_notes.flatten());
        Ok(exported)
    }
}

impl<'a> Model<'a> {
    /// The adapters, by the names that their layers have in the bare model.
    pub(super) fn adapters(&self) -> Result<BTreeMap<&'a str, Adapter<'a>>> {
        let mut adapters = BTreeMap::new();
        for (down_name, down) in self.tensors {
            let Some(layer) = down_name.strip_suffix(&format!(".{}", LayerKind::Linear.down()))
            else {
                continue;
            };
            let Some(lora) = self.settings.lora.as_ref().filter(|lora| lora.unsupported.is_empty())
            else {
                return Err(Error::invalid(
                    "the checkpoint does not say how its adapters are applied, since they are not of \
                     rekindle's `Lora`; export their tensors as they are",
                ));
            };
            let up = self.tensors.get_key_value(&format!("{layer}.{}", LayerKind::Linear.up()));
            let shapes = up.map(|(name, up)| (name, down.shape.as_slice(), up.shape.as_slice()));
            let Some((up_name, &[rank, inputs], &[outputs, _])) = shapes else {
                return Err(Error::invalid(format_args!(
                    "the adapter of `{layer}` is not two matrices"
                )));
            };
            let alpha = lora.alphas.get(layer).copied().unwrap_or(lora.alpha);
            let adapter = Adapter {
                down: down_name,
                up: up_name,
                shape: [outputs, inputs],
                scale: alpha / rank as f64,
                rank,
                alpha,
            };
            adapters.insert(without_prefix(layer), adapter);
        }
        Ok(adapters)
    }
}

/// PEFT's configuration. Layers that differ from `usual` are listed by name.
fn config(lora: &LoraSettings, usual: &Adapter, adapters: &BTreeMap<&str, Adapter>) -> Json {
    let mut ranks = BTreeMap::new();
    let mut alphas = BTreeMap::new();
    for (layer, adapter) in adapters {
        if adapter.rank != usual.rank {
            ranks.insert(layer, adapter.rank);
        }
        if adapter.alpha != usual.alpha {
            alphas.insert(layer, number(adapter.alpha));
        }
    }
    let targets: Vec<&str> = if lora.targets.is_empty() {
        adapters.keys().copied().collect()
    } else {
        lora.targets.iter().map(|target| without_prefix(target)).collect()
    };
    json!({
        "peft_type": "LORA",
        "r": usual.rank,
        "lora_alpha": number(usual.alpha),
        // As a person would write it, and not the `f32`'s exact value.
        "lora_dropout": lora.dropout.to_string().parse::<f64>().unwrap_or_default(),
        "target_modules": targets,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "bias": "none",
        "inference_mode": true,
    })
}

/// Some servers take only a whole number for alpha.
fn number(value: f64) -> Json {
    if value.fract() == 0. { json!(value as i64) } else { json!(value) }
}

/// The layer that a parameter belongs to, as the bare model names it.
fn module_of(name: &str) -> &str {
    let name = without_prefix(name);
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}
