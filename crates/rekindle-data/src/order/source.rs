//! What the order knows of each data set.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Interleave;
use crate::{Error, Identity, Result, content::Contents, mixture::Part};

#[derive(Debug)]
pub struct Sources {
    /// In the order of their names.
    pub list: Vec<Source>,
    pub interleave: Interleave,
    pub contents: Arc<Contents>,
    /// Why they cannot be used. A loader's constructors do not fail, so it is told later.
    problem: Option<String>,
}

#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub weight: f64,
    /// At least 1.
    pub len: u64,
    pub identity: Identity,
}

/// A source's next sample.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cursor {
    pub epoch: u64,
    pub offset: u64,
}

impl Sources {
    /// `parts` are in the order of their names.
    pub fn of<T: 'static>(parts: &[Part<T>]) -> Self {
        let (list, problem) = match describe_all(parts) {
            Ok(list) => (list, None),
            Err(problem) => (Vec::new(), Some(problem)),
        };
        let weights = Vec::from_iter(list.iter().map(|source| source.weight));
        let mut files = Vec::new();
        for source in &list {
            for (file, content) in &source.identity.contents {
                files.push((format!("sources.{}.files.{file}", source.name), content.clone()));
            }
        }
        Self {
            list,
            interleave: Interleave::new(&weights),
            contents: Contents::new(files),
            problem,
        }
    }

    pub fn check(&self) -> Result<()> {
        match &self.problem {
            Some(problem) => Err(Error::invalid(problem)),
            None => Ok(()),
        }
    }
}

fn describe_all<T: 'static>(parts: &[Part<T>]) -> Result<Vec<Source>, String> {
    let mut list: Vec<Source> = Vec::new();
    for part in parts {
        let name = &part.name;
        if list.last().is_some_and(|last| last.name == *name) {
            return Err(format!("two sources are named `{name}`; give each a name of its own"));
        }
        list.push(describe(part).map_err(|problem| format!("source `{name}` {problem}"))?);
    }
    if !list.iter().any(|source| source.weight > 0.) {
        return Err("the mixture has no source with a weight above 0; add one".into());
    }
    Ok(list)
}

fn describe<T: 'static>(part: &Part<T>) -> Result<Source, String> {
    let Part { name, weight, dataset } = part;
    // The name is one step in the dotted names of settings.
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if name.is_empty() || !name.bytes().all(is_allowed) {
        return Err("needs a name made of ASCII letters, digits, `_` and `-`".into());
    }
    if !(0.0..f64::INFINITY).contains(weight) {
        return Err(format!("has the weight {weight}, which must be finite and at least 0"));
    }
    let identity = dataset.identity().map_err(|error| format!("cannot be used: {error}"))?;
    let len = dataset.len() as u64;
    if len == 0 {
        return Err("has no items, and must have 1 or more".into());
    }
    Ok(Source { name: name.clone(), weight: *weight, len, identity })
}

impl Cursor {
    pub fn advance(&mut self, samples: u64, len: u64) {
        let offset = u128::from(self.offset) + u128::from(samples);
        let epochs = offset / u128::from(len);
        self.epoch = self.epoch.saturating_add(epochs as u64);
        self.offset = (offset % u128::from(len)) as u64;
    }

    /// A source that has shrunk to below the cursor starts its next epoch.
    pub fn within(self, len: u64) -> Self {
        if self.offset < len {
            self
        } else {
            Self { epoch: self.epoch.saturating_add(1), offset: 0 }
        }
    }
}
