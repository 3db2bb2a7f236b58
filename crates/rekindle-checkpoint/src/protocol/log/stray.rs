//! Takes back what a writer has put into a store that was made anew under it.
//!
//! No write can depend on another file, so the store may be replaced between a check and a write.
//! The caller is about to report its fence, so a failure here is only a warning.

use rekindle_runtime::warn;

use super::{Anchor, survey};
use crate::{
    Result,
    format::{POINTER, Record},
    protocol::documents::read_record,
    storage::Storage,
};

/// Deletes `record`, unless it went with the old store and its slot now holds another.
pub fn withdraw_record(storage: &Storage, record: &Record) {
    warn_if_failed(storage, delete_if_ours(storage, record));
}

/// Makes the pointer speak of the new store's log, which would otherwise look cut.
pub fn correct_pointer(storage: &Storage) {
    warn_if_failed(storage, point_at_last_record(storage));
}

fn delete_if_ours(storage: &Storage, record: &Record) -> Result<()> {
    if Anchor::of(record).is_in(storage)? {
        storage.delete(&Record::key(record.seq))?;
    }
    Ok(())
}

fn point_at_last_record(storage: &Storage) -> Result<()> {
    if let Some(&end) = survey::records(storage, None)?.last()
        && let Some(last) = read_record(storage, end)?
    {
        return survey::write_pointer(storage, &last);
    }
    storage.delete(POINTER)
}

fn warn_if_failed(storage: &Storage, outcome: Result<()>) {
    if let Err(error) = outcome {
        warn(format_args!(
            "this process may have left a file in the new store at {storage}; check it with \
             `rekindle verify --all`: {error}"
        ));
    }
}
