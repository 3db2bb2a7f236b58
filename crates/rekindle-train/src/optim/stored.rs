//! Reads an optimizer's configuration back from the settings that a checkpoint holds for it.

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::Value;

/// The method of the parameters that are in no named group. An import has only PyTorch's numbered
/// groups, and its first one is taken.
pub fn main_method<'de, M: DeserializeOwned, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<M, D::Error> {
    let settings = Value::deserialize(deserializer)?;
    let imported = settings.pointer("/groups/0").filter(|_| settings.get("lr").is_none());
    let mut group = imported.unwrap_or(&settings).clone();
    // With no scheduler, PyTorch records only the learning rate that it had come to.
    if let Some(fields) = group.as_object_mut()
        && let Some(last_lr) = fields.remove("last_lr")
    {
        fields.entry("lr").or_insert(last_lr);
    }
    serde_json::from_value(group).map_err(D::Error::custom)
}
