use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::CString,
    fmt::Debug,
};

use rand::Rng as _;
use serde::Deserialize;
use serde_json::json;

use super::*;

/// Goes through text, as a manifest does.
fn round_trip<T: Serialize + DeserializeOwned>(value: &T) -> T {
    let text = serde_json::to_string(&encode_restorable(value).unwrap()).unwrap();
    decode(&serde_json::from_str(&text).unwrap()).unwrap()
}

fn assert_survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(round_trip(&value), value);
}

#[test]
fn floats_keep_every_bit() {
    let mut random = crate::Rng::seeded(1).stream("bits");
    let special = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -0.0, 5e-324].map(f64::to_bits);
    for bits in (0..20_000).map(|_| random.random::<u64>()).chain(special) {
        assert_eq!(round_trip(&f64::from_bits(bits)).to_bits(), bits);
        let bits = (bits >> 32) as u32;
        assert_eq!(round_trip(&f32::from_bits(bits)).to_bits(), bits);
    }
    // Its shortest digits, read as an f64 and rounded again, give its neighbour.
    assert_survives(7.038531e-26_f32);
}

#[test]
fn what_plain_json_loses_survives() {
    assert_survives(Some(f64::INFINITY));
    assert_survives([None, Some(None), Some(Some(None)), Some(Some(Some(1)))]);
    assert_survives(Some(()));
    assert_survives((u128::MAX, i128::MIN, i128::MAX, u64::MAX, 'é'));
    assert_survives(CString::new("bytes").unwrap());
    assert_survives(BTreeMap::from([((1, 2), "tuple keys".to_owned())]));
    assert_survives(BTreeMap::from([("$f64".to_owned(), "7ff0000000000000".to_owned())]));
    assert_survives((0..50).map(|n| (n.to_string(), n)).collect::<HashMap<_, _>>());
    assert_survives((0..50).collect::<HashSet<_>>());
}

#[test]
fn every_kind_of_enum_survives() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    enum External {
        Unit,
        #[serde(rename = "$some")]
        Newtype(f32),
        Tuple(u8, f64),
        Struct {
            z: Option<f64>,
            a: Internal,
        },
    }
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    #[serde(tag = "type")]
    enum Internal {
        Best { loss: f64 },
    }
    let a = Internal::Best { loss: f64::INFINITY };
    assert_survives([
        External::Unit,
        External::Newtype(f32::NEG_INFINITY),
        External::Tuple(1, 0.1),
        External::Struct { z: None, a },
    ]);
}

#[test]
fn ordinary_values_are_ordinary_json() {
    #[derive(Serialize)]
    struct Config {
        width: u32,
        dropout: f32,
        name: Option<&'static str>,
    }
    let encoded = encode(&Config { width: 8, dropout: 0.1, name: Some("a") }).unwrap();
    assert_eq!(encoded, json!({"dropout": 0.1, "name": "a", "width": 8}));
}

#[test]
fn hash_order_does_not_reach_the_canonical_form() {
    let pairs = || (0..50).map(|n| (n.to_string(), n));
    let hashed = canonical(encode(&pairs().collect::<HashMap<_, _>>()).unwrap());
    assert_eq!(hashed, encode(&pairs().collect::<BTreeMap<_, _>>()).unwrap());
}

#[test]
fn a_value_that_would_not_come_back_is_refused() {
    #[derive(Serialize, Deserialize)]
    struct Unreadable(#[serde(serialize_with = "as_text")] u32);
    fn as_text<S: serde::Serializer>(n: &u32, to: S) -> std::result::Result<S::Ok, S::Error> {
        to.collect_str(n)
    }
    #[derive(Serialize, Deserialize)]
    struct Forgetful {
        #[serde(skip_deserializing)]
        seen: u32,
    }
    let deep = (0..200).fold(json!(0), |inner, _| json!([inner]));
    for (refusal, reason) in [
        (encode_restorable(&Unreadable(1)), "does not read back"),
        (encode_restorable(&Forgetful { seen: 1 }), "another value"),
        (encode_restorable(&deep), "nested"),
    ] {
        assert!(refusal.unwrap_err().to_string().contains(reason));
    }
}

#[test]
fn an_untagged_variant_that_would_come_back_as_another_is_refused() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Metres(u8);
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    #[serde(untagged)]
    enum Untagged {
        Small(u8),
        Large(u64),
        Length(Metres),
        Single(f32),
        Double(f64),
        Letter(char),
        Text(String),
    }
    use Untagged::*;
    assert_survives([Small(1), Large(300), Single(0.1), Letter('a'), Text("ab".into())]);
    for changed in [Double(0.1), Large(1), Length(Metres(1)), Text("a".into())] {
        let refusal = encode_restorable(&vec![Some(changed)]).unwrap_err();
        assert!(refusal.to_string().contains("another value"), "{refusal}");
    }
}

#[test]
fn a_value_too_large_for_a_manifest_is_refused_with_advice() {
    // Units take no memory, so only the count can refuse them.
    let refusal = encode_restorable(&vec![(); 200_000_000]).unwrap_err();
    assert!(refusal.to_string().contains("in a tensor"), "{refusal}");
}

#[test]
fn stored_text_is_equal_whatever_its_indentation_and_the_order_of_its_maps() {
    let stored = |text| serde_json::from_str::<JsonText>(text).unwrap();
    let live = encode_restorable(&BTreeMap::from([("a".to_owned(), [1]), ("b".into(), [2])]));
    let live = live.unwrap();
    assert_eq!(live, stored("{\n  \"a\": [\n 1\n],\n  \"b\": [2]\n}"));
    assert_eq!(live, stored(r#"{"$map":[["b",[2]],["a",[1]]]}"#));
    assert_ne!(live, stored(r#"{"a":[1],"b":[3]}"#));
    assert!(serde_json::from_str::<JsonText>("[1e999]").is_err());
}

#[test]
fn a_value_that_would_overflow_the_stack_is_refused() {
    /// Only its depth is held, so dropping it does not recurse.
    #[derive(Clone, Copy, Deserialize)]
    struct Nested {
        depth: usize,
        in_lists: bool,
    }

    impl Serialize for Nested {
        fn serialize<S: serde::Serializer>(&self, to: S) -> std::result::Result<S::Ok, S::Error> {
            let Some(depth) = self.depth.checked_sub(1) else { return to.serialize_unit() };
            let inner = Self { depth, ..*self };
            if self.in_lists { [inner].serialize(to) } else { Some(inner).serialize(to) }
        }
    }

    for in_lists in [true, false] {
        let value = Nested { depth: 200_000, in_lists };
        assert!(encode(&value).unwrap_err().to_string().contains("nested over 100"));
        assert!(encode_restorable(&value).unwrap_err().to_string().contains("nested over 100"));
    }
    assert!(encode(&Nested { depth: 100, in_lists: true }).is_ok());
}
