//! A store that a copy is adding to. Readers see it as it was before, and nobody else may write.

use crate::{
    Error, ErrorKind, Result,
    format::{
        COPY_MARKER, CopyMarker,
        sealed::{self, Document},
    },
    protocol::documents,
    storage::Storage,
};

/// The last record that readers may go by, or `None` if no copy is unfinished.
pub fn complete_to(storage: &Storage) -> Result<Option<u64>> {
    match documents::read::<CopyMarker>(storage, COPY_MARKER) {
        Ok(found) => Ok(found.map(|(_, marker)| marker.complete_to)),
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(Some(0)),
        Err(error) => Err(error),
    }
}

pub fn begin(storage: &Storage, complete_to: u64) -> Result<()> {
    let marker = sealed::seal(&CopyMarker { format: CopyMarker::NEWEST_VERSION, complete_to })?;
    storage.put_atomically(COPY_MARKER, &marker.bytes)
}

pub fn end(storage: &Storage) -> Result<()> {
    storage.delete(COPY_MARKER)?;
    storage.sync_directory("")
}

pub fn refusal(storage: &Storage) -> Error {
    let message = format_args!(
        "{storage} is incomplete: a copy into it has not finished; run that `rekindle copy` again, or \
         if its source is lost, run `rekindle rollback --repair`"
    );
    Error::new(ErrorKind::Incomplete, message)
}
