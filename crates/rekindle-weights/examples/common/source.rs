//! Finds the model to fine-tune.

use std::path::Path;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rekindle::{
    checkpoint::Checkpoint,
    state::MODEL,
    weights::{Hub, Pretrained},
};

/// A run that resumes from `head` stays on the commit that it started with, however the model's
/// branch has moved since.
pub fn locate(
    model: &Path,
    revision: Option<&str>,
    head: Option<&Checkpoint>,
) -> Result<Pretrained> {
    let record = head.and_then(|head| head.base_record(MODEL));
    let record = record.filter(|record| Path::new(record.source()) == model && !model.exists());
    let revision = revision.or_else(|| record.as_ref()?.revision());

    let style = ProgressStyle::with_template("Downloading {msg} {wide_bar} {percent}%")?;
    let bar = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
    let hub = Hub::from_env().on_progress(move |download| {
        let name = download.file.escape_debug().to_string();
        let total = download.total.unwrap_or(u64::MAX);
        // A log has no use for a bar, but should say why nothing happens for a while.
        if bar.is_hidden() && bar.message() != name {
            super::console::note(format_args!("Downloading {name}"));
        }
        if bar.is_finished() {
            bar.reset();
        }
        bar.set_message(name);
        bar.set_length(total);
        bar.set_position(download.done);
        if download.done == total {
            bar.finish_and_clear();
        }
    });
    Ok(hub.locate(model, revision)?)
}
