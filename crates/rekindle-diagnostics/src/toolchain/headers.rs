//! Which `cuda/std/utility` a compile really gets, in the user's own environment.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
};

use serde::{Deserialize, Serialize};
use subprocess::Exec;

use super::text;
use crate::deadline::{Deadline, join};

const HEADER: &str = "cuda/std/utility";

/// Where the CUDA C++ core libraries come from. Each is a directory that holds `cuda/std`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cccl {
    /// The toolkit's own.
    pub toolkit: Option<String>,
    /// The one that nvcc uses.
    pub nvcc: Option<String>,
    /// The one that the host compiler uses, when it is given the toolkit's `include`.
    pub host_compiler: Option<String>,
    /// Why nvcc found none.
    pub error: Option<String>,
}

impl Cccl {
    /// Also returns the toolkit's include directories.
    pub(super) fn ask(
        nvcc: &Path,
        host: Option<&Path>,
        deadline: Deadline,
    ) -> (Self, Vec<PathBuf>) {
        let write = |directory: tempfile::TempDir| {
            let source = directory.path().join("probe.cu");
            fs::write(&source, format!("#include <{HEADER}>\n")).map(|()| (directory, source))
        };
        let (_directory, source) = match tempfile::tempdir().and_then(write) {
            Ok(written) => written,
            Err(error) => {
                return (
                    Self { error: Some(format!("no temporary file: {error}")), ..Self::default() },
                    Vec::new(),
                );
            }
        };
        // `-MM` would leave out system headers, and CUDA 13's own count as such.
        let resolve = |compiler: Exec| {
            deadline
                .succeed(compiler.arg("-M").arg(&source))
                .map(|output| directory_in(&output.stdout))
        };
        thread::scope(|scope| {
            let by_nvcc = scope.spawn(|| resolve(Exec::cmd(nvcc)));
            let plan = deadline.succeed(Exec::cmd(nvcc).args(["--dryrun", "-c"]).arg(&source));
            let includes = plan.map(|plan| includes_in(&plan.all())).unwrap_or_default();
            let by_host = host.zip(includes.first()).and_then(|(host, include)| {
                resolve(Exec::cmd(host).args(["-std=c++17", "-x", "c++", "-I"]).arg(include))
                    .ok()?
            });
            let by_nvcc = join(by_nvcc);
            let cccl = Self {
                toolkit: includes
                    .iter()
                    .find(|include| include.join(HEADER).exists())
                    .map(|include| text(include)),
                error: by_nvcc.as_ref().err().map(|why| format!("nvcc {why}")),
                nvcc: by_nvcc.ok().flatten(),
                host_compiler: by_host,
            };
            (cccl, includes)
        })
    }
}

/// From the lines `#$ INCLUDES="-I…"` and `#$ SYSTEM_INCLUDES="-isystem" "…"` of a dry run.
fn includes_in(plan: &str) -> Vec<PathBuf> {
    let lists = plan.lines().filter_map(|line| {
        line.strip_prefix("#$ INCLUDES=").or(line.strip_prefix("#$ SYSTEM_INCLUDES="))
    });
    let words = lists.filter_map(shlex::split).flatten();
    words.filter_map(|word| fs::canonicalize(word.trim_start_matches("-I")).ok()).collect()
}

/// From a make rule.
fn directory_in(rule: &str) -> Option<String> {
    let words = shlex::split(&rule.replace('\'', "\\'"))?;
    let directory = words.iter().find_map(|word| word.strip_suffix(HEADER))?;
    fs::canonicalize(directory).ok().as_deref().map(text)
}
