//! An adapter that a program of ours has trained, under the names that PEFT expects.

use serde_json::{Value as Json, json};

use super::{AdapterFiles, no_adapters, other_layers::OtherLayers};
use crate::{
    Base, Result, Task,
    export::{
        ExportOptions, TrainedModel,
        one_scale::OneScale,
        tuning::{BASE_LAYER, Tuning},
    },
    peft::{self, PREFIX},
};

/// Reading a base takes long, and adapters alone need only what the checkpoint records of it.
pub fn open_base_if_needed(model: &TrainedModel, options: &ExportOptions) -> Result<Option<Base>> {
    let Some(record) = model.provenance.base().filter(|_| model.provenance.peft.is_none()) else {
        return Ok(None);
    };
    if needs_base(&Tuning::new(model, None, options.task)?) {
        return record.open().map(Some);
    }
    // An older checkpoint does not record the base's class, which is worth having.
    if record.unused.is_none() {
        return Ok(record.open().ok().filter(|base| record.check(base).is_ok()));
    }
    Ok(None)
}

fn needs_base(tuning: &Tuning) -> bool {
    let has_doubtful_tie =
        tuning.architecture.is_some_and(|found| found.is_tied && found.has_own_head);
    has_doubtful_tie || !tuning.weights.is_empty() || tuning.task.is_some_and(Task::has_new_head)
}

pub fn files<'a>(
    model: &'a TrainedModel,
    base: Option<&'a Base>,
    task: Option<Task>,
) -> Result<AdapterFiles<'a>> {
    let tuning = Tuning::new(model, base, task)?;
    if base.is_some() {
        tuning.check_fits_class()?;
    }
    let adapters = tuning.adapters.values().map(|(_, adapter)| *adapter);
    let common = OneScale::of(adapters).ok_or_else(no_adapters)?;

    let mut entries = Vec::new();
    let mut layers = Vec::new();
    for (key, (name, adapter)) in &tuning.adapters {
        let weight = served_name(&tuning, key, name);
        let layer = weight.strip_suffix(".weight").unwrap_or(&weight);
        let [down, up] = common.entries(model, adapter);
        entries.push(down.named(format!("{PREFIX}.{layer}.{}", adapter.kind.down())));
        entries.push(up.named(format!("{PREFIX}.{layer}.{}", adapter.kind.up())));
        layers.push(layer.to_owned());
    }

    let others = OtherLayers::find(model, &tuning)?;
    let bias = others.bias_setting(&tuning);
    let mut modules_to_save = Vec::new();
    for (module, tensors) in others.modules {
        for (key, entry) in tensors {
            let name = served_name(&tuning, &key, &entry.name);
            let depth_in_module = key[module.len()..].matches('.').count();
            modules_to_save.push(ancestor(&name, depth_in_module).to_owned());
            entries.push(entry.named(format!("{PREFIX}.{name}")));
        }
    }
    modules_to_save.dedup();
    for (key, entry) in others.biases {
        let mut name = served_name(&tuning, &key, &entry.name);
        if let Some(layer) = name.strip_suffix(".bias")
            && layers.iter().any(|adapted| adapted == layer)
        {
            name = format!("{layer}{BASE_LAYER}bias");
        }
        entries.push(entry.named(format!("{PREFIX}.{name}")));
    }

    let dropout = model.provenance.settings.lora.as_ref().map_or(0., |lora| lora.dropout);
    let config = json!({
        "peft_type": "LORA",
        "task_type": tuning.task.and_then(Task::peft_name),
        "auto_mapping": auto_mapping(&tuning),
        // As a person would write it, and not the `f32`'s exact value.
        "lora_dropout": dropout.to_string().parse::<f64>().unwrap_or_default(),
        "target_modules": targets(model, &layers),
        "modules_to_save": Some(modules_to_save).filter(|modules| !modules.is_empty()),
        "bias": bias,
        "inference_mode": true,
    });
    let config = common.set_in(config);
    Ok(AdapterFiles { entries, config, notes: notes(&tuning) })
}

/// The name that a tensor has in the class which PEFT wraps. Unlike transformers, PEFT does not
/// make up for a prefix that differs.
fn served_name(tuning: &Tuning, key: &str, name_in_base: &str) -> String {
    match (tuning.family, tuning.task) {
        (None, _) | (_, None | Some(Task::Custom)) => name_in_base.to_owned(),
        (Some(_), Some(Task::FeatureExtraction)) => key.to_owned(),
        (Some(family), Some(_)) => family.name_beside_head(key),
    }
}

/// `name` without its last `levels` segments.
fn ancestor(mut name: &str, levels: usize) -> &str {
    for _ in 0..levels {
        name = name.rsplit_once('.').map_or(name, |(parent, _)| parent);
    }
    name
}

/// The targets that `Lora` was given, if they select the same layers under the served names.
fn targets<'a>(model: &'a TrainedModel, layers: &'a [String]) -> Vec<&'a str> {
    let settings = &model.provenance.settings;
    let given = settings.lora.iter().flat_map(|lora| &lora.targets);
    let given = Vec::from_iter(given.map(|target| peft::without_prefix(target)));
    let is_selected = |layer: &String| given.iter().any(|target| peft::selects(target, layer));
    if layers.iter().all(is_selected) { given } else { layers.iter().map(String::as_str).collect() }
}

/// How `AutoPeftModel` finds the class of a task that PEFT has no name for.
fn auto_mapping(tuning: &Tuning) -> Option<Json> {
    let has_peft_task = tuning.task.and_then(Task::peft_name).is_some();
    let class = tuning.architecture?.class.as_ref().filter(|_| !has_peft_task)?;
    Some(json!({ "base_model_class": class, "parent_library": "transformers" }))
}

fn notes(tuning: &Tuning) -> Vec<String> {
    let mut notes = Vec::new();
    if tuning.architecture.is_none() && tuning.task.is_none() {
        notes.push(
            "the base's class is not known, so the names are the model's own, and PEFT's `Auto` \
             classes cannot load the adapter; give `--base`"
                .into(),
        );
    }
    if let Some(key) = tuning.classifier_weight().filter(|key| tuning.is_replaced(key))
        && let Some(count) = tuning.weights[&key].shape.first()
    {
        let mut arguments = format!("num_labels={count}");
        if tuning.base.contains_key(&key) {
            arguments += ", ignore_mismatched_sizes=True";
        }
        notes.push(format!("an adapter does not record its labels, so load it with `{arguments}`"));
    }
    notes
}
