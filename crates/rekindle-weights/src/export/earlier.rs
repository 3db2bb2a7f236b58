//! The files of an earlier export in a destination. They are the only ones that an export may
//! replace or remove.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde_json::Value as Json;

use super::destination::Destination;
use crate::{
    Base, Error, Result,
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
    pub fn check_is_not_in(&self, base: &Base) -> Result<()> {
        let files = base.weight_files().into_iter().filter_map(|file| file.canonicalize().ok());
        let files = BTreeSet::from_iter(files);
        let is_of_base =
            |path: &&PathBuf| path.canonicalize().is_ok_and(|path| files.contains(&path));
        match self.weights.iter().find(is_of_base) {
            Some(path) => Err(is_base(path)),
            None => Ok(()),
        }
    }

    /// Likewise for a base that is not at hand, and may have moved here.
    pub fn check_has_other_hash(&self, destination: &Destination, base_hash: &str) -> Result<()> {
        if self.weights.is_empty() {
            return Ok(());
        }
        let is_single = self.weights.contains(&destination.out);
        if !is_single && !destination.out.ends_with(WEIGHTS) {
            return Ok(());
        }
        let path = if is_single { &destination.out } else { &destination.directory };
        if Base::open(path).is_ok_and(|found| found.hash() == base_hash) {
            return Err(is_base(path));
        }
        Ok(())
    }

    /// Fails if its weights have a configuration, which would not fit weights that come without one.
    pub fn check_stands_alone(&self, destination: &Destination) -> Result<()> {
        let mut paths = self.companions.keys().map(|name| destination.out.with_file_name(name));
        match paths.find(|path| path.exists()) {
            Some(path) => Err(Error::invalid(format_args!(
                "{path:?} belongs to the weights that this export would replace; export into another folder"
            ))),
            None => Ok(()),
        }
    }

    /// Returns its other files that differ from the `new` ones, or are not among them.
    ///
    /// A file of the user's is an error if it differs from the new one. If it is the same, it stays
    /// the user's, and is taken out of `new`.
    pub fn settle_companions(
        &self,
        destination: &Destination,
        new: &mut BTreeMap<String, Vec<u8>>,
    ) -> Result<Vec<PathBuf>> {
        let mut outdated = Vec::new();
        for name in BTreeSet::from_iter(new.keys().chain(self.companions.keys()).cloned()) {
            let path = destination.out.with_file_name(&name);
            let Some(present) = text::read_if_present(&path)? else { continue };
            let is_ours =
                self.companions.get(&name).is_some_and(|hashes| hashes.contains(&hash(&present)));
            let is_same = new.get(&name) == Some(&present);
            if is_ours && !is_same {
                outdated.push(path);
            } else if !is_ours && is_same {
                new.remove(&name);
            } else if !is_ours && new.contains_key(&name) {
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

fn is_base(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{path:?} is the base itself, which the checkpoints need; export into another folder"
    ))
}

fn not_ours(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{path:?} is in the way, and is not as an export of rekindle left it; export into another \
         folder, or remove it if you no longer need it"
    ))
}
