//! What a merged model changes in its base's `config.json`.

use std::path::Path;

use candle_core::DType;
use serde_json::{Map, Value as Json, json};

use crate::{Error, Result, text};

pub struct ServedConfig<'a> {
    pub dtype: DType,
    /// Only if it is another than the base's.
    pub class: Option<String>,
    pub is_untied: bool,
    /// How many labels a classifier has, and their names if those were given.
    pub labels: Option<(usize, &'a [String])>,
}

impl ServedConfig<'_> {
    /// The text of the base's configuration, with these changes.
    pub fn apply_to(&self, path: &Path) -> Result<String> {
        let mut fields: Map<String, Json> = serde_json::from_str(&text::read(path)?)
            .map_err(|error| Error::invalid_file(path, format_args!("is not valid: {error}")))?;
        self.apply_to_weights(&mut fields);
        // A model of text and images has the settings of its language model here too.
        if let Some(Json::Object(text_fields)) = fields.get_mut("text_config") {
            self.apply_to_weights(text_fields);
        }
        if let Some(class) = &self.class {
            fields.insert("architectures".into(), json!([class]));
        }
        if let Some((count, names)) = self.labels {
            set_labels(&mut fields, count, names);
        }
        Ok(format!("{:#}\n", Json::Object(fields)))
    }

    fn apply_to_weights(&self, fields: &mut Map<String, Json>) {
        // transformers casts the weights to the dtype that the configuration names.
        let dtype = match self.dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            DType::F64 => "float64",
            _ => "float32",
        };
        for key in ["dtype", "torch_dtype"] {
            if let Some(value) = fields.get_mut(key) {
                *value = dtype.into();
            }
        }
        if self.is_untied {
            fields.insert("tie_word_embeddings".into(), json!(false));
        }
    }
}

/// The base's labels stay if they are as many, and no others were given.
fn set_labels(fields: &mut Map<String, Json>, count: usize, names: &[String]) {
    let own = fields.get("id2label").and_then(Json::as_object);
    if names.is_empty() && own.is_some_and(|own| own.len() == count) {
        return;
    }
    let mut id_to_label = Map::new();
    let mut label_to_id = Map::new();
    for id in 0..count {
        let label = names.get(id).cloned().unwrap_or_else(|| format!("LABEL_{id}"));
        id_to_label.insert(id.to_string(), json!(label));
        label_to_id.insert(label, json!(id));
    }
    fields.remove("num_labels");
    fields.insert("id2label".into(), id_to_label.into());
    fields.insert("label2id".into(), label_to_id.into());
}
