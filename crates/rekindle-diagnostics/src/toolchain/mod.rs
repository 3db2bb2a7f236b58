//! What a build of candle's CUDA kernels would use. At run time candle needs none of it.

mod cache;
mod headers;

use std::{
    env, fs,
    path::{Path, PathBuf},
    thread,
};

pub use cache::CompilerCache;
pub use headers::Cccl;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use subprocess::Exec;

use crate::{
    NvidiaSmi, Version,
    deadline::{Deadline, join},
};

/// What a build would use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Toolchain {
    /// The C compiler.
    pub c_compiler: Option<String>,
    /// The nvcc that candle's build scripts would pick.
    pub nvcc: Option<Nvcc>,
    /// The compute capability that they would compile for.
    pub compute_capability: Option<Version>,
    /// ccache and sccache, where they are installed.
    pub caches: Vec<CompilerCache>,
}

/// A CUDA compiler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Nvcc {
    /// Where it is.
    pub path: String,
    /// What led there: `NVCC`, `PATH`, `CUDA_HOME` or `default`.
    pub chosen_by: String,
    /// Its release.
    pub version: Option<Version>,
    /// The release of the nvcc on `PATH`, by which cudarc chooses its bindings.
    pub version_on_path: Option<Version>,
    /// Why it gave no release.
    pub error: Option<String>,
    /// The compute capabilities that it can compile for, in order.
    pub capabilities: Vec<Version>,
    /// The compiler that it hands host code to.
    pub host_compiler: Option<HostCompiler>,
    /// Which `cuda/std` headers a compile really gets.
    pub cccl: Cccl,
}

/// The compiler behind nvcc.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostCompiler {
    /// Where it is.
    pub path: String,
    /// `gcc` or `clang`.
    pub family: String,
    /// Its major version.
    pub version: u32,
    /// The newest of its family that the toolkit's `host_config.h` accepts.
    pub newest_supported: Option<u32>,
}

impl Toolchain {
    pub(crate) fn ask(deadline: Deadline) -> Self {
        let (nvcc, caches) = thread::scope(|scope| {
            let nvcc = scope.spawn(|| {
                pick_nvcc().map(|(path, chosen_by)| Nvcc::ask(&path, chosen_by, deadline))
            });
            let caches = CompilerCache::ask_all(deadline);
            (join(nvcc), caches)
        });
        let compute_capability =
            env::var("CUDA_COMPUTE_CAP").ok().and_then(|arch| Version::from_arch(&arch));
        Self {
            c_compiler: rekindle_runtime::runtime_c_compiler().as_deref().map(text),
            nvcc,
            compute_capability,
            caches,
        }
    }

    /// Without `CUDA_COMPUTE_CAP`, the build scripts take the first GPU's.
    pub(crate) fn with_default_capability(mut self, nvidia_smi: &NvidiaSmi) -> Self {
        self.compute_capability =
            self.compute_capability.or_else(|| nvidia_smi.gpus.first()?.compute_capability);
        self
    }
}

/// In the order of candle's build scripts.
fn pick_nvcc() -> Option<(PathBuf, &'static str)> {
    let candidates = [
        ("NVCC", env::var_os("NVCC").map(PathBuf::from)),
        ("PATH", Some("nvcc".into())),
        ("CUDA_HOME", env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"))),
        ("default", Some("/usr/local/cuda/bin/nvcc".into())),
        ("default", Some("/opt/cuda/bin/nvcc".into())),
    ];
    candidates
        .into_iter()
        .find_map(|(chosen_by, path)| Some((which::which(path?).ok()?, chosen_by)))
}

impl Nvcc {
    fn ask(path: &Path, chosen_by: &str, deadline: Deadline) -> Self {
        let release = |path: &Path| {
            let output = deadline
                .succeed(Exec::cmd(path).arg("--version"))
                .map_err(|why| format!("nvcc {why}"))?;
            capture(r"release (\d+\.\d+)", &output.stdout)
                .ok_or_else(|| "nvcc --version names no release".to_owned())
        };
        let host = which::which(env::var_os("NVCC_CCBIN").unwrap_or("gcc".into()))
            .or_else(|_| which::which_in("gcc", env::var_os("NVCC_CCBIN"), "."))
            .ok();
        thread::scope(|scope| {
            let version = scope.spawn(|| release(path));
            let on_path = scope.spawn(|| release(&which::which("nvcc").ok()?).ok());
            let codes = scope.spawn(|| deadline.succeed(Exec::cmd(path).arg("--list-gpu-code")));
            let host_compiler = scope.spawn(|| HostCompiler::ask(host.as_deref()?, deadline));
            let (cccl, includes) = Cccl::ask(path, host.as_deref(), deadline);

            let (version, codes) =
                (join(version), join(codes).map(|output| output.stdout).unwrap_or_default());
            let codes = codes.split_whitespace().filter(|code| code.starts_with("sm_"));
            let mut capabilities: Vec<_> = codes.filter_map(Version::from_arch).collect();
            capabilities.sort();
            Self {
                path: text(path),
                chosen_by: chosen_by.into(),
                version_on_path: join(on_path),
                error: version.clone().err(),
                version: version.ok(),
                capabilities,
                host_compiler: join(host_compiler).map(|host| host.with_limit_from(&includes)),
                cccl,
            }
        })
    }
}

impl HostCompiler {
    fn ask(path: &Path, deadline: Deadline) -> Option<Self> {
        let banner = deadline.succeed(Exec::cmd(path).arg("--version")).ok()?.stdout;
        let family = if banner.contains("clang") { "clang" } else { "gcc" };
        let version = capture(r" (\d+)\.\d+\.\d+", &banner)?;
        Some(Self { path: text(path), family: family.into(), version, newest_supported: None })
    }

    fn with_limit_from(self, includes: &[PathBuf]) -> Self {
        let header = includes
            .iter()
            .find_map(|include| fs::read_to_string(include.join("crt/host_config.h")).ok());
        let newest_supported = header.and_then(|header| match self.family.as_str() {
            "gcc" => capture(r"#if __GNUC__ > (\d+)", &header),
            _ => capture::<u32>(r"__clang_major__ >= (\d+)", &header)?.checked_sub(1),
        });
        Self { newest_supported, ..self }
    }
}

/// The first group of the first match.
fn capture<T: std::str::FromStr>(pattern: &str, text: &str) -> Option<T> {
    Regex::new(pattern).ok()?.captures(text)?.get(1)?.as_str().parse().ok()
}

fn text(path: &Path) -> String {
    path.display().to_string()
}
