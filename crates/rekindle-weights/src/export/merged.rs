//! A base with a checkpoint's adapters and weights in it, as a whole folder for transformers.

use std::{collections::BTreeMap, path::Path};

use candle_core::DType;
use rekindle_state::Role;
use serde_json::Value as Json;

use super::{
    ExportOptions, Exported, Model, TrainedModel, cast_dtype,
    writer::{self, Entry, Origin},
};
use crate::{
    Base, Error, Result,
    file_name::{CONFIG, WEIGHTS},
    peft::is_adapter,
    text::read_if_present,
};

/// What transformers reads beside the weights and the configuration.
const COMPANIONS: [&str; 14] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
];

impl TrainedModel<'_> {
    /// Writes the files.
    ///
    /// # Errors
    ///
    /// If they would not be the trained model, or cannot be written.
    pub fn export_merged(
        &self,
        folder: impl AsRef<Path>,
        base: &Base,
        options: &ExportOptions,
    ) -> Result<Exported> {
        let folder = folder.as_ref();
        if options.trainable_only {
            return Err(Error::invalid("a merged model is whole; leave out `trainable_only`"));
        }
        let source = base.folder();
        if let (Ok(target), Ok(source)) = (folder.canonicalize(), source.join(".").canonicalize())
            && target == source
        {
            return Err(Error::invalid(format_args!(
                "{folder:?} is the base itself, which the checkpoints need; export into another folder"
            )));
        }
        let model = Model::of(self, options)?;
        let mut notes = Vec::from_iter(model.check_base(base)?);
        let dtype = options.dtype.or(model.base_dtype()).unwrap_or(DType::F32);
        let entries = merge(&model, base, dtype, &mut notes)?;
        if dtype.size_in_bytes() < 4 && entries.iter().any(|entry| entry.adapter.is_some()) {
            notes.push(format!(
                "{} rounds away part of each adapter, which f32 would keep",
                dtype.as_str()
            ));
        }

        let mut companions = Vec::new();
        match read_if_present(&source.join(CONFIG))? {
            Some(config) => companions.push((CONFIG, with_dtype(config, dtype))),
            None => notes.push(format!("the base has no {CONFIG}, which `from_pretrained` needs")),
        }
        for name in COMPANIONS {
            match read_if_present(&source.join(name))? {
                Some(bytes) => companions.push((name, bytes)),
                None if folder.join(name).exists() => {
                    notes.push(format!(
                        "{:?} is not the base's, and loaders will take it",
                        folder.join(name)
                    ));
                }
                None => {}
            }
        }
        let mut exported = writer::write(
            self.source,
            entries,
            companions,
            &folder.join(WEIGHTS),
            options.max_shard_size,
        )?;
        exported.notes.append(&mut notes);
        Ok(exported)
    }
}

fn merge<'a>(
    model: &Model<'a>,
    base: &'a Base,
    dtype: DType,
    notes: &mut Vec<String>,
) -> Result<Vec<Entry<'a>>> {
    let mut entries = BTreeMap::new();
    for (name, tensor) in base.tensors() {
        let entry = Entry {
            name: name.clone(),
            dtype: cast_dtype(tensor.dtype(), Some(dtype)),
            shape: tensor.shape(),
            role: Role::Frozen,
            origin: Origin::Base(tensor),
            adapter: None,
        };
        entries.insert(name.clone(), entry);
    }

    let mut added = Vec::new();
    for stored in model.entries().into_iter().filter(|entry| !is_adapter(&entry.name)) {
        let name = model.settings.name_in_base(&stored.name).to_owned();
        match entries.get(&name) {
            Some(own) if own.shape != stored.shape => {
                return Err(misfit(&name, stored.shape, base));
            }
            Some(_) => {}
            None => added.push(name.clone()),
        }
        entries.insert(
            name.clone(),
            Entry { name, dtype: cast_dtype(stored.dtype, Some(dtype)), ..stored },
        );
    }
    if !added.is_empty() {
        notes.push(format!(
            "the base lacks {added:?}, which its configuration may have no place for"
        ));
    }

    for (layer, adapter) in model.adapters()? {
        let name = model.settings.name_in_base(&format!("{layer}.weight")).to_owned();
        match entries.get_mut(&name) {
            Some(entry) if entry.shape == adapter.shape => entry.adapter = Some(adapter),
            _ => return Err(misfit(&name, &adapter.shape, base)),
        }
    }
    Ok(entries.into_values().collect())
}

fn misfit(name: &str, shape: &[usize], base: &Base) -> Error {
    Error::invalid(format_args!(
        "{} has no `{name}` of shape {shape:?} to merge into; give the base that the model was trained \
         on, or export an adapter if that weight is tied or has been resized",
        base.source()
    ))
}

/// transformers casts the weights to the dtype that the configuration names.
fn with_dtype(config: Vec<u8>, dtype: DType) -> Vec<u8> {
    let Ok(Json::Object(mut fields)) = serde_json::from_slice(&config) else { return config };
    let name = match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        DType::F64 => "float64",
        _ => "float32",
    };
    for key in ["dtype", "torch_dtype"] {
        if let Some(value) = fields.get_mut(key) {
            *value = name.into();
        }
    }
    format!("{:#}\n", Json::Object(fields)).into_bytes()
}
