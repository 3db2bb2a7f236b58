//! A hub on loopback, which serves one model as the real one does, and fails on request.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

pub const MODEL: &str = "team/model";
pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy)]
pub enum Fault {
    /// With an error text as the body.
    Status(u16),
    /// As many bytes as the file has, and other ones.
    Garbled,
    /// The connection closes after half of the body.
    Cut,
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub file: String,
    pub token: Option<String>,
    pub start: usize,
    /// Whether it went to the store of large files, and not to the hub.
    pub is_to_store: bool,
}

#[derive(Default)]
pub struct State {
    pub commits: BTreeMap<String, Files>,
    pub branches: BTreeMap<String, String>,
    pub token: Option<String>,
    /// What the next GETs of each file meet.
    pub faults: BTreeMap<String, VecDeque<Fault>>,
    /// Whether every request gets a 429.
    pub is_busy: bool,
    pub requests: Vec<Request>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> Self {
        let state = Arc::default();
        let store = serve(&state, None);
        Self { endpoint: serve(&state, Some(store)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Moves a branch to a new commit, and returns that.
    pub fn push(&self, branch: &str, files: Files) -> String {
        let mut state = self.state();
        let commit = format!("{:040x}", state.commits.len() + 1);
        state.commits.insert(commit.clone(), files);
        state.branches.insert(branch.into(), commit.clone());
        commit
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}

pub fn etag(name: &str, content: &[u8]) -> String {
    let hash = if is_large(name) {
        digest(&SHA256, content)
    } else {
        let object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &object)
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors")
}

/// Starts the hub if there is a `store` to redirect to, and otherwise the store. Returns its URL.
fn serve(state: &Arc<Mutex<State>>, store: Option<String>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let state = Arc::clone(state);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            answer(&stream, &state, store.as_deref());
        }
    });
    url
}

fn answer(mut stream: &TcpStream, state: &Mutex<State>, store: Option<&str>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { return };
    let target = path.strip_prefix(&format!("/{MODEL}/resolve/"));
    let (revision, file) = target.and_then(|rest| rest.split_once('/')).unwrap_or_default();
    let request = Request {
        method: method.into(),
        file: file.into(),
        token: header("authorization: Bearer ").map(String::from),
        start: header("range: bytes=")
            .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        is_to_store: store.is_none(),
    };
    let location = store.map(|store| format!("{store}{path}"));
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let Reply { status, headers, body, length } = state.reply(&request, revision, location);

    let mut bytes = format!(
        "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    )
    .into_bytes();
    if method == "GET" {
        bytes.extend(body);
    }
    let _ = stream.write_all(&bytes);
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    length: usize,
}

impl Reply {
    fn new(status: u16, headers: impl Into<String>, body: &[u8]) -> Self {
        Self { status, headers: headers.into(), body: body.into(), length: body.len() }
    }
}

impl State {
    fn reply(&mut self, request: &Request, revision: &str, store_url: Option<String>) -> Reply {
        if self.is_busy {
            return Reply::new(429, "retry-after: 0\r\n", b"");
        }
        if !request.is_to_store && self.token.is_some() && request.token != self.token {
            return Reply::new(401, "x-error-code: GatedRepo\r\n", b"");
        }
        let commit = self.branches.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else { return Reply::new(404, "", b"") };
        let mut headers = format!("x-repo-commit: {commit}\r\n");
        let Some(content) = files.get(&request.file) else {
            return Reply::new(404, headers + "x-error-code: EntryNotFound\r\n", b"");
        };
        let etag = etag(&request.file, content);
        if let Some(url) = store_url.filter(|_| is_large(&request.file)) {
            let size = content.len();
            headers += &format!(
                "location: {url}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n"
            );
            return Reply::new(302, headers, b"");
        }
        headers += &format!("etag: \"{etag}\"\r\nretry-after: 0\r\n");
        let status = if request.start > 0 { 206 } else { 200 };
        let mut reply = Reply::new(status, &headers, &content[request.start..]);
        let faults = self.faults.get_mut(&request.file).filter(|_| request.method == "GET");
        match faults.and_then(VecDeque::pop_front) {
            Some(Fault::Status(status)) => {
                return Reply::new(status, headers, b"Too many requests");
            }
            Some(Fault::Garbled) => reply.body.fill(b'x'),
            Some(Fault::Cut) => reply.body.truncate(reply.length / 2),
            None => {}
        }
        reply
    }
}
