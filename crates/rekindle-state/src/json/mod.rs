//! Serde values as JSON that comes back bit for bit.
//!
//! It is `serde_json`'s usual form wherever that loses nothing. Elsewhere it is an object with one
//! of the keys below; docs/format.md describes them.

mod de;
mod ser;

use serde::{Serialize, de::DeserializeOwned, ser::Error as _};
pub use serde_json::{Error, Result, Value as Json};

const F32: &str = "$f32";
const F64: &str = "$f64";
const INT: &str = "$int";
const BYTES: &str = "$bytes";
const MAP: &str = "$map";
const SOME: &str = "$some";

/// `serde_json` reads 128 levels, and a manifest needs a few for itself.
const MAX_DEPTH: usize = 100;

/// Writes a value.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Json> {
    let json = value.serialize(ser::Encoder)?;
    if depth(&json) > MAX_DEPTH {
        return Err(Error::custom(format_args!("it is nested over {MAX_DEPTH} levels deep")));
    }
    Ok(json)
}

/// Reads a value back.
pub fn decode<T: DeserializeOwned>(json: &Json) -> Result<T> {
    T::deserialize(de::Decoder(json))
}

/// Encodes `value`, and proves that it can be read back.
pub fn encode_restorable<T: Serialize + DeserializeOwned>(value: &T) -> Result<Json> {
    const ADVICE: &str = "make its Serialize and Deserialize agree";
    let json = encode(value)?;
    let restored: T = decode(&json).map_err(|error| {
        Error::custom(format_args!("it does not read back ({error}); {ADVICE}"))
    })?;
    let again = encode(&restored)?;
    // Hash sets and maps come back equal, but in another order.
    if again != json && unordered(again) != unordered(json.clone()) {
        return Err(Error::custom(format_args!("it reads back as another value; {ADVICE}")));
    }
    Ok(json)
}

/// Forgets the order of maps, so that equal values have equal JSON.
pub fn canonical(json: Json) -> Json {
    match json {
        Json::Array(items) => items.into_iter().map(canonical).collect(),
        Json::Object(fields) => {
            let mut fields: serde_json::Map<_, _> =
                fields.into_iter().map(|(key, value)| (key, canonical(value))).collect();
            if let Some(Json::Array(pairs)) = fields.get_mut(MAP) {
                let mut pairs: Vec<_> = pairs.iter_mut().map(take_pair).collect();
                pairs.sort_by_cached_key(|(key, _)| {
                    (key.as_str().map(String::from), key.to_string())
                });
                return ser::map(pairs);
            }
            fields.sort_keys();
            Json::Object(fields)
        }
        scalar => scalar,
    }
}

/// The key and content of an object that stands for something JSON lacks.
pub fn escape(json: &Json) -> Option<(&str, &Json)> {
    let (key, content) = json.as_object().filter(|fields| fields.len() == 1)?.iter().next()?;
    [F32, F64, INT, BYTES, MAP, SOME].contains(&key.as_str()).then_some((key, content))
}

fn take_pair(pair: &mut Json) -> (Json, Json) {
    let mut take = |index| pair.get_mut(index).map(Json::take).unwrap_or_default();
    (take(0), take(1))
}

fn unordered(json: Json) -> Json {
    fn sort_arrays(json: &mut Json) {
        match json {
            Json::Array(items) => {
                items.iter_mut().for_each(sort_arrays);
                items.sort_by_cached_key(Json::to_string);
            }
            Json::Object(fields) => fields.values_mut().for_each(sort_arrays),
            _ => {}
        }
    }
    let mut json = canonical(json);
    sort_arrays(&mut json);
    json
}

fn depth(json: &Json) -> usize {
    match json {
        Json::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Json::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

#[cfg(test)]
mod tests;
