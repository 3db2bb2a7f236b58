//! What a checkpoint has to record of an adapter that is imported from PEFT.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rekindle_state::InputRecords;
use serde_json::Value as Json;

use super::{Config, Matrix};
use crate::{BaseRecord, BaseSettings, ModelSettings, stamp::Stamp};

/// The name under which an import keeps an adapter's whole configuration among its extras.
pub const CONFIG_EXTRA: &str = "adapter_config";

/// What a checkpoint has to record of an adapter that is imported from PEFT.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImportedAdapter {
    /// The model's settings, as a program with the same adapters has them. They have a base only
    /// if rekindle has exported the adapter, since PEFT does not record its base's content.
    pub settings: ModelSettings,
    /// The records of the model's inputs.
    pub inputs: InputRecords,
}

impl ImportedAdapter {
    /// Takes the adapter's configuration, the metadata of its safetensors file, and its tensors'
    /// names and shapes. Returns `None` if the configuration is not a JSON object.
    pub fn new<'a>(
        config: &Json,
        metadata: &HashMap<String, String>,
        shapes: impl IntoIterator<Item = (&'a str, &'a [usize])>,
    ) -> Option<Self> {
        let config = Config::new(config.clone())?;
        let mut ranks = BTreeMap::new();
        for (name, shape) in shapes {
            if let Some(matrix) = Matrix::parse(name).filter(|matrix| matrix.is_down)
                && let [rank, _] = shape
            {
                ranks.insert(matrix.layer, *rank);
            }
        }
        let mut settings =
            ModelSettings { lora: Some(config.settings(&ranks)), ..ModelSettings::default() };
        let mut inputs = InputRecords::new();
        if let Some(base) = Stamp::find_in(metadata).and_then(|stamp| stamp.base) {
            let source = config.base_name().unwrap_or_default().to_owned();
            let record = BaseRecord {
                source: source.clone(),
                revision: config.revision().map(String::from),
                hash: Some(base.hash.clone()),
                files: base.files,
                ..BaseRecord::default()
            };
            inputs = record.to_records();
            settings.base = Some(BaseSettings { source, hash: base.hash, dtypes: BTreeSet::new() });
        }
        Some(Self { settings, inputs })
    }
}
