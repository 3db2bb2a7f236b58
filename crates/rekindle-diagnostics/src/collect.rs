use std::{cmp::Reverse, env, thread};

use crate::{
    Cuda, CudaStatus, Metal, Options, Platform, Report, Severity, Toolchain, Versions, Xpu,
    deadline::{Deadline, join, side_by_side},
    findings, nvidia_smi,
    redact::redact,
};

/// The only variables that a report shows.
const VARIABLES: [&str; 17] = [
    "CC",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "CUDARC_CUDA_VERSION",
    "CUDA_COMPUTE_CAP",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "NVCC",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "NVCC_PREPEND_FLAGS",
    "NVIDIA_VISIBLE_DEVICES",
    "RAYON_NUM_THREADS",
    "REKINDLE_DEVICE",
    "SKYPILOT_NUM_GPUS_PER_NODE",
];

/// Describes the machine, with findings. It selects no device, never fails, and answers by the
/// [timeout](Options::timeout) even if the driver hangs.
pub fn collect_device_diagnostics(options: &Options) -> Report {
    conclude(gather(options), options)
}

/// The facts, with no verdict yet.
pub(crate) fn gather(options: &Options) -> Report {
    let deadline = Deadline::after(options.timeout);
    let (nvidia_smi, mut cuda, metal, toolchain, probes) = thread::scope(|scope| {
        let nvidia_smi = scope.spawn(|| nvidia_smi::ask(deadline));
        let cuda = scope.spawn(|| Cuda::ask(deadline));
        let metal = scope.spawn(|| Metal::ask(deadline));
        let toolchain = scope.spawn(|| Toolchain::ask(deadline));
        let probes = side_by_side(&options.probes, |probe| probe.run(deadline));
        (join(nvidia_smi), join(cuda), join(metal), join(toolchain), probes)
    });
    cuda.weigh(&nvidia_smi);
    let toolchain = toolchain.with_default_capability(&nvidia_smi);
    let variable = |name: &str| {
        (name.to_owned(), env::var_os(name).map(|value| value.to_string_lossy().into()))
    };
    Report {
        ok: false,
        failures: Vec::new(),
        findings: Vec::new(),
        platform: Platform {
            system: env::consts::OS.into(),
            machine: env::consts::ARCH.into(),
            threads: candle_core::utils::get_num_threads(),
        },
        versions: Versions {
            rekindle: env!("CARGO_PKG_VERSION").into(),
            candle: rekindle_runtime::CANDLE_VERSION.into(),
            nvidia_driver: nvidia_smi.gpus.iter().find_map(|gpu| gpu.driver_version.clone()),
            cuda_driver: cuda
                .driver_cuda_version
                .filter(|_| cuda.status != CudaStatus::StubLibrary),
            cuda_toolkit: toolchain.nvcc.as_ref().and_then(|nvcc| nvcc.version),
        },
        environment: VARIABLES.map(variable).into(),
        nvidia_smi,
        cuda,
        metal,
        xpu: Xpu::ask(),
        toolchain,
        probes,
        smoke: None,
    }
}

/// Adds the findings and the verdict, to any failures that the report has already.
pub(crate) fn conclude(mut report: Report, options: &Options) -> Report {
    report.findings = findings::of(&report);
    report.findings.sort_by_key(|finding| Reverse(finding.severity));
    let mut failures = Vec::new();
    if options.require_cuda && !report.cuda.available {
        failures.push(format!("CUDA is required, but {}", report.cuda.obstacle()));
    }
    if options.require_metal && !report.metal.available {
        let why = report
            .metal
            .error
            .as_deref()
            .unwrap_or("this program was built without `--features metal`");
        failures.push(format!("Metal is required, but {why}"));
    }
    for probe in report.probes.iter().filter(|probe| probe.required) {
        let failed = |error| format!("the required probe `{}` failed: {error}", probe.name);
        failures.extend(probe.probe_error.as_ref().map(failed));
    }
    failures.append(&mut report.failures);
    let errors = report.findings.iter().filter(|finding| finding.severity == Severity::Error);
    failures.extend(errors.map(|finding| format!("{}: {}", finding.code, finding.evidence)));
    redact(Report { ok: failures.is_empty(), failures, ..report })
}

impl Cuda {
    /// Why it is not available, as the end of a sentence.
    pub(crate) fn obstacle(&self) -> String {
        let obstacle = match self.status {
            CudaStatus::NoGpu if !self.built => {
                "there is no NVIDIA GPU, and this program was built without `--features cuda`"
            }
            CudaStatus::NoGpu => "there is no NVIDIA GPU",
            CudaStatus::NotBuilt => "this program was built without `--features cuda`",
            CudaStatus::NoDriver => "the driver's library is missing",
            CudaStatus::StubLibrary => "the driver's library is only the toolkit's stub",
            CudaStatus::Hidden => "CUDA_VISIBLE_DEVICES hides every GPU",
            CudaStatus::DriverMismatch => {
                "the driver's library and kernel module differ in version"
            }
            CudaStatus::Ready | CudaStatus::TimedOut | CudaStatus::Failed => {
                self.error.as_deref().unwrap_or("the driver sees no GPU")
            }
        };
        obstacle.into()
    }
}
