//! One large object, sent in equal parts with a bound on the memory in flight.

use std::{
    collections::VecDeque,
    io::{self, Write},
    mem,
    sync::Arc,
};

use object_store::MultipartUpload;
use rekindle_runtime::warn;
use tokio::{sync::Semaphore, task::JoinHandle};

use super::{
    Producer,
    requests::{Requests, block_on, runtime, wait},
};

/// S3 wants 5 MiB or more, and each part has to arrive within one request's timeout.
pub const PART_SIZE: u64 = 8 << 20;
/// Across all the uploads to one store.
pub const PARTS_IN_FLIGHT: usize = 8;
const MAX_PARTS: u64 = 10_000;

type PartInFlight = JoinHandle<object_store::Result<()>>;

/// Completes `upload` with the `size` bytes of `produce`, or aborts it.
pub fn upload(
    upload: Box<dyn MultipartUpload>,
    size: u64,
    slots: &Arc<Semaphore>,
    requests: &Requests,
    produce: Producer<'_>,
) -> io::Result<()> {
    let part_size = part_size(size) as usize;
    let mut parts =
        Parts { upload, part_size, filling: Vec::new(), sent: VecDeque::new(), slots, requests };
    let sent = produce(&mut parts).and_then(|()| parts.send_last());
    let Parts { mut upload, sent: unfinished, .. } = parts;
    if let Err(error) = sent {
        wait(abort(upload, unfinished))?;
        return Err(error);
    }
    let completed = wait(async move {
        let completed = upload.complete().await;
        if completed.is_err() {
            abort(upload, unfinished).await;
        }
        completed
    })?;
    completed.map_err(|error| requests.explain(&error))?;
    Ok(())
}

async fn abort(mut upload: Box<dyn MultipartUpload>, unfinished: VecDeque<PartInFlight>) {
    // A part that arrived after the abort would stay on the server.
    for part in &unfinished {
        part.abort();
    }
    futures::future::join_all(unfinished).await;
    if upload.abort().await.is_err() {
        warn(format_args!("an upload could not be aborted; a lifecycle rule removes its parts"));
    }
}

fn part_size(object_size: u64) -> u64 {
    PART_SIZE.max(object_size.div_ceil(MAX_PARTS))
}

struct Parts<'a> {
    upload: Box<dyn MultipartUpload>,
    part_size: usize,
    filling: Vec<u8>,
    sent: VecDeque<PartInFlight>,
    slots: &'a Arc<Semaphore>,
    requests: &'a Requests,
}

impl Parts<'_> {
    fn send(&mut self) -> io::Result<()> {
        let slot = block_on(self.slots.clone().acquire_owned()).map_err(io::Error::other)?;
        self.collect(|part| part.is_finished())?;
        let runtime = runtime()?;
        let _context = runtime.enter();
        let part = self.upload.put_part(mem::take(&mut self.filling).into());
        self.sent.push_back(runtime.spawn(async move {
            let _slot = slot;
            part.await
        }));
        Ok(())
    }

    fn send_last(&mut self) -> io::Result<()> {
        if !self.filling.is_empty() {
            self.send()?;
        }
        self.collect(|_| true)
    }

    /// Waits for the oldest parts, as long as they meet `condition`.
    fn collect(&mut self, condition: fn(&mut PartInFlight) -> bool) -> io::Result<()> {
        while let Some(part) = self.sent.pop_front_if(condition) {
            block_on(part)?.map_err(|error| self.requests.explain(&error))?;
        }
        Ok(())
    }
}

impl Write for Parts<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = self.part_size - self.filling.len();
        let taken = bytes.len().min(room);
        self.filling.reserve_exact(room);
        self.filling.extend_from_slice(&bytes[..taken]);
        if taken == room {
            self.send()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_the_limits_of_s3() {
        for size in [PART_SIZE + 1, PART_SIZE * MAX_PARTS, PART_SIZE * MAX_PARTS + 1, 5 << 40] {
            assert!((5 << 20..=5 << 30).contains(&part_size(size)), "{size}");
            assert!(size.div_ceil(part_size(size)) <= 10_000, "{size}");
        }
    }
}
