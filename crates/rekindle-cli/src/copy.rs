//! `rekindle copy`.

use std::{fmt::Write, process::ExitCode};

use anyhow::Result;
use clap::Args;
use rekindle::checkpoint::CopyOptions;
use serde_json::json;

use crate::{
    location::{Access, Location, STORE},
    output::{Output, verdict},
    text::{self, count},
};

#[derive(Args)]
#[command(
    after_help = "It writes only what the copy lacks, checks every byte, and then deletes from the copy \
                  what the source has dropped. A trainer can go on meanwhile. If it is interrupted, run it \
                  again. A place that holds another run is refused."
)]
pub struct Copy {
    #[arg(help = STORE)]
    from: Location,
    /// A new place, or an earlier copy of the same store
    to: Location,
    /// Check only the sizes of the shards that an earlier copy has brought
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    access: Access,
    /// A setting for the source's cloud alone
    #[arg(long, value_name = "NAME=VALUE")]
    option_from: Vec<String>,
    /// A setting for the copy's cloud alone
    #[arg(long, value_name = "NAME=VALUE")]
    option_to: Vec<String>,
}

impl Copy {
    pub fn run(self, output: Output) -> Result<ExitCode> {
        let from =
            self.access.narrowed_to(&self.from).and(self.option_from).open(self.from.whole()?)?;
        let to = self.access.narrowed_to(&self.to).and(self.option_to).open(self.to.whole()?)?;
        let options = if self.quick { CopyOptions::new().quick() } else { CopyOptions::new() };
        let copied = from.copy_to(&to, &options)?;

        let mut text = String::new();
        for damage in &copied.damage {
            writeln!(text, "DAMAGED  {}", damage.message)?;
        }
        let files = count(copied.files_written, "file");
        write!(text, "Copied {files} ({}).", text::size(copied.bytes_written))?;
        if let Some(head) = copied.checkpoints.last() {
            let checkpoints = count(copied.checkpoints.len(), "checkpoint");
            write!(text, " {to} holds {checkpoints}, and its head is step {}.", head.step)?;
        }
        let is_sound = copied.damage.is_empty();
        let mut value = json!(copied);
        value["ok"] = is_sound.into();
        output.show(&value, text)?;
        Ok(verdict(is_sound))
    }
}
