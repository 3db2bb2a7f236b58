//! The duty of every rank but the first, once it has written its part of a save.

use std::sync::Arc;

use super::{
    messages::{Receipt, Ticket, Verdict},
    outage::Outage,
    peers::rank_lost,
};
use crate::{
    Error, ErrorKind, Result, base::error::Failure, format::Entry, pipeline::save::Part,
    protocol::mailbox::Mailbox,
};

/// Hands in a receipt, and waits for rank 0's verdict.
pub fn hand_in_and_wait(
    mailbox: &Mailbox,
    outage: &Outage,
    ticket: &mut Ticket,
    part: Result<Part>,
) -> Result<Arc<Entry>> {
    let own_error = part.as_ref().err().cloned();
    let receipt: Receipt = match part {
        // The store is another job's now, and gets no message.
        Err(error) if error.kind() == ErrorKind::Fenced => return Err(error),
        part => part.map_err(|error| Failure::from(&error)),
    };
    let mut is_posted = false;
    let mut last_error = None;
    for () in mailbox.polls(mailbox.verdict_timeout()) {
        if !is_posted {
            last_error = outage.retry(|| mailbox.post(&receipt)).err();
            is_posted = last_error.is_none();
        }
        // A newer job sweeps the verdict away. One that was left before the takeover still counts,
        // so the log is read first.
        let followed = ticket.anchor.follow(&mailbox.storage, ticket.id.epoch);
        match outage.retry(|| mailbox.read::<Verdict>(0)) {
            Ok(Some(Ok(entry))) => return Ok(entry),
            Ok(Some(Err(failure))) => {
                let error = Error::from(failure);
                let rank = mailbox.rank.index();
                return Err(match own_error {
                    // This rank's own error still has its source.
                    Some(own) if error.rank() == Some(rank) => own.on_rank(rank),
                    _ => error,
                });
            }
            Ok(None) => {}
            Err(error) => last_error = Some(error),
        }
        if let Err(error) = followed
            && error.kind() == ErrorKind::Fenced
        {
            return Err(error);
        }
        if outage.is_cancelled() {
            break;
        }
    }
    let cause = last_error.map(|error| format!(" ({error})")).unwrap_or_default();
    Err(rank_lost(format_args!(
        "rank 0 has not said in {:.0?} whether step {} is committed{cause}",
        mailbox.waited(),
        mailbox.id.step
    )))
}
