//! One cloud's settings: its variables, and over them the caller's options.

use std::{collections::HashMap, env, hash::Hash, str::FromStr};

use url::{Url, form_urlencoded};

use super::is_plain;
use crate::{
    Error, Result,
    storage::{Options, secrets::describe_option},
};

/// One of `object_store`'s configuration keys.
pub trait Key: FromStr + AsRef<str> + Copy + Eq + Hash {}

impl<K: FromStr + AsRef<str> + Copy + Eq + Hash> Key for K {}

pub struct Settings<K>(HashMap<K, String>);

/// A variable's value. The line end that `$(cat key)` or a Windows `.env` file leaves is dropped.
pub fn variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?;
    let value = value.trim();
    if value.is_empty() {
        return None;
    }
    Some(value.to_owned())
}

impl<K: Key> Settings<K> {
    /// Only variables with the prefix count, or a bare `TOKEN` or `TIMEOUT` would set up the client.
    pub fn from_environment(prefix: &str) -> Self {
        let mut names: Vec<_> =
            env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
        // Two spellings of one setting are then decided alike on every machine.
        names.sort();
        let mut settings = HashMap::new();
        for name in names.iter().filter(|name| name.starts_with(prefix)) {
            if let Ok(key) = name.to_lowercase().parse()
                && let Some(value) = variable(name)
            {
                settings.insert(key, value);
            }
        }
        Self(settings)
    }

    /// In each of the `displaced` pairs, an option for the first also cancels the second.
    pub fn with_options(mut self, options: Options, displaced: &[(K, K)]) -> Result<Self> {
        let mut given = HashMap::new();
        for (name, value) in options {
            let key: K = name.to_lowercase().parse().map_err(|_| {
                Error::invalid(format_args!(
                    "{} is not one that this kind of store has; the options are \
                     `object_store`'s configuration keys, such as `timeout`",
                    describe_option(name, value)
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
    pub fn set_default(&mut self, key: K, value: Option<impl Into<String>>) {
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
        self.set_default(allow_http, is_http.then_some("true"));
    }

    pub fn apply<B>(&self, mut builder: B, set: impl Fn(B, K, String) -> B) -> B {
        for (key, value) in &self.0 {
            builder = set(builder, *key, value.clone());
        }
        builder
    }

    /// `object_store` panics on a value that does not fit in a URL or a header.
    pub fn validate(&self) -> Result<()> {
        for (key, value) in &self.0 {
            let name = key.as_ref();
            if let Err(expected) = check_value(name, value) {
                let message = format_args!("the setting `{name}` has to be {expected}");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }

    /// The texts that no error may hold.
    pub fn secrets(&self) -> Vec<String> {
        let mut secrets = Vec::new();
        for (key, value) in &self.0 {
            if !is_secret(key.as_ref()) {
                continue;
            }
            secrets.push(value.clone());
            // An Azure token is a query. A server may quote its signature alone, escaped or not.
            for pair in value.split(['&', '?']) {
                let Some(signature) = pair.strip_prefix("sig=") else { continue };
                secrets.push(signature.to_owned());
                let keeping_plus = signature.replace('+', "%2B");
                let unescaped = form_urlencoded::parse(keeping_plus.as_bytes());
                secrets.extend(unescaped.map(|(text, _)| text.into_owned()));
            }
        }
        // Hiding a word as short as `key` would only garble the message.
        secrets.retain(|secret| secret.len() >= 6);
        secrets
    }
}

/// Says what was expected, if the value does not suit the setting of this name.
fn check_value(name: &str, value: &str) -> Result<(), &'static str> {
    let is_about = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if is_about(&["endpoint", "base_url"]) && !is_about(&["use_"]) {
        if !is_plain_url(value) {
            return Err("a URL such as `https://host:9000`, with no password or query");
        }
    } else if is_about(&["region", "account_name"]) {
        if !is_plain(value) {
            return Err("made of letters, digits, `.`, `_` and `-`");
        }
    } else if is_about(&["access_key", "token"]) && !is_about(&["file"]) {
        let is_one_line = value.is_ascii() && !value.contains(char::is_control);
        if !is_one_line {
            return Err("one line of ASCII");
        }
    }
    Ok(())
}

fn is_plain_url(text: &str) -> bool {
    let Ok(url) = Url::parse(text) else { return false };
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
        && url.query().is_none()
        && text.bytes().all(|byte| byte.is_ascii_graphic())
}

fn is_secret(name: &str) -> bool {
    ["key", "secret", "token", "proxy_url"].iter().any(|word| name.contains(word))
        && !name.ends_with("_file")
        && !name.ends_with("_enabled")
}
