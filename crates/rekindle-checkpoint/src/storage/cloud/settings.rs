//! One cloud's settings: its variables, and over them the caller's options.

use std::{collections::HashMap, env, hash::Hash, str::FromStr};

use url::Url;

use super::is_plain;
use crate::{Error, Result, storage::location::Options};

/// One of `object_store`'s configuration keys.
pub trait Key: FromStr + AsRef<str> + Copy + Eq + Hash {}

impl<K: FromStr + AsRef<str> + Copy + Eq + Hash> Key for K {}

pub struct Settings<K>(HashMap<K, String>);

/// A variable's value. The line end that `$(cat key)` or a Windows `.env` file leaves is dropped.
pub fn variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

impl<K: Key> Settings<K> {
    /// Only variables with the prefix count, or a bare `TOKEN` or `TIMEOUT` would set up the client.
    pub fn from_environment(prefix: &str) -> Self {
        let mut names: Vec<_> =
            env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
        // Two spellings of one setting are then decided alike on every machine.
        names.sort();
        let setting = |name: &String| Some((name.to_lowercase().parse().ok()?, variable(name)?));
        Self(names.iter().filter(|name| name.starts_with(prefix)).filter_map(setting).collect())
    }

    /// In each of the `displaced` pairs, an option for the first also cancels the second.
    pub fn with_options(mut self, options: Options, displaced: &[(K, K)]) -> Result<Self> {
        let mut given = HashMap::new();
        for (name, value) in options {
            let key: K = name.to_lowercase().parse().map_err(|_| {
                Error::invalid(format_args!(
                    "`{name}` is not an option of this kind of store; the options are \
                     `object_store`'s configuration keys, such as `timeout`"
                ))
            })?;
            given.insert(key, value.trim().to_owned());
        }
        for (_, cancelled) in displaced.iter().filter(|(key, _)| given.contains_key(key)) {
            self.0.remove(cancelled);
        }
        self.0.extend(given);
        Ok(self)
    }

    /// Sets `key` unless it is set.
    pub fn or(&mut self, key: K, value: Option<impl Into<String>>) {
        if let Some(value) = value {
            self.0.entry(key).or_insert_with(|| value.into());
        }
    }

    pub fn get(&self, key: K) -> Option<&str> {
        self.0.get(&key).map(String::as_str)
    }

    /// Naming an `http://` endpoint is consent enough.
    pub fn allow_http_for(&mut self, endpoint: K, allow_http: K) {
        let is_http = self.get(endpoint).is_some_and(|url| url.starts_with("http://"));
        self.or(allow_http, is_http.then_some("true"));
    }

    pub fn apply<B>(&self, builder: B, set: impl Fn(B, K, String) -> B) -> B {
        self.0.iter().fold(builder, |builder, (key, value)| set(builder, *key, value.clone()))
    }

    /// `object_store` panics on a value that does not fit in a URL or a header.
    pub fn validate(&self) -> Result<()> {
        for (key, value) in &self.0 {
            let name = key.as_ref();
            let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
            let expected = if has(&["endpoint", "base_url"]) && !has(&["use_"]) {
                let is_usable = |url: Url| {
                    matches!(url.scheme(), "http" | "https")
                        && (url.username(), url.password(), url.query()) == ("", None, None)
                        && value.bytes().all(|byte| byte.is_ascii_graphic())
                };
                (!Url::parse(value).is_ok_and(is_usable))
                    .then_some("a URL such as `https://host:9000`, with no password or query")
            } else if has(&["region", "account_name"]) {
                (!is_plain(value)).then_some("made of letters, digits, `.`, `_` and `-`")
            } else if has(&["access_key", "token"]) && !has(&["file"]) {
                (!value.is_ascii() || value.contains(char::is_control))
                    .then_some("one line of ASCII")
            } else {
                None
            };
            if let Some(expected) = expected {
                return Err(Error::invalid(format_args!(
                    "the setting `{name}` has to be {expected}"
                )));
            }
        }
        Ok(())
    }

    pub fn secrets(&self) -> Vec<String> {
        let is_secret = |name: &str| {
            ["key", "secret", "token", "proxy_url"].iter().any(|word| name.contains(word))
                && !name.ends_with("_file")
                && !name.ends_with("_enabled")
        };
        let values =
            self.0.iter().filter(|(key, _)| is_secret(key.as_ref())).map(|(_, value)| value);
        // An Azure token is a query, which may be sent in another order. Its `sig` is what counts.
        let signature = |value: &str| {
            value.split(['&', '?']).find(|pair| pair.starts_with("sig=")).map(String::from)
        };
        let secrets = values.flat_map(|value| [Some(value.clone()), signature(value)]).flatten();
        // Hiding a word as short as `key` would only garble the message.
        secrets.filter(|secret| secret.len() >= 6).collect()
    }
}
