//! An adapter that came from PEFT goes back with the names and the configuration that it came with.

use serde_json::json;

use super::{AdapterFiles, no_adapters};
use crate::{
    Error, Result, Task,
    export::{TrainedModel, entry::Entry, one_scale::OneScale},
    peft::{Config, Matrix},
};

pub fn files<'a>(
    model: &'a TrainedModel,
    config: &Config,
    task: Option<Task>,
) -> Result<AdapterFiles<'a>> {
    if let Some((own, task)) = config.task().zip(task).filter(|(own, task)| own != task) {
        return Err(Error::invalid(format_args!(
            "the adapter has the names of the class for {}, so PEFT would not load it for {}; leave \
             out `--task`",
            own.name(),
            task.name()
        )));
    }
    let mut files = if config.unmergeable().is_empty() {
        with_one_scale(model, config)?
    } else {
        // Only PEFT knows what such an adapter's tensors mean.
        let entries = model.tensors.iter().map(|(name, spec)| Entry::stored(name, spec)).collect();
        AdapterFiles { entries, config: config.json().clone(), notes: Vec::new() }
    };
    if let Some(name) = task.and_then(Task::peft_name) {
        files.config["task_type"] = json!(name);
    }
    Ok(files)
}

fn with_one_scale<'a>(model: &'a TrainedModel, config: &Config) -> Result<AdapterFiles<'a>> {
    let mut entries = Vec::new();
    let mut adapters = Vec::new();
    for (name, spec) in &model.tensors {
        let Some(matrix) = Matrix::parse(name) else {
            entries.push(Entry::stored(name, spec));
            continue;
        };
        let adapter = model.adapter(matrix)?;
        if matrix.is_down {
            adapters.push(adapter);
        }
    }
    let common = OneScale::of(adapters.iter().copied()).ok_or_else(no_adapters)?;
    for adapter in &adapters {
        entries.extend(common.entries(model, adapter));
    }
    let config = common.set_in(config.json().clone());
    Ok(AdapterFiles { entries, config, notes: Vec::new() })
}
