//! What a checkpoint says about its model, beside the tensors.

use std::collections::BTreeMap;

use rekindle_state::InputRecords;
use serde_json::Value as Json;

use crate::{BaseRecord, LoraSettings, ModelSettings, peft};

/// What a checkpoint says about its model, beside the tensors: its settings, its base, and the
/// configuration of an adapter that came from PEFT.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    pub(crate) settings: ModelSettings,
    pub(crate) base: Option<BaseRecord>,
    /// Only of an adapter that is as PEFT saved it.
    pub(crate) peft: Option<peft::Config>,
    /// Whether that adapter's folder had a tokenizer, which the checkpoint does not hold.
    pub(crate) has_own_tokenizer: bool,
}

impl Provenance {
    /// Takes the model's settings and the records of its inputs. `extras` are those of an import.
    pub fn new(
        settings: ModelSettings,
        inputs: &InputRecords,
        extras: &BTreeMap<String, Json>,
    ) -> Self {
        let peft = extras
            .get(peft::CONFIG_EXTRA)
            .filter(|_| settings.lora.as_ref().is_some_and(LoraSettings::is_imported))
            .and_then(|config| config.as_object().cloned())
            .map(peft::Config::new);
        let has_own_tokenizer = peft.is_some() && extras.contains_key(peft::TOKENIZER_EXTRA);
        let base = BaseRecord::find_in(inputs)
            .or_else(|| record_from_settings(&settings))
            .or_else(|| record_from_peft(peft.as_ref()?));
        Self { settings, base, peft, has_own_tokenizer }
    }

    /// The base that the model was built from, as far as that is known.
    pub fn base(&self) -> Option<&BaseRecord> {
        self.base.as_ref()
    }
}

/// Format 2 has no record of a base but the settings.
fn record_from_settings(settings: &ModelSettings) -> Option<BaseRecord> {
    let base = settings.base.clone()?;
    Some(BaseRecord { source: base.source, hash: Some(base.hash), ..BaseRecord::default() })
}

fn record_from_peft(config: &peft::Config) -> Option<BaseRecord> {
    let source = config.base_name()?.to_owned();
    let revision = config.revision().map(String::from);
    Some(BaseRecord { source, revision, ..BaseRecord::default() })
}
