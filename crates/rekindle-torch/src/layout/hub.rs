//! A folder of transformers, PEFT, diffusers or accelerate.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rekindle_checkpoint::{Result, raw::Folder};
use rekindle_state::raw::Json;
use rekindle_weights::file_name::{ADAPTER_CONFIG, ADAPTER_KEY, CONFIG, MAIN_KEY, WeightsFile};

use super::{Layout, read_file, read_json, read_set, read_text, training_files};
use crate::{
    archive::{self, Content},
    error::full_list,
    file::File,
    item::Item,
};

const TRAINER_STATE: &str = "trainer_state.json";
const PIPELINE_INDEX: &str = "model_index.json";

/// What a folder tells about its model, beside the tensors.
#[derive(Debug, Default)]
pub struct Hub {
    /// Whether transformers' `Trainer` wrote it.
    pub is_of_trainer: bool,
    /// From the configuration of a `Trainer`'s model.
    pub model_type: Option<String>,
    pub adapter: Option<AdapterFiles>,
    /// Whether accelerate has saved several models, of which the first is no more likely than any.
    pub has_further_models: bool,
}

/// What PEFT saves beside an adapter's tensors.
#[derive(Debug)]
pub struct AdapterFiles {
    pub config: Json,
    /// It has the order of the keys, which `config` lacks.
    pub config_text: String,
    /// All the files in the folder.
    pub names: BTreeSet<String>,
    /// That of the safetensors file.
    pub metadata: HashMap<String, String>,
}

/// Joins a folder's files into one dict, as if a single `torch.save` had written them. Returns
/// `None` if it holds no weights.
pub fn read(
    folder: &Folder,
    names: &BTreeSet<String>,
    weights_only: bool,
) -> Result<Option<Layout>> {
    let mut reader = Reader {
        folder,
        unread: names.clone(),
        entries: Vec::new(),
        layout: Content { root: Item::None, has_checksums: true }.into(),
    };
    let sets = weights_files(names);
    if sets.is_empty() {
        reader.read_subfolders()?;
    } else {
        reader.read_weights(&sets)?;
    }
    if reader.entries.is_empty() {
        return Ok(None);
    }

    let mut hub = Hub {
        has_further_models: sets.keys().any(|key| training_files::is_further_model(key)),
        ..Hub::default()
    };
    if let Some(weights) = sets.get(ADAPTER_KEY)
        && reader.unread.remove(ADAPTER_CONFIG)
    {
        let config = File::open(folder, ADAPTER_CONFIG)?;
        hub.adapter = Some(AdapterFiles {
            config: read_json(&config)?,
            config_text: read_text(&config)?,
            names: names.clone(),
            metadata: archive::metadata(&File::open(folder, weights)?)?,
        });
    }
    if !weights_only {
        reader.read_training_files()?;
        hub.is_of_trainer = reader.read_trainer_step()?;
    }
    if hub.is_of_trainer && names.contains(CONFIG) {
        let config = read_text(&File::open(folder, CONFIG)?)?;
        // It only helps to order the parameters, and Python may have written `Infinity` into it.
        let config: Json = serde_json::from_str(&config).unwrap_or_default();
        hub.model_type = config["model_type"].as_str().map(Into::into);
    }
    Ok(Some(reader.finish(hub)))
}

/// For each set of weights, the file that its library would load.
fn weights_files(names: &BTreeSet<String>) -> BTreeMap<String, &str> {
    let mut files = Vec::new();
    for name in names {
        if let Some(file) = WeightsFile::parse(name) {
            files.push((file, name.as_str()));
        }
    }
    files.sort_by_key(|(file, _)| file.precedence);
    let mut sets = BTreeMap::new();
    for (file, name) in files {
        sets.entry(file.key).or_insert(name);
    }
    sets
}

struct Reader<'a> {
    folder: &'a Folder,
    unread: BTreeSet<String>,
    entries: Vec<(String, Item)>,
    layout: Layout,
}

impl Reader<'_> {
    fn read_weights(&mut self, sets: &BTreeMap<String, &str>) -> Result<()> {
        for (key, name) in sets {
            // A download often has the main weights, and only pointers for their variants.
            let is_variant = key.contains('.') && sets.contains_key(MAIN_KEY);
            self.unread.remove(*name);
            match read_set(self.folder, name) {
                Ok((set, shards)) => {
                    self.unread.retain(|name| !shards.contains(name));
                    self.add_weights(key, name, set);
                }
                Err(error) if is_variant => self.layout.left_out.push(format!("{name:?}: {error}")),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// diffusers gives each model of a pipeline or of a training checkpoint a folder of its own.
    fn read_subfolders(&mut self) -> Result<()> {
        let is_checkpoint =
            self.unread.iter().any(|name| training_files::training_key(name).is_some());
        if !is_checkpoint && !self.unread.contains(PIPELINE_INDEX) {
            return Ok(());
        }
        for name in self.unread.clone() {
            if name.contains('.') {
                continue;
            }
            let subfolder = self.folder.within(&name);
            // A plain file cannot be listed. It stays among those that are reported as unread.
            let Ok(names) = subfolder.list() else { continue };
            let mut names: BTreeSet<String> = names.into_iter().collect();
            let Some(file) = weights_files(&names).get(MAIN_KEY).map(ToString::to_string) else {
                continue;
            };

            let (set, shards) = read_set(&subfolder, &file)?;
            self.add_weights(&name, &format!("{name}/{file}"), set);
            self.unread.remove(&name);
            names.retain(|other| *other != file && !shards.contains(other));
            self.unread.extend(names.iter().map(|other| format!("{name}/{other}")));
        }
        Ok(())
    }

    fn add_weights(&mut self, key: &str, file: &str, set: Layout) {
        self.layout.has_checksums &= set.has_checksums;
        self.layout.left_out.extend(set.left_out);
        self.add(key, file, set.root);
    }

    fn add(&mut self, key: &str, file: &str, item: Item) {
        self.layout.files.insert(key.to_owned(), file.to_owned());
        self.entries.push((key.to_owned(), item));
    }

    fn read_training_files(&mut self) -> Result<()> {
        for name in self.unread.clone() {
            if let Some(key) = training_files::training_key(&name) {
                let content = read_file(self.folder, &name)?;
                self.add(&key, &name, content.root);
                self.unread.remove(&name);
            }
        }
        Ok(())
    }

    /// Returns whether there is a `Trainer`'s state.
    fn read_trainer_step(&mut self) -> Result<bool> {
        if !self.unread.contains(TRAINER_STATE) {
            return Ok(false);
        }
        let text = read_text(&File::open(self.folder, TRAINER_STATE)?)?;
        if let Some(step) = find_global_step(&text) {
            self.entries.push(("global_step".to_owned(), Item::Int(step)));
            self.unread.remove(TRAINER_STATE);
        }
        Ok(true)
    }

    fn finish(self, hub: Hub) -> Layout {
        let mut layout = self.layout;
        let (random_states, others): (Vec<_>, Vec<_>) =
            self.unread.iter().partition(|name| training_files::is_random_state(name));
        if !random_states.is_empty() {
            let files = full_list(random_states);
            layout
                .left_out
                .push(format!("{files}: PyTorch's random state, which only PyTorch can use"));
        }
        if !others.is_empty() {
            layout.left_out.push(format!("the folder's other files: {}", full_list(others)));
        }
        let entries = self.entries.into_iter().map(|(key, item)| (key.into(), item));
        Layout { root: Item::Dict(entries.collect()), hub: Some(hub), ..layout }
    }
}

/// A `Trainer`'s state is not valid JSON once a loss has been NaN, so the step is found in its text.
fn find_global_step(text: &str) -> Option<i64> {
    let (_, rest) = text.split_once("\"global_step\":")?;
    let end = rest.find([',', '}']).unwrap_or(rest.len());
    rest[..end].trim().parse().ok()
}
