//! The files of an earlier export in a destination. They are the only ones that an export may
//! replace or remove.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde_json::Value as Json;

use super::destination::Destination;
use crate::{
    Base, BaseRecord, Error, Result,
    base::companions::hash,
    file_name::{WEIGHTS, stays_in_folder},
    header,
    stamp::Stamp,
    text,
};

pub struct EarlierExport {
    pub indexes: Vec<PathBuf>,
    pub weights: Vec<PathBuf>,
    /// The hashes that its other files were written with, by name.
    companions: BTreeMap<String, BTreeSet<String>>,
}

impl EarlierExport {
    /// Fails if the destination has weights under the export's name that no export has written.
    pub fn find(destination: &Destination) -> Result<Self> {
        let indexes = destination.existing_indexes();
        if let Some(index) = indexes.iter().find(|index| !is_stamped_index(index)) {
            return Err(not_ours(index));
        }
        let weights = destination.existing_weights()?;
        let mut companions: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for path in &weights {
            let stamp = stamp_of(path).ok_or_else(|| not_ours(path))?;
            for (name, hash) in stamp.companions {
                if name.split('/').all(stays_in_folder) {
                    companions.entry(name).or_default().insert(hash);
                }
            }
        }
        Ok(Self { indexes, weights, companions })
    }

    /// Fails if it is the model's base, as a merged model is when it is fine-tuned again.
    pub fn check_is_not_base(&self, destination: &Destination, record: &BaseRecord) -> Result<()> {
        if self.weights.is_empty() || record.hash.is_none() {
            return Ok(());
        }
        let is_single = self.weights.contains(&destination.out);
        if !is_single && !destination.out.ends_with(WEIGHTS) {
            return Ok(());
        }
        let path = if is_single { &destination.out } else { &destination.directory };
        if Base::open(path).is_ok_and(|found| Some(found.hash()) == record.hash.as_deref()) {
            return Err(Error::invalid(format_args!(
                "{path:?} is the base itself, which the checkpoints need; export into another folder"
            )));
        }
        Ok(())
    }

    /// Its other files that differ from the `new` ones, or are not among them. Fails if a new one
    /// would replace a file that it has not written.
    pub fn outdated_companions(
        &self,
        destination: &Destination,
        new: &BTreeMap<String, Vec<u8>>,
    ) -> Result<Vec<PathBuf>> {
        let mut outdated = Vec::new();
        for name in BTreeSet::from_iter(new.keys().chain(self.companions.keys())) {
            let path = destination.out.with_file_name(name);
            let Some(present) = text::read_if_present(&path)? else { continue };
            if new.get(name) == Some(&present) {
                continue;
            }
            if self.companions.get(name).is_some_and(|hashes| hashes.contains(&hash(&present))) {
                outdated.push(path);
            } else if new.contains_key(name) {
                return Err(not_ours(&path));
            }
        }
        Ok(outdated)
    }
}

fn stamp_of(weights: &Path) -> Option<Stamp> {
    Stamp::find_in(header::read(weights).ok()?.listing.metadata().as_ref()?)
}

fn is_stamped_index(index: &Path) -> bool {
    let json = text::read(index).ok().and_then(|text| serde_json::from_str::<Json>(&text).ok());
    json.is_some_and(|json| json["metadata"].get(Stamp::KEY).is_some())
}

fn not_ours(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{path:?} is in the way, and is not as an export of rekindle left it; export into another \
         folder, or remove it if you no longer need it"
    ))
}
