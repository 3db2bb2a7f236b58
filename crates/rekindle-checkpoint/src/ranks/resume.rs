//! Rank 0 claims the store and picks the checkpoint. Then all check it, and all restore it.

use std::sync::Arc;

use rekindle_state::{Stateful, raw::Live};
use serde::{Deserialize, Serialize};

use super::Ranks;
use crate::{
    Error, Result, Resumed,
    error::Failure,
    fit::Fit,
    format::RANKS,
    load::Gate,
    log::{Entry, Log, Record},
    resume::Resume,
    storage::Storage,
};

#[derive(Serialize, Deserialize)]
struct Offer {
    /// `None` on a fresh start.
    checkpoint: Option<Arc<Entry>>,
    skipped: Vec<(Arc<Entry>, Failure)>,
}

pub struct Joined {
    /// On rank 0, a log that ends with its claim.
    pub log: Option<Log>,
    pub restored: Option<(Arc<Entry>, Resumed)>,
}

pub fn join(
    ranks: &mut Ranks,
    mut resume: Resume,
    state: &mut (impl Stateful + ?Sized),
) -> Result<Joined> {
    resume.rank = ranks.rank;
    let live = ranks.all_succeed("describe", Live::of(state).map_err(Error::from))?;
    let claimed = (ranks.rank.index() == 0).then(|| claim(&mut resume, &live)).transpose();
    let mark = |(log, _): &(Log, _)| (log.history().last.seq, log.history().last.nonce.clone());
    let own_mark = claimed.as_ref().map(|claimed| claimed.as_ref().map(mark)).map_err(Error::clone);
    let (seq, nonce) = ranks.hear_first("claim", own_mark)?;
    ranks.all_succeed("find the claim", require_claim(&resume.storage, seq, &nonce))?;
    let (mut log, fit) = claimed?.unzip();
    let mut chosen = Ok(fit.flatten());
    let (entry, report) = loop {
        let offer = chosen.as_ref().map_err(Error::clone).map(|fit| {
            let skipped = resume.skipped.iter().map(|(entry, error)| (entry.clone(), error.into()));
            let checkpoint = fit.as_ref().map(|fit: &Fit| fit.stored.entry.clone());
            log.is_some().then(|| Offer { checkpoint, skipped: skipped.collect() })
        });
        let Offer { checkpoint, skipped } = ranks.hear_first("offer", offer)?;
        resume.skipped =
            skipped.into_iter().map(|(entry, failure)| (entry, failure.into())).collect();
        let Some(entry) = checkpoint else {
            ranks.all_succeed("start", live.check_usable().map_err(Error::from))?;
            return Ok(Joined { log, restored: None });
        };
        let fit = chosen?.map_or_else(|| resume.fit(&entry, &Live::of(state)?, None), Ok);
        // No rank changes anything until all have checked.
        let restored = ranks
            .all_succeed("check", fit)
            .and_then(|fit| ranks.all_succeed("restore", pollster::block_on(fit.carry_out(state))));
        chosen = match (restored, &log) {
            (Ok(report), _) => break (entry, report),
            (Err(error), Some(log)) => resume
                .pass_over(log, &entry, error)
                .and_then(|()| resume.choose(log.history(), &Live::of(state)?)),
            (Err(_), None) => Ok(None),
        };
    };
    if !resume.skipped.is_empty() {
        ranks.all_succeed(
            "roll back",
            log.as_mut().map_or(Ok(()), |log| resume.roll_back(log, entry.id)),
        )?;
    }
    let resumed = resume.resumed(&entry, report);
    Ok(Joined { log, restored: Some((entry, resumed)) })
}

fn claim(resume: &mut Resume, live: &Live) -> Result<(Log, Option<Fit>)> {
    let claimed = crate::store::chase(|| resume.claim(live, &Gate::default()))?;
    let made = resume.storage.backend.make_directories(&[RANKS]);
    made.map(|()| claimed).map_err(|error| resume.storage.failed("create", RANKS, &error))
}

/// A path may be a disk of its own on each machine, which the first save would find only by its timeout.
fn require_claim(storage: &Storage, seq: u64, nonce: &str) -> Result<()> {
    if Record::read(storage, seq)?.is_some_and(|record| record.nonce == nonce) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "{storage} is not the store that rank 0 has claimed; give all ranks one bucket, or one \
         directory on a file system that they share"
    )))
}
