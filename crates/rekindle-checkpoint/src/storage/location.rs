//! From what the user typed to a backend.

use std::path::{self, Path};

use super::{Storage, local::LocalBackend};
use crate::{Error, ErrorKind, Result};

impl Storage {
    pub fn open(location: &Path) -> Result<Self> {
        if let Some((scheme, _)) = location.to_str().and_then(|text| text.split_once("://")) {
            let message =
                format_args!("`{scheme}://` is not a known kind of store; give a directory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // The program may change its working directory later.
        let base = path::absolute(location).map_err(|error| {
            Error::invalid(format_args!(
                "{location:?} is not a store: {error}; give a directory or a URL"
            ))
        })?;
        Ok(Self::new(location.display(), LocalBackend { base }))
    }
}
