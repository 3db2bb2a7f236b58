//! One rank's side of a save, from the ticket to the outcome. It never uses the transport.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use rekindle_runtime::Rank;
use serde::{Deserialize, Serialize};

use super::{lost, merge::merge, part::Part};
use crate::{
    CheckpointInfo, Error, ErrorKind, Result, SaveOptions,
    error::Failure,
    format::Id,
    load::Stored,
    log::{Entry, Record},
    mailbox::{self, Mailbox},
    save::{Capture, Rules},
    storage::Storage,
    threads,
    writer::{Policy, Writer, fenced},
};

type Receipt = Result<Part, Failure>;
type Outcome = Result<Arc<Entry>, Failure>;

/// The only way into an attempt. It travels by the job's own transport, and its id cannot be
/// guessed, so a rank of an older job never has one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ticket {
    id: Id,
    /// The head, if its bytes may be pointed to.
    reuse: Option<Id>,
}

pub enum Duty {
    /// Rank 0's.
    Lead(Box<Writer>),
    Follow(Policy),
}

pub struct Member {
    pub storage: Storage,
    pub rank: Rank,
    pub timeout: Duration,
    pub is_abandoned: Arc<AtomicBool>,
    pub duty: Duty,
    /// The checkpoint that the state was last restored from or saved as.
    pub head: Option<Arc<Entry>>,
    /// This rank's part of the last commit that it knows of.
    pub committed: Option<(Id, Part)>,
}

impl Member {
    /// `None` on any rank but the first.
    pub fn issue_ticket(&mut self, step: u64, options: &SaveOptions) -> Result<Option<Ticket>> {
        let Duty::Lead(writer) = &mut self.duty else { return Ok(None) };
        let id = writer.begin(step)?;
        let head = writer.history().head().filter(|_| !options.full_rewrite);
        Ok(Some(Ticket { id, reuse: head.map(|head| head.id) }))
    }

    pub fn save(
        &mut self,
        ticket: Ticket,
        capture: Result<&Capture>,
        options: &SaveOptions,
    ) -> Result<CheckpointInfo> {
        let (Ticket { id, reuse }, opened) = (ticket, Instant::now());
        let mailbox =
            Mailbox { storage: &self.storage, id, opened, is_abandoned: &self.is_abandoned };
        let allow_non_finite = match &self.duty {
            Duty::Lead(writer) => writer.policy.allow_non_finite,
            Duty::Follow(policy) => policy.allow_non_finite,
        };
        let reuse = self
            .committed
            .as_ref()
            .filter(|(id, _)| Some(*id) == reuse)
            .map(|(_, part)| part.reusable());
        let rules = Rules { allow_non_finite, reuse: reuse.as_ref(), rank: self.rank.index() };
        let part =
            capture.and_then(|capture| Part::write(&self.storage, id, self.rank, capture, rules));
        let receipt = part.clone().map_err(|error| Failure::from(&error));

        // After a failure the head may be either checkpoint.
        self.head = None;
        let head = match &mut self.duty {
            Duty::Lead(writer) => {
                let parts =
                    collect(&mailbox, writer, receipt, self.rank.world_size(), self.timeout);
                let outcome = writer.conclude(id, parts.and_then(merge), options);
                let outcome = outcome
                    .map(|_| writer.history().head().expect("it was just committed").clone());
                // The others are waiting, and a sweep can be slow.
                announce(
                    &mailbox,
                    &outcome.clone().map_err(|error| Failure::from(&error)),
                    self.timeout,
                );
                if outcome.is_ok() {
                    writer.sweep();
                }
                outcome?
            }
            Duty::Follow(policy) => {
                let head = report(&mailbox, self.rank.index(), &receipt, self.timeout)?;
                policy
                    .on_commit
                    .iter_mut()
                    .for_each(|on_commit| on_commit(&CheckpointInfo::new(&head)));
                head
            }
        };
        self.committed = Some((id, part?));
        Ok(CheckpointInfo::new(self.head.insert(head)))
    }

    /// Whether the head holds exactly this rank's state.
    pub fn is_saved(&self, capture: &Capture) -> Result<bool> {
        let Some(head) = self.head.as_ref().filter(|head| head.id.step == capture.step) else {
            return Ok(false);
        };
        let manifest = Stored::open(&self.storage, head)?.manifest;
        Ok(manifest.world_size == self.rank.world_size()
            && capture.is_stored_in(&manifest.seen_by(self.rank.index()))?)
    }

    /// Call it once every rank has the last outcome.
    pub fn close(&mut self) -> Result<()> {
        let Duty::Lead(writer) = &mut self.duty else { return Ok(()) };
        writer.leave_as_it_is()?;
        let epoch = writer.history().last.epoch;
        if let Err(error) = mailbox::clear(&self.storage, |id| id.epoch <= epoch) {
            tracing::warn!("old files were left in place: {error}");
        }
        Ok(())
    }
}

/// Waits for every rank's receipt, also after a failure: the attempt is then deleted, and nobody
/// must still be writing to it.
fn collect(
    mailbox: &Mailbox,
    writer: &mut Writer,
    own: Receipt,
    ranks: usize,
    timeout: Duration,
) -> Result<Vec<Part>> {
    let (is_late, mut silent, mut trouble) =
        (mailbox.opened.elapsed() > timeout, Vec::from_iter(1..ranks), None);
    let waited = mailbox.poll(timeout, || {
        trouble = mailbox.silent(1..ranks).map(|now| silent = now).err();
        if silent.is_empty() {
            return Some(Ok(()));
        }
        // A newer job sweeps receipts away, so they would never all be in.
        writer.check_fence().err().filter(|error| error.kind() == ErrorKind::Fenced).map(Err)
    });
    waited.transpose()?;
    silent.splice(..0, is_late.then_some(0));
    if !silent.is_empty() {
        return Err(trouble.unwrap_or_else(|| late(&silent, mailbox)));
    }
    let read = |rank: &usize, _: &mut _| {
        mailbox.read::<Receipt>(*rank)?.ok_or_else(|| late(&[*rank], mailbox))
    };
    let others = threads::map(mailbox.storage.profile().readers, &Vec::from_iter(1..ranks), read)?;
    let receipts = [own].into_iter().chain(others).enumerate();
    receipts.map(|(rank, receipt)| receipt.map_err(|failure| failure.on_rank(rank))).collect()
}

/// Leaves the outcome, trying for as long as the others look for it.
fn announce(mailbox: &Mailbox, outcome: &Outcome, timeout: Duration) {
    let mut posted = Ok(());
    mailbox.poll(timeout.saturating_mul(2), || {
        posted = mailbox.post(0, outcome);
        posted.is_ok().then_some(())
    });
    if let Err(error) = posted.and_then(|()| mailbox.tidy()) {
        tracing::warn!("while telling the ranks the outcome of {}: {error}", mailbox.id);
    }
}

/// Hands in a receipt, and waits for the outcome.
fn report(
    mailbox: &Mailbox,
    rank: usize,
    receipt: &Receipt,
    timeout: Duration,
) -> Result<Arc<Entry>> {
    let (mut is_posted, mut trouble, mut last_seq) = (false, None, mailbox.id.seq);
    // Rank 0 waits for one timeout, and then still has to commit.
    let outcome = mailbox.poll(timeout.saturating_mul(2), || {
        let posted = if is_posted { Ok(()) } else { mailbox.post(rank, receipt) };
        is_posted = posted.is_ok();
        // A newer job sweeps the outcome away. One that was left before the takeover still counts.
        let fence = is_taken_over(mailbox, &mut last_seq)
            .then(|| fenced(mailbox.storage, mailbox.id.epoch));
        let outcome = mailbox.read::<Outcome>(0);
        trouble = posted.err().or(outcome.clone().err());
        outcome.ok().flatten().or(fence.map(|fence| Err(Failure::from(&fence))))
    });
    outcome.map(|outcome| outcome.map_err(Error::from)).unwrap_or_else(|| {
        let (step, waited) = (mailbox.id.step, mailbox.opened.elapsed());
        let trouble = trouble.map_or(String::new(), |error| format!(" ({error})"));
        Err(lost(format_args!(
            "rank 0 has not said in {waited:.0?} whether step {step} is committed{trouble}"
        )))
    })
}

/// Reads on in the log, for as far as the store answers.
fn is_taken_over(mailbox: &Mailbox, last_seq: &mut u64) -> bool {
    while let Ok(Some(record)) = Record::read(mailbox.storage, *last_seq + 1) {
        if record.epoch != mailbox.id.epoch {
            return true;
        }
        *last_seq += 1;
    }
    false
}

fn late(ranks: &[usize], mailbox: &Mailbox) -> Error {
    const SHOWN: usize = 16;
    let mut names = Vec::from_iter(ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")));
    names.extend((ranks.len() > SHOWN).then(|| format!("{} more", ranks.len() - SHOWN)));
    let (names, step, waited) = (names.join(", "), mailbox.id.step, mailbox.opened.elapsed());
    let message = format_args!(
        "step {step} was not committed: after {waited:.0?}, the share of {names} was not written in \
         time; end this job and start it again, with a longer timeout if the store is only slow"
    );
    Error::new(ErrorKind::RankLost, message)
}
