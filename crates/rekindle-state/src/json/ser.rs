use serde::ser::{self, Serialize};

use super::{BYTES, Error, F32, F64, INT, Json, MAP, Result, SOME, escape};

pub struct Encoder;

/// A sequence, map or struct under construction.
#[derive(Default)]
pub struct Compound {
    variant: Option<&'static str>,
    keys: Vec<Json>,
    values: Vec<Json>,
}

fn tagged(tag: &str, content: impl Into<Json>) -> Json {
    Json::from_iter([(tag, content)])
}

/// An object if that keeps the keys and their order, and otherwise a list of pairs.
pub fn map(pairs: Vec<(Json, Json)>) -> Json {
    let names = pairs.iter().map(|(key, _)| key.as_str().filter(|name| !name.starts_with('$')));
    match names.collect::<Option<Vec<_>>>().filter(|names| names.is_sorted_by(|a, b| a < b)) {
        Some(names) => {
            let names: Vec<String> = names.into_iter().map(String::from).collect();
            names.into_iter().zip(pairs.into_iter().map(|(_, value)| value)).collect()
        }
        None => tagged(MAP, Json::from_iter(pairs.into_iter().map(|(k, v)| vec![k, v]))),
    }
}

macro_rules! as_they_are {
    ($($method:ident: $type:ty),*) => {
        $(fn $method(self, value: $type) -> Result<Json> {
            Ok(value.into())
        })*
    };
}

impl ser::Serializer for Encoder {
    type Ok = Json;
    type Error = Error;
    type SerializeSeq = Compound;
    type SerializeTuple = Compound;
    type SerializeTupleStruct = Compound;
    type SerializeTupleVariant = Compound;
    type SerializeMap = Compound;
    type SerializeStruct = Compound;
    type SerializeStructVariant = Compound;

    as_they_are! {
        serialize_bool: bool, serialize_str: &str,
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64
    }

    fn serialize_i128(self, value: i128) -> Result<Json> {
        Ok(i64::try_from(value).map_or_else(|_| tagged(INT, value.to_string()), Json::from))
    }

    fn serialize_u128(self, value: u128) -> Result<Json> {
        Ok(u64::try_from(value).map_or_else(|_| tagged(INT, value.to_string()), Json::from))
    }

    fn serialize_f32(self, value: f32) -> Result<Json> {
        if !value.is_finite() {
            return Ok(tagged(F32, format!("{:08x}", value.to_bits())));
        }
        // 0.1 reads better than 0.10000000149011612, where rounding twice does no harm.
        let short = format!("{value:e}").parse::<f64>().ok().filter(|short| *short as f32 == value);
        Ok(short.unwrap_or(value.into()).into())
    }

    fn serialize_f64(self, value: f64) -> Result<Json> {
        Ok(if value.is_finite() {
            value.into()
        } else {
            tagged(F64, format!("{:016x}", value.to_bits()))
        })
    }

    fn serialize_char(self, value: char) -> Result<Json> {
        Ok(value.to_string().into())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<Json> {
        Ok(tagged(BYTES, bytes))
    }

    fn serialize_none(self) -> Result<Json> {
        Ok(Json::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Json> {
        let json = value.serialize(self)?;
        let ambiguous = json.is_null() || matches!(escape(&json), Some((SOME, _)));
        Ok(if ambiguous { tagged(SOME, json) } else { json })
    }

    fn serialize_unit(self) -> Result<Json> {
        Ok(Json::Null)
    }

    fn serialize_unit_struct(self, _: &str) -> Result<Json> {
        Ok(Json::Null)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result<Json> {
        Ok(variant.into())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<Json> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<Json> {
        Ok(map(vec![(variant.into(), value.serialize(self)?)]))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound> {
        Ok(Compound::default())
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound> {
        Ok(Compound::default())
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Compound> {
        Ok(Compound::default())
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Compound> {
        Ok(Compound { variant: Some(variant), ..Compound::default() })
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Compound> {
        Ok(Compound::default())
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Compound> {
        Ok(Compound::default())
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Compound> {
        Ok(Compound { variant: Some(variant), ..Compound::default() })
    }
}

impl Compound {
    fn push<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.values.push(value.serialize(Encoder)?);
        Ok(())
    }

    fn finish(self, join: impl FnOnce(Vec<Json>, Vec<Json>) -> Json) -> Result<Json> {
        let content = join(self.keys, self.values);
        Ok(match self.variant {
            Some(variant) => map(vec![(variant.into(), content)]),
            None => content,
        })
    }
}

macro_rules! sequences {
    ($($trait:ident::$method:ident),*) => {
        $(impl ser::$trait for Compound {
            type Ok = Json;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
                self.push(value)
            }

            fn end(self) -> Result<Json> {
                self.finish(|_, values| values.into())
            }
        })*
    };
}

sequences! {
    SerializeSeq::serialize_element, SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field, SerializeTupleVariant::serialize_field
}

macro_rules! structs {
    ($($trait:ident),*) => {
        $(impl ser::$trait for Compound {
            type Ok = Json;
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, key: &str, value: &T) -> Result<()> {
                self.keys.push(key.into());
                self.push(value)
            }

            fn end(self) -> Result<Json> {
                // The order of a struct's fields means nothing, and sorted they make an object.
                self.finish(|keys, values| {
                    let mut fields: Vec<_> = keys.into_iter().zip(values).collect();
                    fields.sort_by(|(a, _), (b, _)| a.as_str().cmp(&b.as_str()));
                    map(fields)
                })
            }
        })*
    };
}

structs!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Compound {
    type Ok = Json;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.keys.push(key.serialize(Encoder)?);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.push(value)
    }

    fn end(self) -> Result<Json> {
        self.finish(|keys, values| map(keys.into_iter().zip(values).collect()))
    }
}
