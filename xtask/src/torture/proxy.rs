//! An HTTP proxy on loopback that misbehaves as networks and busy servers do.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::Result;
use fastrand::Rng;
use socket2::SockRef;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The server never sees the request.
    Refuse(u16),
    ResetBefore,
    /// The server acts, and then:
    ResetAfter,
    DropReply,
    CutReply,
    Answer500,
    Trickle,
}

pub const FAULTS: [Fault; 9] = {
    use Fault::*;
    [
        Refuse(500),
        Refuse(503),
        Refuse(409),
        ResetBefore,
        ResetAfter,
        DropReply,
        CutReply,
        Answer500,
        Trickle,
    ]
};

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

struct State {
    rng: Rng,
    /// How often each fault has hit a request that writes, and one that does not.
    inflicted: BTreeMap<(Fault, bool), usize>,
}

impl Proxy {
    /// One request in four suffers. The proxy serves until the process ends.
    pub fn start(server: u16, rng: Rng) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let state = Arc::new(Mutex::new(State { rng, inflicted: BTreeMap::new() }));
        let proxy = Self { port: listener.local_addr()?.port(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || serve(&client, server, &state));
            }
        });
        Ok(proxy)
    }

    /// How many faults there have been, once every kind has hit both reads and writes.
    pub fn faults(&self) -> Option<usize> {
        let inflicted = &self.state.lock().ok()?.inflicted;
        (inflicted.len() == 2 * FAULTS.len()).then(|| inflicted.values().sum())
    }
}

/// Serves one request, and closes the connection.
fn serve(mut client: &TcpStream, server: u16, state: &Mutex<State>) -> io::Result<()> {
    let request = read_request(client)?;
    let fault = state.lock().ok().and_then(|mut state| {
        let fault = *FAULTS.get(state.rng.usize(..4 * FAULTS.len()))?;
        *state.inflicted.entry((fault, request.starts_with(b"P"))).or_default() += 1;
        Some(fault)
    });
    let forward = || {
        let (mut server, mut reply) =
            (TcpStream::connect((Ipv4Addr::LOCALHOST, server))?, Vec::new());
        server.write_all(&request)?;
        server.read_to_end(&mut reply).map(|_| reply)
    };
    let reset = move || SockRef::from(client).set_linger(Some(Duration::ZERO));
    let status =
        |code| format!("HTTP/1.1 {code} Fault\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
    match fault {
        None => client.write_all(&forward()?),
        Some(Fault::Refuse(code)) => client.write_all(status(code).as_bytes()),
        Some(Fault::ResetBefore) => reset(),
        Some(Fault::ResetAfter) => forward().and_then(|_| reset()),
        Some(Fault::DropReply) => forward().map(drop),
        Some(Fault::CutReply) => {
            forward().and_then(|reply| client.write_all(&reply[..reply.len() * 7 / 8]))
        }
        Some(Fault::Answer500) => forward().and_then(|_| client.write_all(status(500).as_bytes())),
        Some(Fault::Trickle) => {
            let reply = forward()?;
            client.set_nodelay(true)?;
            reply.chunks(reply.len() / 100 + 1).try_for_each(|piece| {
                thread::sleep(Duration::from_millis(2));
                client.write_all(piece)
            })
        }
    }
}

/// The request, changed so that the server closes the connection after its reply.
fn read_request(client: &TcpStream) -> io::Result<Vec<u8>> {
    let (mut reader, mut request, mut length) = (BufReader::new(client), Vec::new(), 0);
    for line in reader.by_ref().lines() {
        let line = line?;
        if line.is_empty() {
            break;
        }
        if let Some(value) = line.to_lowercase().strip_prefix("content-length: ") {
            length = value.parse().map_err(io::Error::other)?;
        }
        write!(request, "{line}\r\n")?;
    }
    request.extend(b"connection: close\r\n\r\n");
    let start = request.len();
    request.resize(start + length, 0);
    reader.read_exact(&mut request[start..]).map(|()| request)
}
