//! The hub's two requests: what a file is, and its bytes.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    thread,
    time::Duration,
};

use ureq::{
    Agent, Body,
    http::{Method, Request, Response, StatusCode},
    tls::{RootCerts, TlsConfig},
};
use url::Url;

use super::{Download, Hub, checksum};
use crate::{Error, Result};

/// How often a request is sent before its failure counts.
const ATTEMPTS: u32 = 4;
const MAX_REDIRECTS: usize = 10;
const MAX_PAUSE: Duration = Duration::from_secs(60);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// After this, a transfer goes on in a new request, so that one which has stalled ends.
const BODY_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct Client {
    pub hub: Hub,
    agent: Agent,
}

/// What the hub says of one file.
pub struct FileInfo {
    pub commit: Option<String>,
    pub etag: String,
    pub size: Option<u64>,
}

pub enum Answer {
    Found(FileInfo),
    /// `is_certain` if the hub has the model, and says that it lacks this file.
    Missing {
        is_certain: bool,
    },
    /// `is_busy` if the hub is there, and should answer later.
    Failed {
        error: Error,
        is_busy: bool,
    },
}

/// Why a request has failed.
struct Failure {
    reason: String,
    may_pass: bool,
    is_busy: bool,
    retry_after: Option<Duration>,
}

/// One file of one revision.
pub struct RemoteFile<'a> {
    pub model: &'a str,
    pub revision: &'a str,
    pub name: &'a str,
}

impl Client {
    pub fn new(hub: &Hub) -> Self {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("rekindle/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(ANSWER_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_recv_body(Some(BODY_TIMEOUT));
        Self { hub: hub.clone(), agent: config.build().into() }
    }

    pub fn describe(&self, file: &RemoteFile) -> Result<Answer> {
        let url = self.url(file)?;
        let answer = retry(|| self.head(&url)).unwrap_or_else(|failure| Answer::Failed {
            is_busy: failure.is_busy,
            error: failure.into_error(file),
        });
        Ok(answer)
    }

    /// Appends to `path` what it lacks of the file, and then checks all of it.
    pub fn download(&self, file: &RemoteFile, info: &FileInfo, path: &Path) -> Result<()> {
        let url = self.url(file)?;
        let unwritable = |error| Error::unwritable(path, error);
        let mut out = File::options().create(true).append(true).open(path).map_err(unwritable)?;
        let attempt = || {
            self.transfer(&url, file.name, info, &mut out)?;
            let size = out.metadata()?.len();
            let size_matches = info.size.map(|expected| expected == size);
            let checks = [size_matches, checksum::matches(path, &info.etag)?];
            if checks.contains(&Some(false)) || checks == [None, None] {
                out.set_len(0)?;
                // The hub is answering, so there is nothing to wait for.
                let failure =
                    Failure::passing("what it sent does not have the file's size and hash");
                return Err(Failure { retry_after: Some(Duration::ZERO), ..failure });
            }
            Ok(out.sync_all()?)
        };
        retry(attempt).map_err(|failure| failure.into_error(file))
    }

    fn url(&self, file: &RemoteFile) -> Result<Url> {
        let invalid = || Error::invalid("the hub's endpoint is not a URL; correct `HF_ENDPOINT`");
        let mut url = Url::parse(&self.hub.endpoint).map_err(|_| invalid())?;
        url.path_segments_mut()
            .map_err(|()| invalid())?
            .pop_if_empty()
            .extend(file.model.split('/'))
            .extend(["resolve", file.revision])
            .extend(file.name.split('/'));
        Ok(url)
    }

    fn head(&self, url: &Url) -> Result<Answer, Failure> {
        let (response, commit) = self.send(&Method::HEAD, url, 0)?;
        let status = response.status();
        if status == StatusCode::NOT_FOUND {
            let is_certain = header(&response, "x-error-code") == Some("EntryNotFound");
            return Ok(Answer::Missing { is_certain });
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(Failure::of(&response));
        }
        // A large file is a redirect to a store, and the hub describes it in headers of its own.
        let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag"));
        let etag = etag.unwrap_or_default().trim_start_matches("W/").trim_matches('"');
        let is_file_name = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        if etag.is_empty() || !etag.chars().all(is_file_name) {
            return Err(Failure::lasting("its answer has no usable ETag"));
        }
        let own_size = header(&response, "content-length").filter(|_| status.is_success());
        let size = header(&response, "x-linked-size").or(own_size);
        let size = size.and_then(|size| size.parse().ok());
        Ok(Answer::Found(FileInfo { commit, etag: etag.to_owned(), size }))
    }

    /// Fetches the bytes after those that `out` has. It goes on for as long as more of them arrive.
    fn transfer(
        &self,
        url: &Url,
        file: &str,
        info: &FileInfo,
        out: &mut File,
    ) -> Result<(), Failure> {
        let mut buffer = vec![0; 1 << 18];
        loop {
            let start = out.metadata()?.len();
            if start > 0 && info.size.is_some_and(|size| start >= size) {
                return Ok(());
            }
            let (response, _) = self.send(&Method::GET, url, start)?;
            let mut done = match response.status() {
                StatusCode::PARTIAL_CONTENT => start,
                StatusCode::OK => 0,
                StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
                _ => return Err(Failure::of(&response)),
            };
            out.set_len(done)?;
            let mut body = response.into_body().into_reader().take(info.size.unwrap_or(u64::MAX));
            loop {
                match body.read(&mut buffer) {
                    Ok(0) => return Ok(()),
                    Ok(count) => {
                        out.write_all(&buffer[..count])?;
                        done += count as u64;
                    }
                    Err(_) if done > start => break,
                    Err(error) => return Err(Failure::passing(error)),
                }
                if let Some(observer) = &self.hub.observer {
                    observer(Download { file, done, total: info.size });
                }
            }
        }
    }

    /// Follows redirects, and returns the last response with the commit that any of them has named.
    /// A `HEAD` stops at the hub's own description of a large file.
    fn send(
        &self,
        method: &Method,
        first: &Url,
        start: u64,
    ) -> Result<(Response<Body>, Option<String>), Failure> {
        let mut url = first.clone();
        let mut commit = None;
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(method).uri(url.as_str());
            request = request.header("accept-encoding", "identity");
            if let Some(token) = self.hub.token.as_ref().filter(|_| url.origin() == first.origin())
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let request =
                request.body(()).map_err(|_| Failure::lasting("the token is not valid"))?;
            let response = self.agent.run(request).map_err(Failure::passing)?;

            commit = header(&response, "x-repo-commit").map(String::from).or(commit);
            let is_described =
                method == Method::HEAD && header(&response, "x-linked-size").is_some();
            match header(&response, "location") {
                Some(next) if response.status().is_redirection() && !is_described => {
                    url = url.join(next).map_err(Failure::lasting)?;
                }
                _ => return Ok((response, commit)),
            }
        }
        Err(Failure::lasting("it redirects too often"))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn retry<T>(mut request: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for attempt in 1..ATTEMPTS {
        match request() {
            Err(failure) if failure.may_pass => {
                let backoff = Duration::from_millis(250 << attempt);
                thread::sleep(failure.retry_after.unwrap_or(backoff).min(MAX_PAUSE));
            }
            result => return result,
        }
    }
    request()
}

impl Failure {
    fn passing(reason: impl ToString) -> Self {
        Self { may_pass: true, ..Self::lasting(reason) }
    }

    fn lasting(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), may_pass: false, is_busy: false, retry_after: None }
    }

    fn of(response: &Response<Body>) -> Self {
        let status = response.status();
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Self::lasting(format_args!(
                "it answered {status}; check the name, and for a gated or private model set `HF_TOKEN`"
            ));
        }
        let is_busy = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
        let seconds = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
        Self {
            reason: format!("it answered {status}"),
            may_pass: is_busy,
            is_busy,
            retry_after: seconds.map(Duration::from_secs),
        }
    }

    fn into_error(self, file: &RemoteFile) -> Error {
        let RemoteFile { model, name, .. } = file;
        let advice = if self.may_pass { "; try again later" } else { "" };
        Error::Hub(format!(
            "cannot download {name:?} of {model:?} from the hub: {}{advice}",
            self.reason
        ))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::lasting(format_args!("the cache cannot take it ({error})"))
    }
}
