//! Finds the files of a checkpoint that is a folder.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_checkpoint::{
    ErrorKind, Result,
    raw::{Folder, error},
};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    archive::{self, Content},
    file::File,
    item::Item,
    some_of,
};

const SYVAIN_POINTER: &str = "checkpoint-manifest-v1.json";
const INDEX_SUFFIX: &str = ".index.json";
/// In the order in which transformers prefers them.
const HUGGING_FACE_WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
/// As transformers' `Trainer` and accelerate name them.
const BESIDE_THE_WEIGHTS: [(&str, &str); 6] = [
    ("optimizer", "optimizer.pt"),
    ("optimizer_bin", "optimizer.bin"),
    ("scheduler", "scheduler.pt"),
    ("scheduler_bin", "scheduler.bin"),
    ("rng_state", "rng_state.pth"),
    ("rng_state", "random_states_0.pkl"),
];
const TRAINER_STATE: &str = "trainer_state.json";
const MAX_JSON_SIZE: usize = 64 << 20;

/// `file` is `None` if the folder itself was named.
pub fn read(folder: &Folder, file: Option<&str>, weights_only: bool) -> Result<Content> {
    if let Some(file) = file {
        return read_file(folder, file);
    }
    let names = BTreeSet::from_iter(folder.list()?);
    if names.contains(SYVAIN_POINTER) {
        return read_file(folder, SYVAIN_POINTER);
    }
    let Some(weights) = HUGGING_FACE_WEIGHTS.into_iter().find(|name| names.contains(*name)) else {
        let found = match names.contains("latest.json") {
            true => "is a rekindle store, with no checkpoint or one to fork".into(),
            false => format!(
                "holds no {SYVAIN_POINTER} and no model.safetensors, but [{}]",
                some_of(&names)
            ),
        };
        let message = format_args!("{} {found}; name the file to import", folder.locate(""));
        return Err(error(ErrorKind::NotFound, message));
    };
    let Content { root, has_checksums } = read_file(folder, weights)?;
    let mut parts = vec![("model".into(), root)];
    for (key, name) in BESIDE_THE_WEIGHTS.into_iter().filter(|(_, name)| names.contains(*name)) {
        let is_read = !weights_only && key != "rng_state";
        parts.push((
            key.into(),
            if is_read { read_file(folder, name)?.root } else { Item::Object(name.into()) },
        ));
    }
    if names.contains(TRAINER_STATE) && !weights_only {
        parts
            .extend(read_trainer_step(folder)?.map(|step| ("global_step".into(), Item::Int(step))));
    }
    Ok(Content { root: Item::Dict(parts), has_checksums })
}

fn read_file(folder: &Folder, name: &str) -> Result<Content> {
    let file = File::open(folder, name)?;
    match name {
        SYVAIN_POINTER => read_syvain(folder, &file),
        _ if name.ends_with(INDEX_SUFFIX) => read_shards(folder, &file),
        _ => archive::read(&file),
    }
}

/// The file is not quite JSON once a loss has been NaN, so only this line is read.
fn read_trainer_step(folder: &Folder) -> Result<Option<i64>> {
    let bytes = File::open(folder, TRAINER_STATE)?.read(0, MAX_JSON_SIZE)?;
    let text = String::from_utf8_lossy(&bytes);
    let after = text.split_once("\"global_step\":").map(|(_, after)| after);
    Ok(after.and_then(|after| after.split([',', '}']).next()?.trim().parse().ok()))
}

fn read_syvain(folder: &Folder, file: &File) -> Result<Content> {
    #[derive(Deserialize)]
    struct Pointer {
        version: u64,
        checkpoint_key: String,
    }
    let Pointer { version, checkpoint_key } = read_json(file)?;
    if version != 1 {
        return Err(file.unsupported(format_args!("has version {version}, and only 1 is known")));
    }
    // The key starts at the root of a bucket, and the folder may have been moved since.
    let segments = Vec::from_iter(checkpoint_key.split('/'));
    let start = segments.windows(3).rposition(|three| matches!(three, ["runs", _, "checkpoints"]));
    match start.map(|start| &segments[start..]) {
        Some(tail) if tail.iter().all(|segment| is_plain(segment)) => {
            archive::read(&File::open(folder, &tail.join("/"))?)
        }
        _ => Err(file.damaged(format_args!(
            "names {checkpoint_key:?}, which is not under `runs/`; name the .pt file itself"
        ))),
    }
}

fn read_shards(folder: &Folder, file: &File) -> Result<Content> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut by_shard: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, shard) in read_json::<Index>(file)?.weight_map {
        by_shard.entry(shard).or_default().push(name);
    }
    let (mut entries, mut has_checksums) = (Vec::new(), true);
    for (shard, names) in by_shard {
        if !is_plain(&shard) {
            return Err(file.damaged(format_args!("names {shard:?}, which is not in its folder")));
        }
        let content = archive::read(&File::open(folder, &shard)?)?;
        has_checksums &= content.has_checksums;
        let held = BTreeMap::from_iter(content.root.entries().iter().cloned());
        for name in names {
            let absent =
                || file.damaged(format_args!("puts {name:?} in {shard:?}, which lacks it"));
            entries.push((name.as_str().into(), held.get(&*name).ok_or_else(absent)?.clone()));
        }
    }
    Ok(Content { root: Item::Dict(entries), has_checksums })
}

fn read_json<T: DeserializeOwned>(file: &File) -> Result<T> {
    if file.size > MAX_JSON_SIZE as u64 {
        return Err(file.unsupported("is over 64 MiB"));
    }
    let bytes = file.read(0, MAX_JSON_SIZE)?;
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|error| file.damaged(format_args!("is not valid: {error}")))
}

/// Whether a name stays within its folder.
fn is_plain(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\'])
}
