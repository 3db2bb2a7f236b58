//! One commit of a model, whose files are fetched as they are needed.

use std::{fs, path::PathBuf};

use super::{
    Hub,
    cache::{Cache, Cached},
    checksum,
    client::{ATTEMPTS, Answer, Client, FileInfo, RemoteFile},
};
use crate::{
    Error, Result, ShardIndex,
    base::companions::{self, SERVING_FILES, TOKENIZER_FILES},
    file_name::{CONFIG, INDEX, WEIGHTS, stays_in_folder},
    text,
};

const DEFAULT_REVISION: &str = "main";

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub name: String,
    pub commit: String,
    cache: Cache,
    /// The client, or why only the cache is used. That is decided once, so that a request which
    /// fails later is an error, and is never taken for a file that the model lacks.
    client: Result<Client, String>,
}

impl Snapshot {
    pub fn resolve(hub: &Hub, name: &str, revision: Option<&str>) -> Result<Self> {
        let revision = revision.unwrap_or(DEFAULT_REVISION);
        check_names(name, revision)?;
        let cache = Cache::new(&hub.cache, name);
        let is_commit = checksum::is_hex(revision, 40);
        let known = if is_commit { Some(revision.to_owned()) } else { cache.commit_of(revision) };
        let cached = known.filter(|commit| cache.snapshot(commit).join(CONFIG).exists());
        let snapshot =
            |commit, client| Self { name: name.into(), commit, cache: cache.clone(), client };

        if hub.is_offline {
            let Some(commit) = cached else {
                return Err(Error::NotFound(format!(
                    "{name:?} is not a folder, and the hub's cache lacks its revision {revision:?}; \
                     download it once without `HF_HUB_OFFLINE`"
                )));
            };
            return Ok(snapshot(commit, Err("`HF_HUB_OFFLINE` is set".into())));
        }
        let client = Client::new(hub);
        if let Some(commit) = cached.clone().filter(|_| is_commit)
            && small_files().all(|file| {
                matches!(cache.look_up(&commit, file), Cached::Present | Cached::Absent)
            })
        {
            return Ok(snapshot(commit, Ok(client)));
        }

        let attempts = if cached.is_some() { 1 } else { ATTEMPTS };
        match (ask_for_commit(&client, name, revision, attempts), cached) {
            (Ok(commit), _) => {
                cache.set_commit(revision, &commit)?;
                Ok(snapshot(commit, Ok(client)))
            }
            (Err(error), Some(commit)) => Ok(snapshot(commit, Err(error.to_string()))),
            (Err(error), None) => Err(error),
        }
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub fn fetch_small_files(&self) -> Result<()> {
        for file in small_files() {
            self.fetch(file)?;
        }
        for file in companions::module_files(&self.folder())? {
            self.fetch(&file)?;
        }
        Ok(())
    }

    pub fn fetch_weights(&self) -> Result<()> {
        let is_known_to_be_sharded =
            self.folder().join(INDEX).exists() && !self.folder().join(WEIGHTS).exists();
        if !is_known_to_be_sharded && self.fetch(WEIGHTS)? {
            return Ok(());
        }
        if !self.fetch(INDEX)? {
            return Err(self.lacks("weights as safetensors"));
        }
        let path = self.folder().join(INDEX);
        let index = ShardIndex::parse(&text::read(&path)?, format_args!("{path:?}"))?;
        for shard in index.shards().keys() {
            if !self.fetch(shard)? {
                return Err(self.lacks(&format!("{shard:?}")));
            }
        }
        Ok(())
    }

    /// Puts a file into the snapshot. Returns whether the model has it.
    fn fetch(&self, name: &str) -> Result<bool> {
        let client = match (self.cache.look_up(&self.commit, name), &self.client) {
            (Cached::Present, _) => return Ok(true),
            (Cached::Absent, _) | (Cached::Unknown, Err(_)) => return Ok(false),
            (Cached::Damaged, Err(reason)) => {
                let problem = format_args!("is damaged, and cannot be downloaded again: {reason}");
                return Err(Error::invalid_file(&self.folder().join(name), problem));
            }
            (Cached::Damaged | Cached::Unknown, Ok(client)) => client,
        };
        let file = RemoteFile { model: &self.name, revision: &self.commit, name };
        match client.describe(&file, ATTEMPTS)? {
            Answer::Found(info) => self.download(client, &file, &info).map(|()| true),
            Answer::Missing { is_certain } => {
                if is_certain {
                    self.cache.note_absent(&self.commit, name);
                }
                Ok(false)
            }
        }
    }

    fn download(&self, client: &Client, file: &RemoteFile, info: &FileInfo) -> Result<()> {
        let _lock = self.cache.lock(&info.etag)?;
        // Another commit, or another process, may have brought the same content.
        let blob = self.cache.blob(&info.etag);
        let has_size =
            blob.metadata().is_ok_and(|found| info.size.is_none_or(|size| size == found.len()));
        if !has_size || matches!(checksum::matches(&blob, &info.etag), Ok(Some(false))) {
            let partial = blob.with_added_extension("incomplete");
            client.download(file, info, &partial)?;
            fs::rename(partial, &blob).map_err(|error| Error::unwritable(&blob, error))?;
        }
        self.cache.link(&self.commit, file.name, &info.etag)
    }

    fn lacks(&self, what: &str) -> Error {
        let name = &self.name;
        Error::NotFound(match &self.client {
            Ok(_) => format!("{name:?} on the hub has no {what}; give another model"),
            Err(reason) => format!("the hub's cache has no {what} for {name:?}, and {reason}"),
        })
    }
}

fn small_files() -> impl Iterator<Item = &'static str> {
    [CONFIG].into_iter().chain(SERVING_FILES).chain(TOKENIZER_FILES)
}

fn ask_for_commit(client: &Client, model: &str, revision: &str, attempts: u32) -> Result<String> {
    match client.describe(&RemoteFile { model, revision, name: CONFIG }, attempts)? {
        Answer::Found(FileInfo { commit: Some(commit), .. }) if checksum::is_hex(&commit, 40) => {
            Ok(commit)
        }
        Answer::Found(_) => Err(Error::Hub(format!(
            "the hub names no commit for {model:?}; check `HF_ENDPOINT`, and any proxy"
        ))),
        Answer::Missing { .. } => Err(Error::NotFound(format!(
            "{model:?} is not a folder, and the hub has no such model with a {CONFIG} at the \
             revision {revision:?}; check the name"
        ))),
    }
}

/// Both become parts of paths in the cache.
fn check_names(name: &str, revision: &str) -> Result<()> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    if name.matches('/').count() > 1 || !name.split('/').all(is_word) {
        return Err(Error::NotFound(format!(
            "{name:?} is neither a folder nor a name on the hub, such as `owner/model`"
        )));
    }
    if !revision.split('/').all(stays_in_folder) {
        return Err(Error::invalid(format_args!(
            "{revision:?} is not a branch, a tag or a commit"
        )));
    }
    Ok(())
}
