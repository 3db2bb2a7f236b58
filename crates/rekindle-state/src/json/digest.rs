//! A hash of all that serde shows of a value, its types included.
//!
//! JSON does not tell `0.1f32` from `0.1f64`, so an untagged enum may read back as another variant
//! with the same text. Its digest differs. Taking one allocates nothing, so the limits on a value's
//! size are checked here too.

use std::cell::Cell;

use serde::ser::{self, Error as _, Serialize};
use twox_hash::XxHash3_128;

use super::{
    Error, Result,
    text::{MAX_DEPTH, too_deep},
};

/// Numbers of ten digits would fill a manifest at this count.
const MAX_ITEMS: usize = 50_000_000;
/// The limit on a whole manifest.
const MAX_TEXT: usize = 512 << 20;
/// This bounds the recursion, and so the stack. It is above the limit on levels of JSON, since serde
/// also has wrappers, such as `Some`, that add no level there.
const MAX_RECURSION: usize = 4 * MAX_DEPTH;

/// Sequences and maps count in any order, since hash sets and maps read back in another.
pub fn of<T: Serialize + ?Sized>(value: &T) -> Result<u64> {
    value.serialize(&Digester::default())
}

/// Serializes a value into its hash, and counts its items and its bytes of text on the way.
#[derive(Default)]
struct Digester {
    items: Cell<usize>,
    text: Cell<usize>,
    depth: Cell<usize>,
}

impl Digester {
    /// The hash of a value within another.
    fn nested<T: Serialize + ?Sized>(&self, value: &T) -> Result<u64> {
        let depth = self.depth.get();
        if depth == MAX_RECURSION {
            return Err(too_deep());
        }
        self.depth.set(depth + 1);
        let hash = value.serialize(self);
        self.depth.set(depth);
        hash
    }

    fn count_items(&self, count: usize) -> Result<()> {
        self.require_room_for(count)?;
        self.items.set(self.items.get() + count);
        Ok(())
    }

    fn require_room_for(&self, count: usize) -> Result<()> {
        if self.items.get().saturating_add(count) > MAX_ITEMS {
            return Err(too_large(format_args!("{MAX_ITEMS} items")));
        }
        Ok(())
    }

    fn compound(&self, hash: u64, is_ordered: bool) -> Result<Compound<'_>> {
        Ok(Compound { digester: self, hash, is_ordered, key: 0 })
    }
}

fn too_large(limit: std::fmt::Arguments<'_>) -> Error {
    Error::custom(format_args!(
        "it has over {limit}, which do not fit a manifest; hold bulk data in a tensor \
         (`State::variable_tensor`)"
    ))
}

fn hash(bytes: impl AsRef<[u8]>) -> u64 {
    XxHash3_128::oneshot(bytes.as_ref()) as u64
}

/// Combines two hashes, so that their order counts.
fn join(first: u64, second: u64) -> u64 {
    let both = (u128::from(first) << 64) | u128::from(second);
    hash(both.to_le_bytes())
}

macro_rules! numbers {
    ($($method:ident: $type:ty),*) => {
        $(fn $method(self, value: $type) -> Result<u64> {
            Ok(join(hash(stringify!($type)), hash(value.to_le_bytes())))
        })*
    };
}

impl<'a> ser::Serializer for &'a Digester {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    numbers! {
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64,
        serialize_i128: i128, serialize_u128: u128, serialize_f32: f32, serialize_f64: f64
    }

    fn serialize_bool(self, value: bool) -> Result<u64> {
        Ok(join(hash("bool"), value.into()))
    }

    fn serialize_char(self, value: char) -> Result<u64> {
        Ok(join(hash("char"), value.into()))
    }

    fn serialize_str(self, value: &str) -> Result<u64> {
        self.text.set(self.text.get().saturating_add(value.len()));
        if self.text.get() > MAX_TEXT {
            return Err(too_large(format_args!("{MAX_TEXT} bytes of text")));
        }
        Ok(join(hash("str"), hash(value)))
    }

    fn serialize_bytes(self, value: &[u8]) -> Result<u64> {
        self.count_items(value.len())?;
        Ok(join(hash("bytes"), hash(value)))
    }

    fn serialize_none(self) -> Result<u64> {
        Ok(hash("none"))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<u64> {
        Ok(join(hash("some"), self.nested(value)?))
    }

    fn serialize_unit(self) -> Result<u64> {
        Ok(hash("unit"))
    }

    fn serialize_unit_struct(self, name: &str) -> Result<u64> {
        Ok(hash(name))
    }

    fn serialize_unit_variant(self, name: &str, _: u32, variant: &str) -> Result<u64> {
        Ok(join(hash(name), hash(variant)))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result<u64> {
        Ok(join(hash(name), self.nested(value)?))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<u64> {
        let tag = join(hash(name), hash(variant));
        Ok(join(tag, self.nested(value)?))
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'a>> {
        self.require_room_for(len.unwrap_or(0))?;
        self.compound(hash("seq"), false)
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>> {
        self.compound(hash("tuple"), true)
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Compound<'a>> {
        self.compound(hash(name), true)
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Compound<'a>> {
        self.compound(join(hash(name), hash(variant)), true)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'a>> {
        self.require_room_for(len.unwrap_or(0))?;
        self.compound(hash("map"), false)
    }

    fn serialize_struct(self, name: &str, _: usize) -> Result<Compound<'a>> {
        self.compound(hash(name), false)
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Compound<'a>> {
        self.compound(join(hash(name), hash(variant)), false)
    }
}

/// The hash so far of a sequence, a tuple, a map or a struct.
struct Compound<'a> {
    digester: &'a Digester,
    hash: u64,
    is_ordered: bool,
    /// Of the key whose value comes next, if there are keys.
    key: u64,
}

impl Compound<'_> {
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.digester.count_items(1)?;
        let item = join(self.key, self.digester.nested(value)?);
        if self.is_ordered {
            self.hash = join(self.hash, item);
        } else {
            // A sum is the same in any order.
            self.hash = self.hash.wrapping_add(item);
        }
        Ok(())
    }
}

macro_rules! compounds {
    ($($trait:ident::$method:ident($($name:ident)?)),*) => {
        $(impl ser::$trait for Compound<'_> {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &str,)? value: &T) -> Result<()> {
                $(self.key = hash($name);)?
                self.add(value)
            }

            fn end(self) -> Result<u64> {
                Ok(self.hash)
            }
        })*
    };
}

compounds! {
    SerializeSeq::serialize_element(), SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(), SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(name), SerializeStructVariant::serialize_field(name)
}

impl ser::SerializeMap for Compound<'_> {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.key = self.digester.nested(key)?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.add(value)
    }

    fn end(self) -> Result<u64> {
        Ok(self.hash)
    }
}
