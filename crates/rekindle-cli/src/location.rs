//! `STORE` and `STORE@CHECKPOINT` on the command line.

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rekindle::checkpoint::{Checkpoint, Pick, Store};

pub const STORE: &str = "A directory, or a file://, s3://, gs:// or az:// URL";
pub const CHECKPOINT: &str =
    "A directory or URL; then optionally @ and a step, label or id [default: the head]";

#[derive(Clone)]
pub struct Location {
    pub store: PathBuf,
    pub pick: Option<Pick>,
}

impl From<OsString> for Location {
    fn from(typed: OsString) -> Self {
        let typed = PathBuf::from(typed);
        let is_pick = |text: &str| text.starts_with("label:") || !text.contains('/');
        let split = typed.to_str().filter(|_| !typed.exists()).and_then(|text| {
            let at = text.find("@label:").or_else(|| text.rfind('@'))?;
            Some((&text[..at], &text[at + 1..])).filter(|(_, pick)| is_pick(pick))
        });
        match split {
            Some((store, pick)) => Self { store: store.into(), pick: pick.parse().ok() },
            None => Self { store: typed, pick: None },
        }
    }
}

impl Location {
    pub fn pick(&self) -> &Pick {
        self.pick.as_ref().unwrap_or(&Pick::Head)
    }

    /// For a command that concerns the whole store.
    pub fn whole(&self) -> Result<&Self> {
        let advice = "this takes a whole store; if the `@` is part of its name, end it with `/`";
        ensure!(self.pick.is_none(), advice);
        Ok(self)
    }
}

#[derive(Args)]
pub struct Access {
    /// A setting for the cloud, such as region=eu-west-1; keys are safer in the environment
    #[arg(long = "option", value_name = "NAME=VALUE")]
    options: Vec<String>,
}

impl Access {
    pub fn options(&self) -> Result<Vec<(&str, &str)>> {
        // Split here, since clap would repeat a bad value, which may be a secret.
        let options = self.options.iter().map(|option| option.split_once('='));
        options.collect::<Option<_>>().context("--option takes NAME=VALUE")
    }

    /// Leaves out the options for a directory, since they are meant for another location.
    pub fn narrowed_to(&self, location: &Location) -> Self {
        let text = location.store.to_string_lossy();
        let is_cloud = text.contains("://") && !text.starts_with("file://");
        Self { options: if is_cloud { self.options.clone() } else { Vec::new() } }
    }

    /// Transfers show a bar on a terminal.
    pub fn open(&self, location: &Location) -> Result<Store> {
        let options = self.options()?;
        let style = ProgressStyle::with_template("{bar:40} {bytes}/{total_bytes}  {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Store::open_with(&location.store, options)?.on_progress(move |progress| {
            if progress.done == 0 {
                bar.reset();
            }
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            if progress.done == progress.total {
                bar.finish_and_clear();
            }
        }))
    }

    pub fn checkpoint(&self, location: &Location) -> Result<Checkpoint> {
        Ok(self.open(location)?.checkpoint(location.pick())?)
    }
}
