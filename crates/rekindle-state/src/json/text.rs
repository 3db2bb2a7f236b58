use std::{borrow::Cow, fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::value::RawValue;

use super::{Error, Json, Result, canonical, depth::Depth};

/// `serde_json` reads 128 levels, and a manifest needs a few for itself.
pub(super) const MAX_DEPTH: usize = 100;

pub(super) fn too_deep() -> Error {
    Error::custom(format_args!(
        "it is nested over {MAX_DEPTH} levels deep; store it as a flat list"
    ))
}

/// A value as JSON text, which clones share. A tree of [`Json`] takes 32 bytes for each number.
#[derive(Clone, Debug)]
pub struct JsonText(Arc<RawValue>);

impl JsonText {
    pub(super) fn new(text: String) -> Result<Self> {
        // The encoder writes valid JSON, so reading can only fail at the parser's own depth limit.
        match serde_json::from_str(&text) {
            Ok(Depth(depth)) if depth <= MAX_DEPTH => {
                let raw = RawValue::from_string(text)?;
                Ok(Self(raw.into()))
            }
            _ => Err(too_deep()),
        }
    }

    pub(super) fn raw(&self) -> &RawValue {
        &self.0
    }

    /// The length of the text in bytes.
    pub fn size(&self) -> usize {
        self.0.get().len()
    }

    /// The same as a tree.
    pub fn to_json(&self) -> Json {
        serde_json::from_str(self.0.get()).expect("every constructor has parsed the text")
    }

    /// Text that is the same for equal values, whatever the order of their maps.
    pub fn canonical(&self) -> Cow<'_, str> {
        let text = self.0.get();
        // A stored value may be indented. Any other is canonical unless it has a list of pairs.
        if text.contains('\n') || text.contains(super::MAP) {
            canonical(self.to_json()).to_string().into()
        } else {
            text.into()
        }
    }
}

impl From<&Json> for JsonText {
    fn from(json: &Json) -> Self {
        let raw = serde_json::value::to_raw_value(json).expect("JSON can be written");
        Self(raw.into())
    }
}

impl PartialEq for JsonText {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get() || self.canonical() == other.canonical()
    }
}

impl fmt::Display for JsonText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.canonical())
    }
}

impl Serialize for JsonText {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JsonText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        // Raw text has only been skimmed: its numbers and its depth may be out of range.
        serde_json::from_str::<Depth>(raw.get()).map_err(D::Error::custom)?;
        Ok(Self(raw.into()))
    }
}
