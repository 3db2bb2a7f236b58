use std::{convert::Infallible, fmt, str::FromStr, sync::Arc};

use crate::{Error, ErrorKind, Result, format::Id, log::Entry, storage::Storage};

/// Names one of a store's checkpoints. Of several with one step or label, it is the last to have
/// been the head.
///
/// As text it is `head`, a step, an id, or else a label. `label:42` is a label that looks like one
/// of the others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pick {
    /// The one that a run would resume from.
    #[default]
    Head,
    /// The one saved at this step.
    Step(u64),
    /// The one with this [label](crate::SaveOptions::label).
    Label(String),
    /// The one with this [id](crate::CheckpointInfo::id).
    Id(String),
}

impl Pick {
    /// The last of `retained` is the head.
    pub(crate) fn among(&self, retained: &[Arc<Entry>], storage: &Storage) -> Result<Arc<Entry>> {
        const SHOWN: usize = 10;
        let is_picked = |entry: &&Arc<Entry>| match self {
            Self::Head => true,
            Self::Step(step) => entry.id.step == *step,
            Self::Label(label) => entry.label.as_ref() == Some(label),
            Self::Id(id) => id.parse() == Ok(entry.id),
        };
        retained.iter().rfind(is_picked).cloned().ok_or_else(|| {
            let last = &retained[retained.len().saturating_sub(SHOWN)..];
            let steps = Vec::from_iter(last.iter().map(|entry| entry.id.step));
            let message = match steps.is_empty() {
                true => format!("{storage} holds no checkpoint; check the location"),
                false => {
                    format!("{storage} has no checkpoint `{self}`; its last are at steps {steps:?}")
                }
            };
            Error::new(ErrorKind::NotFound, message)
        })
    }
}

impl FromStr for Pick {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match (text.strip_prefix("label:"), text.parse()) {
            (Some(label), _) => Self::Label(label.into()),
            (_, Ok(step)) => Self::Step(step),
            _ if text == "head" => Self::Head,
            _ if text.parse::<Id>().is_ok() => Self::Id(text.into()),
            _ => Self::Label(text.into()),
        })
    }
}

impl fmt::Display for Pick {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head => f.write_str("head"),
            Self::Step(step) => write!(f, "{step}"),
            Self::Label(label) => write!(f, "label:{label}"),
            Self::Id(id) => f.write_str(id),
        }
    }
}
