//! Makes a report safe to paste, whatever outside programs have printed into it.

use std::{cmp::Reverse, env};

use regex_lite::Regex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

const HIDDEN: &str = "[hidden]";
const SECRET_NAMES: [&str; 5] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL"];
/// A shorter value would match innocent text.
const SHORTEST_SECRET: usize = 8;

/// Hides UUIDs, serial numbers and the values of secret variables, in every text within `value`.
pub fn redact<T: Serialize + DeserializeOwned>(value: T) -> T {
    // `CUDA_VISIBLE_DEVICES` may hold the start of a UUID alone.
    let pattern = r"\b(GPU-|MIG-)[0-9a-f]{4,}[0-9a-f-]*|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|((?i:serial(?: number)?) *[:=] *)\w+";
    let identifiers = Regex::new(pattern).expect("the pattern is valid");
    let mut secrets: Vec<String> = env::vars_os()
        .filter(|(name, _)| {
            SECRET_NAMES.iter().any(|word| name.to_string_lossy().to_uppercase().contains(word))
        })
        .filter_map(|(_, secret)| {
            secret.into_string().ok().filter(|secret| secret.len() >= SHORTEST_SECRET)
        })
        .collect();
    secrets.sort_by_key(|secret| Reverse(secret.len()));
    let hide = |text: &str| {
        let text =
            secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
        identifiers.replace_all(&text, format!("${{1}}${{2}}{HIDDEN}")).into_owned()
    };
    let mut json = serde_json::to_value(value).expect("reports are plain data");
    for_each_text(&mut json, &hide);
    serde_json::from_value(json).expect("only free text has changed")
}

fn for_each_text(json: &mut Value, hide: &impl Fn(&str) -> String) {
    match json {
        Value::String(text) => *text = hide(text),
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_text(item, hide)),
        Value::Object(fields) => {
            // These are read back as enums, and a secret could be spelt like one.
            let free = fields
                .iter_mut()
                .filter(|(key, _)| !["status", "severity"].contains(&key.as_str()));
            free.for_each(|(_, field)| for_each_text(field, hide));
        }
        _ => {}
    }
}
