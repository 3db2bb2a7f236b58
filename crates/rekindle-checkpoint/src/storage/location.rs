//! From what the user typed to a backend. A URL that is refused is not repeated: it may hold a secret.

use std::path::{self, Path};

use super::{Options, Storage, local::LocalBackend, secrets::describe_option};
use crate::{Error, ErrorKind, Result};

/// Each scheme, and the feature that it needs.
const CLOUDS: [(&str, &str); 3] = [("s3", "aws"), ("gs", "gcp"), ("az", "azure")];

impl Storage {
    pub fn open(location: &Path, options: Options) -> Result<Self> {
        let text = location.to_str().unwrap_or_default();
        let Some((scheme, rest)) = text.trim().split_once(':') else {
            return directory(location, options);
        };
        let scheme = scheme.to_ascii_lowercase();
        let is_known = scheme == "file" || CLOUDS.iter().any(|(known, _)| *known == scheme);
        match rest.strip_prefix("//") {
            // Saving to a local directory called `s3:` would look like success.
            None if is_known && rest.starts_with('/') => Err(Error::invalid(format_args!(
                "the store starts with `{scheme}:/`; a URL starts with `{scheme}://`"
            ))),
            None => directory(location, options),
            Some(rest) if is_known && rest.contains(['?', '#']) => Err(Error::invalid(
                "a store's URL cannot hold `?` or `#`; give settings as options or in the environment",
            )),
            Some(_) if scheme == "file" => {
                let url = url::Url::parse(text).ok();
                let Some(path) = url.and_then(|url| url.to_file_path().ok()) else {
                    return Err(Error::invalid(
                        "a `file://` URL takes an absolute path, as in `file:///data/run`",
                    ));
                };
                directory(&path, options)
            }
            Some(rest) => bucket(&scheme, rest, options),
        }
    }
}

fn directory(location: &Path, options: Options) -> Result<Storage> {
    if let Some((name, value)) = options.first() {
        return Err(Error::invalid(format_args!(
            "{} is for a cloud, and {location:?} is a directory; leave it out",
            describe_option(name, value)
        )));
    }
    // The program may change its working directory later.
    let base = path::absolute(location).map_err(|error| {
        Error::invalid(format_args!(
            "{location:?} is not a store: {error}; give a directory or a URL"
        ))
    })?;
    Ok(Storage::new(location.display(), LocalBackend { base }))
}

#[cfg_attr(
    not(any(feature = "aws", feature = "azure", feature = "gcp")),
    expect(unused_variables, reason = "with no cloud, every bucket is refused")
)]
fn bucket(scheme: &str, rest: &str, options: Options) -> Result<Storage> {
    let advice = match CLOUDS.iter().find(|(known, _)| *known == scheme) {
        #[cfg(feature = "aws")]
        Some(("s3", _)) => return super::cloud::aws::open(rest, options),
        #[cfg(feature = "gcp")]
        Some(("gs", _)) => return super::cloud::gcp::open(rest, options),
        #[cfg(feature = "azure")]
        Some(("az", _)) => return super::cloud::azure::open(rest, options),
        Some((_, feature)) => format!("needs rekindle's Cargo feature `{feature}`; turn it on"),
        None => "is not a kind of store; give a directory, or a `file://`, `s3://`, `gs://` or \
                 `az://` URL"
            .into(),
    };
    Err(Error::new(ErrorKind::Unsupported, format_args!("`{scheme}://` {advice}")))
}
