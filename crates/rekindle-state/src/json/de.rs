use serde::{
    Deserialize, Deserializer,
    de::{
        Error as _, IntoDeserializer, Visitor,
        value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use super::{BYTES, Error, F32, F64, INT, Json, MAP, Result, SOME, escape};

pub struct Decoder<'a>(pub &'a Json);

fn malformed(json: &Json) -> Error {
    Error::custom(format_args!("{json} is malformed"))
}

fn fields<'a>(
    fields: &'a serde_json::Map<String, Json>,
) -> MapDeserializer<'a, impl Iterator<Item = (&'a str, Decoder<'a>)>, Error> {
    MapDeserializer::new(fields.iter().map(|(key, value)| (key.as_str(), Decoder(value))))
}

fn pairs<'a>(
    content: &'a Json,
) -> Result<MapDeserializer<'a, impl Iterator<Item = (Decoder<'a>, Decoder<'a>)>, Error>> {
    let pair = |pair: &'a Json| match pair.as_array()?.as_slice() {
        [key, value] => Some((Decoder(key), Decoder(value))),
        _ => None,
    };
    let pairs: Option<Vec<_>> = content.as_array().and_then(|all| all.iter().map(pair).collect());
    Ok(MapDeserializer::new(pairs.ok_or_else(|| malformed(content))?.into_iter()))
}

impl<'a> Deserializer<'a> for Decoder<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let Some((tag, content)) = escape(self.0) else {
            return match self.0 {
                Json::Array(items) => {
                    SeqDeserializer::new(items.iter().map(Decoder)).deserialize_any(visitor)
                }
                Json::Object(object) => fields(object).deserialize_any(visitor),
                scalar => scalar.deserialize_any(visitor),
            };
        };
        let text = content.as_str().unwrap_or_default();
        let bad = |_| malformed(self.0);
        match tag {
            F32 => visitor.visit_f32(f32::from_bits(u32::from_str_radix(text, 16).map_err(bad)?)),
            F64 => visitor.visit_f64(f64::from_bits(u64::from_str_radix(text, 16).map_err(bad)?)),
            INT if text.starts_with('-') => visitor.visit_i128(text.parse().map_err(bad)?),
            INT => visitor.visit_u128(text.parse().map_err(bad)?),
            BYTES => visitor.visit_byte_buf(Vec::deserialize(content)?),
            MAP => pairs(content)?.deserialize_any(visitor),
            _ => visitor.visit_some(Decoder(content)),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match escape(self.0) {
            Some((SOME, content)) => visitor.visit_some(Decoder(content)),
            _ if self.0.is_null() => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        match (escape(self.0), self.0) {
            (Some((MAP, content)), _) => {
                visitor.visit_enum(MapAccessDeserializer::new(pairs(content)?))
            }
            (_, Json::Object(object)) => {
                visitor.visit_enum(MapAccessDeserializer::new(fields(object)))
            }
            (_, Json::String(variant)) => visitor.visit_enum(variant.as_str().into_deserializer()),
            _ => self.deserialize_any(visitor),
        }
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'a> IntoDeserializer<'a, Error> for Decoder<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
