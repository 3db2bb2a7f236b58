//! One commit of a model, whose files are fetched as they are needed.

use std::{fs, path::PathBuf};

use rekindle_runtime::warn;

use super::{
    Hub,
    cache::{Cache, Cached},
    checksum,
    client::{Answer, Client, FileInfo, RemoteFile},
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
    /// The branch or tag, which moves to this commit in the cache once the weights are there.
    revision: String,
    access: Access,
}

/// It is decided once, so a request that fails later is an error.
#[derive(Clone, Debug)]
enum Access {
    Online(Client),
    /// A file that the cache lacks is taken as one that the model lacks, as transformers does.
    CacheOnly {
        reason: String,
    },
}

impl Snapshot {
    pub fn resolve(hub: &Hub, name: &str, revision: Option<&str>) -> Result<Self> {
        let revision = revision.unwrap_or(DEFAULT_REVISION);
        check_names(name, revision)?;
        let cache = Cache::new(&hub.cache, name);
        let (commit, access) = find_commit(hub, &cache, name, revision)?;
        if cache.commit_of(revision).is_none() {
            cache.set_commit(revision, &commit)?;
        }
        Ok(Self { name: name.into(), commit, cache, revision: revision.into(), access })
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
        self.fetch_safetensors()?;
        self.cache.set_commit(&self.revision, &self.commit)
    }

    fn fetch_safetensors(&self) -> Result<()> {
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
        let client = match (self.cache.look_up(&self.commit, name), &self.access) {
            (Cached::Present, _) => return Ok(true),
            (Cached::Absent, _) | (Cached::Unknown, Access::CacheOnly { .. }) => return Ok(false),
            (Cached::Damaged, Access::CacheOnly { reason }) => {
                let problem = format_args!("is damaged, and cannot be downloaded again: {reason}");
                return Err(Error::invalid_file(&self.folder().join(name), problem));
            }
            (Cached::Damaged | Cached::Unknown, Access::Online(client)) => client,
        };
        let file = RemoteFile { model: &self.name, revision: &self.commit, name };
        match client.describe(&file)? {
            Answer::Failed { error, .. } => Err(error),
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
        Error::NotFound(match &self.access {
            Access::Online(_) => format!("{name:?} on the hub has no {what}; give another model"),
            Access::CacheOnly { reason } => {
                format!("the hub's cache has no {what} for {name:?}, and {reason}")
            }
        })
    }
}

fn small_files() -> impl Iterator<Item = &'static str> {
    [CONFIG].into_iter().chain(SERVING_FILES).chain(TOKENIZER_FILES)
}

/// The commit that `revision` stands for, and where its files are to come from.
fn find_commit(hub: &Hub, cache: &Cache, model: &str, revision: &str) -> Result<(String, Access)> {
    let is_commit = checksum::is_hex(revision, 40);
    let known = if is_commit { Some(revision.to_owned()) } else { cache.commit_of(revision) };
    let cached = known.filter(|commit| cache.snapshot(commit).join(CONFIG).exists());
    let is_complete = |commit: &str| {
        small_files()
            .all(|file| matches!(cache.look_up(commit, file), Cached::Present | Cached::Absent))
    };
    if hub.is_offline {
        let commit = cached.ok_or_else(|| {
            Error::NotFound(format!(
                "{model:?} is not a folder, and the hub's cache lacks its revision {revision:?}; \
                 download it once without `HF_HUB_OFFLINE`"
            ))
        })?;
        return Ok((commit, Access::CacheOnly { reason: "`HF_HUB_OFFLINE` is set".into() }));
    }
    let client = Client::new(hub);
    if is_commit && is_complete(revision) {
        return Ok((revision.to_owned(), Access::Online(client)));
    }

    match client.describe(&RemoteFile { model, revision, name: CONFIG })? {
        Answer::Found(FileInfo { commit: Some(commit), .. }) if checksum::is_hex(&commit, 40) => {
            Ok((commit, Access::Online(client)))
        }
        Answer::Found(_) => Err(Error::Hub(format!(
            "the hub names no commit for {model:?}; check `HF_ENDPOINT`, and any proxy"
        ))),
        Answer::Missing { .. } => Err(Error::NotFound(format!(
            "{model:?} is not a folder, and the hub has no such model with a {CONFIG} at the \
             revision {revision:?}; check the name"
        ))),
        // A busy hub will tell later what else the model has, so part of it is not made do with.
        Answer::Failed { error, is_busy } => {
            match cached.filter(|commit| !is_busy || is_complete(commit)) {
                Some(commit) => {
                    warn(format_args!("{error}. The files that the cache has are used"));
                    Ok((commit, Access::CacheOnly { reason: error.to_string() }))
                }
                None => Err(error),
            }
        }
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
