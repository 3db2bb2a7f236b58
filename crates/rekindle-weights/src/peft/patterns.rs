//! PEFT's `rank_pattern` and `alpha_pattern`, which give some layers a value of their own.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use regex_lite::Regex;
use serde_json::Value as Json;

/// Regular expressions with their values. The first that matches a layer counts.
#[derive(Clone, Debug)]
pub struct Patterns(Vec<(Regex, Json)>);

impl Patterns {
    /// Returns `None` if a pattern or its value cannot be read.
    pub fn new<'a>(patterns: impl IntoIterator<Item = (&'a String, &'a Json)>) -> Option<Self> {
        let mut parsed = Vec::new();
        for (pattern, value) in patterns {
            // PEFT matches a pattern with the end of a layer's name, after a dot.
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok()?;
            parsed.push((regex, value.is_number().then(|| value.clone())?));
        }
        Some(Self(parsed))
    }

    pub fn first(&self, layer: &str) -> Option<&Json> {
        self.matching(layer).next()
    }

    /// Whether the order of the patterns decides the layer's value.
    pub fn is_ambiguous(&self, layer: &str) -> bool {
        self.matching(layer).any(|value| Some(value) != self.first(layer))
    }

    fn matching(&self, layer: &str) -> impl Iterator<Item = &Json> {
        self.0.iter().filter(move |(regex, _)| regex.is_match(layer)).map(|(_, value)| value)
    }
}

/// A checkpoint keeps JSON with sorted keys. So if the order of `patterns` matters for one of
/// `layers`, this returns patterns that each match a single layer.
pub fn without_order(
    patterns: &IndexMap<String, Json>,
    layers: &[&str],
) -> Option<BTreeMap<String, Json>> {
    let patterns = Patterns::new(patterns)?;
    if !layers.iter().any(|layer| patterns.is_ambiguous(layer)) {
        return None;
    }
    let mut exact = BTreeMap::new();
    for layer in layers {
        if let Some(value) = patterns.first(layer) {
            exact.insert(format!("^{}", regex_lite::escape(layer)), value.clone());
        }
    }
    Some(exact)
}
