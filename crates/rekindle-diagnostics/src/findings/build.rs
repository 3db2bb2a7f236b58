//! Findings about building candle's CUDA kernels here.

use std::{fs, path::Path};

use super::{Findings, Severity::*, assign, capabilities, quote, releases, variable};
use crate::{Nvcc, Report, Version, version::version};

/// A cache that has seen this many compiles has had its chance to be warm.
const WARM_AFTER: u64 = 200;

pub fn find(report: &Report, findings: &mut Findings) {
    let gpus = capabilities(report);
    let by_table = || releases::newest_for_driver(report.versions.nvidia_driver.as_ref()?);
    let machine = Machine { driver: report.versions.cuda_driver.or_else(by_table), gpus: &gpus };
    let Some(nvcc) = &report.toolchain.nvcc else {
        if !gpus.is_empty() && !report.cuda.built {
            let evidence = "there is a GPU, but no nvcc to build candle's kernels with";
            findings.add(Info, "nvcc-missing", evidence, machine.install_toolkit());
        }
        return;
    };
    let Some(release) = nvcc.version else {
        let evidence = format!("{}: {}", nvcc.path, nvcc.error.as_deref().unwrap_or_default());
        return findings.add(Warning, "nvcc-broken", evidence, machine.install_toolkit());
    };
    machine.fit(nvcc, release, findings);
    host_compiler(nvcc, release, findings);
    choices(report, nvcc, release, &gpus, findings);
    headers(report, nvcc, &machine, findings);
    caches(report, findings);
}

struct Machine<'a> {
    /// The newest CUDA that the driver runs.
    driver: Option<Version>,
    /// The oldest first.
    gpus: &'a [Version],
}

impl Machine<'_> {
    fn fit(&self, nvcc: &Nvcc, release: Version, findings: &mut Findings) {
        if let Some(driver) = self.driver.filter(|driver| *driver < release) {
            let evidence = format!(
                "nvcc is CUDA {release}, and the driver runs CUDA {driver} at most: the build succeeds, \
                 and the first kernel fails with an unsupported PTX version"
            );
            findings.add(Warning, "nvcc-too-new-for-driver", evidence, self.install_toolkit());
        }
        let listed = nvcc.capabilities.first().copied().zip(nvcc.capabilities.last().copied());
        let Some((oldest, newest)) =
            listed.or(releases::of(release).map(|r| (r.oldest_gpu, r.newest_gpu)))
        else {
            return;
        };
        let evidence = |gpu| {
            format!(
                "a GPU has compute capability {gpu}, and nvcc {release} compiles for {oldest} to {newest}"
            )
        };
        if let Some(gpu) = self.gpus.first().filter(|gpu| **gpu < oldest) {
            findings.add(Warning, "nvcc-too-new-for-gpu", evidence(gpu), self.install_toolkit());
        }
        if let Some(gpu) = self.gpus.last().filter(|gpu| **gpu > newest) {
            findings.add(Warning, "nvcc-too-old-for-gpu", evidence(gpu), self.install_toolkit());
        }
    }

    /// The newest toolkit that suits the driver and every GPU.
    fn install_toolkit(&self) -> String {
        let suits = |release: &&releases::Release| {
            self.driver.is_none_or(|driver| release.cuda <= driver)
                && self
                    .gpus
                    .iter()
                    .all(|gpu| (release.oldest_gpu..=release.newest_gpu).contains(gpu))
        };
        // conda-forge has the toolkit in these packages from CUDA 12 on.
        let packaged = releases::RELEASES.iter().filter(|release| release.cuda >= version(12, 0));
        let Some(cuda) = packaged.rev().find(suits).map(|release| release.cuda) else {
            return "# Upgrade the driver, and then install the CUDA toolkit that `nvidia-smi` names.".into();
        };
        format!(
            "export CUDA_HOME=\"$HOME/cuda-{cuda}\"\n\
             micromamba create -y -p \"$CUDA_HOME\" -c conda-forge cuda-version={cuda} cuda-nvcc-impl \
             cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev\n\
             export PATH=\"$CUDA_HOME/bin:$PATH\" NVCC=\"$CUDA_HOME/bin/nvcc\""
        )
    }
}

fn host_compiler(nvcc: &Nvcc, release: Version, findings: &mut Findings) {
    let Some(host) = &nvcc.host_compiler else {
        let evidence =
            "nvcc needs gcc, or the compiler that NVCC_CCBIN names, and that does not run";
        return findings.add(
            Warning,
            "host-compiler-missing",
            evidence,
            "sudo apt-get install g++\nunset NVCC_CCBIN",
        );
    };
    let by_table =
        || releases::of(release).filter(|_| host.family == "gcc").map(|release| release.newest_gcc);
    if let Some(newest) =
        host.newest_supported.or_else(by_table).filter(|newest| host.version > *newest)
    {
        let (family, found) = (&host.family, host.version);
        let evidence = format!(
            "{} is {family} {found}, and nvcc {release} takes {family} {newest} at most",
            host.path
        );
        let (package, program) =
            if family == "gcc" { ("g++", "g++") } else { ("clang", "clang++") };
        let fix = format!(
            "sudo apt-get install {package}-{newest}\nexport NVCC_CCBIN={program}-{newest}"
        );
        findings.add(Warning, "host-compiler-too-new", evidence, fix);
    }
}

/// What candle's build scripts will pick.
fn choices(
    report: &Report,
    nvcc: &Nvcc,
    release: Version,
    gpus: &[Version],
    findings: &mut Findings,
) {
    if nvcc.version_on_path != Some(release) && variable(report, "CUDARC_CUDA_VERSION").is_none() {
        let on_path = nvcc
            .version_on_path
            .map_or("there is none".into(), |version| format!("that is CUDA {version}"));
        let evidence = format!(
            "the kernels would be built by {} (CUDA {release}), but cudarc goes by the nvcc on PATH, and {on_path}",
            nvcc.path
        );
        let fix = format!(
            "export CUDARC_CUDA_VERSION={}",
            u64::from(release.major) * 1000 + u64::from(release.minor) * 10
        );
        findings.add(Warning, "nvcc-disagreement", evidence, fix);
    }
    match (report.toolchain.compute_capability, gpus.first()) {
        (None, oldest) => {
            let evidence = "CUDA_COMPUTE_CAP is not set, and nvidia-smi tells none, so a build with `cuda` would stop";
            let arch = oldest
                .map_or("90 # That of the GPU to run on; 90 is an H100.".into(), |gpu| gpu.arch());
            findings.add(
                Info,
                "compute-cap-unknown",
                evidence,
                format!("export CUDA_COMPUTE_CAP={arch}"),
            );
        }
        (Some(chosen), Some(oldest)) => {
            // From 9.0 on, the build is for one architecture alone (`sm_90a`).
            let runs = |gpu: &Version| {
                if chosen < version(9, 0) { *gpu >= chosen } else { *gpu == chosen }
            };
            if let Some(gpu) = gpus.iter().find(|gpu| !runs(gpu)) {
                let evidence = format!(
                    "kernels would be built for compute capability {chosen}, and not run on a GPU of {gpu}"
                );
                let arch = if gpus.len() > 1 { version(8, 9).min(*oldest) } else { *oldest }.arch();
                findings.add(
                    Warning,
                    "compute-cap-mismatch",
                    evidence,
                    format!("export CUDA_COMPUTE_CAP={arch}"),
                );
            }
        }
        (Some(_), None) => {}
    }
}

fn headers(report: &Report, nvcc: &Nvcc, machine: &Machine, findings: &mut Findings) {
    let cccl = &nvcc.cccl;
    let Some(toolkit) = &cccl.toolkit else {
        if let Some(error) = cccl.error.as_ref().filter(|error| error.contains("cuda/std/utility"))
        {
            findings.add(Warning, "cccl-missing", error, machine.install_toolkit());
        }
        return;
    };
    let users = [("nvcc", &cccl.nvcc), ("the host compiler", &cccl.host_compiler)];
    let stale: Vec<_> = users
        .iter()
        .filter_map(|(user, used)| Some((*user, used.as_ref().filter(|used| *used != toolkit)?)))
        .collect();
    if stale.is_empty() {
        return;
    }
    let is_stale = |entry: &str| {
        let directory = fs::canonicalize(if entry.is_empty() { "." } else { entry });
        directory.is_ok_and(|directory| stale.iter().any(|(_, used)| directory == Path::new(used)))
    };
    let mut fix = Vec::new();
    let entries = |name| variable(report, name).into_iter().flat_map(|value| value.split(':'));
    if entries("CPATH").any(is_stale) {
        fix.push(assign(
            "CPATH",
            &Vec::from_iter(entries("CPATH").filter(|entry| !is_stale(entry))),
            ":",
        ));
    }
    for name in ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"] {
        let flags = Vec::from_iter(variable(report, name).unwrap_or_default().split_whitespace());
        let kept = without_includes(&flags, is_stale);
        fix.extend((kept != flags).then(|| assign(name, &kept, " ")));
    }
    // This comes before the system's directories, where a distribution's package puts its copy.
    let kept = entries("CPLUS_INCLUDE_PATH").filter(|entry| !entry.is_empty() && !is_stale(entry));
    let path = Vec::from_iter([toolkit.as_str()].into_iter().chain(kept)).join(":");
    fix.push(format!("export CPLUS_INCLUDE_PATH={}", quote(&path)));

    let seen = Vec::from_iter(
        stale.iter().map(|(user, used)| format!("{user} takes cuda/std from {used}")),
    );
    findings.add(
        Warning,
        "cccl-shadowed",
        format!("{}, not from the toolkit's {toolkit}", seen.join(" and ")),
        fix.join("\n"),
    );
}

/// Leaves out each `-I` and `-isystem` whose directory is stale.
fn without_includes<'a>(flags: &[&'a str], is_stale: impl Fn(&str) -> bool) -> Vec<&'a str> {
    const SWITCHES: [&str; 3] = ["-I", "-isystem", "--include-path"];
    let options = flags.chunk_by(|flag, _| SWITCHES.contains(flag));
    let directory = |option: &[&'a str]| match *option {
        [_, directory] => Some(directory),
        _ => SWITCHES
            .iter()
            .find_map(|switch| option[0].strip_prefix(switch))
            .map(|rest| rest.trim_start_matches('=')),
    };
    options.filter(|option| !directory(option).is_some_and(&is_stale)).flatten().copied().collect()
}

fn caches(report: &Report, findings: &mut Findings) {
    let caches = &report.toolchain.caches;
    if caches.is_empty() {
        let evidence = "neither sccache nor ccache is installed, so each clean build compiles everything again";
        findings.add(
            Info,
            "compiler-cache-missing",
            evidence,
            "cargo install --locked sccache\nexport RUSTC_WRAPPER=sccache",
        );
    }
    for cache in
        caches.iter().filter(|cache| cache.misses >= WARM_AFTER && cache.hit_rate < Some(0.1))
    {
        let evidence =
            format!("{} has {} hits for {} misses", cache.name, cache.hits, cache.misses);
        let fix = match cache.name.as_str() {
            "ccache" => "export CCACHE_BASEDIR=\"$PWD\" CCACHE_MAXSIZE=20G",
            _ => {
                "export CARGO_INCREMENTAL=0 SCCACHE_CACHE_SIZE=20G\n# And build in the same directory each time."
            }
        };
        findings.add(Info, "compiler-cache-cold", evidence, fix);
    }
}
