//! A report for people: one line for each thing, problems first.

use std::fmt::{self, Display, Formatter};

use crate::{CheckStatus, CudaStatus, DeviceSmoke, Report, Severity};

#[derive(Clone, Copy)]
enum Mark {
    Fail,
    Warn,
    Note,
    Ok,
    Absent,
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_finding = |failure: &&String| {
            self.findings.iter().any(|finding| failure.starts_with(&finding.code))
        };
        for failure in self.failures.iter().filter(|failure| !is_finding(failure)) {
            line(f, Mark::Fail, failure)?;
        }
        for finding in &self.findings {
            let mark = match finding.severity {
                Severity::Error => Mark::Fail,
                Severity::Warning => Mark::Warn,
                Severity::Info => Mark::Note,
            };
            line(f, mark, format_args!("{}: {}", finding.code, finding.evidence))?;
            finding.fix.lines().try_for_each(|fix| writeln!(f, "          {fix}"))?;
        }
        for probe in self.probes.iter().filter(|probe| !probe.required) {
            probe.probe_error.iter().try_for_each(|error| {
                line(f, Mark::Warn, format_args!("probe {}: {error}", probe.name))
            })?;
        }
        self.machine(f)?;
        self.smoke
            .iter()
            .flat_map(|smoke| &smoke.device_smoke)
            .try_for_each(|device| computed(f, device))?;
        for probe in &self.probes {
            probe.output.iter().try_for_each(|output| {
                line(f, Mark::Ok, format_args!("probe {}: {output}", probe.name))
            })?;
        }
        match self.failures.len() {
            0 => write!(f, "Nothing failed."),
            1 => write!(f, "1 check failed."),
            count => write!(f, "{count} checks failed."),
        }
    }
}

impl Report {
    fn machine(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { platform, versions, cuda, toolchain, .. } = self;
        let (system, machine, threads) = (&platform.system, &platform.machine, platform.threads);
        let releases = format!("rekindle {}, candle {}", versions.rekindle, versions.candle);
        line(f, Mark::Ok, format_args!("{system} {machine}, {threads} threads; {releases}"))?;
        for gpu in &self.nvidia_smi.gpus {
            let (index, name, driver) =
                (known(&gpu.index), known(&gpu.name), known(&gpu.driver_version));
            let (memory, capability) =
                (known(&gpu.memory_total_mib), known(&gpu.compute_capability));
            line(
                f,
                Mark::Ok,
                format_args!(
                    "GPU {index}: {name}, {memory} MiB, compute capability {capability}, driver {driver}"
                ),
            )?;
        }
        for device in cuda.devices.iter().filter(|device| device.error.is_none()) {
            let (free, release) =
                (known(&device.memory_free_mib), known(&cuda.driver_cuda_version));
            line(
                f,
                Mark::Ok,
                format_args!("cuda:{}: {free} MiB free, runs CUDA up to {release}", device.index),
            )?;
        }
        if cuda.status == CudaStatus::NoGpu && self.nvidia_smi.errors.is_empty() {
            line(f, Mark::Absent, "no NVIDIA GPU")?;
        }
        if self.metal.available {
            line(f, Mark::Ok, "Metal")?;
        }
        if let Some(nvcc) = toolchain.nvcc.as_ref().filter(|nvcc| nvcc.error.is_none()) {
            let (release, target) = (known(&nvcc.version), known(&toolchain.compute_capability));
            line(
                f,
                Mark::Ok,
                format_args!(
                    "nvcc {release} at {}, would build for compute capability {target}",
                    nvcc.path
                ),
            )?;
        }
        for (cache, rate) in
            toolchain.caches.iter().filter_map(|cache| Some((&cache.name, cache.hit_rate?)))
        {
            line(f, Mark::Ok, format_args!("{cache}: {:.0}% hits", rate * 100.))?;
        }
        Ok(())
    }
}

fn computed(f: &mut Formatter<'_>, smoke: &DeviceSmoke) -> fmt::Result {
    let (device, checks) = (&smoke.device, &smoke.checks);
    let with = |status| {
        checks
            .iter()
            .filter(move |check| check.status == status)
            .map(|c| format!("{} {}", c.name, c.dtype))
    };
    let passed = with(CheckStatus::Passed).count();
    if passed > 0 {
        let speeds = Vec::from_iter(
            smoke.matmuls.iter().map(|matmul| format!("{:.0} in {}", matmul.gflops, matmul.dtype)),
        );
        let memory = smoke
            .memory_peak_mib
            .map(|peak| format!("; {peak} MiB at the peak"))
            .unwrap_or_default();
        line(
            f,
            Mark::Ok,
            format_args!(
                "{device}: {passed} computations are right; GFLOP/s: {}{memory}",
                speeds.join(", ")
            ),
        )?;
    }
    let lacking = Vec::from_iter(with(CheckStatus::Unsupported));
    if lacking.is_empty() {
        Ok(())
    } else {
        line(f, Mark::Absent, format_args!("{device}: no {}", lacking.join(", ")))
    }
}

fn known(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("?".into(), ToString::to_string)
}

fn line(f: &mut Formatter<'_>, mark: Mark, text: impl Display) -> fmt::Result {
    let (label, colour) = match mark {
        Mark::Fail => ("FAIL", "1;31"),
        Mark::Warn => ("warn", "33"),
        Mark::Note => ("note", "36"),
        Mark::Ok => ("ok  ", "32"),
        Mark::Absent => ("-   ", "2"),
    };
    // An outside program's text must not steer the terminal.
    let text = text
        .to_string()
        .replace(|c: char| c.is_control() && c != '\n', "")
        .replace('\n', "\n      ");
    if f.alternate() {
        writeln!(f, "\x1b[{colour}m{label}\x1b[0m  {text}")
    } else {
        writeln!(f, "{label}  {text}")
    }
}
