//! Findings about GPUs and their drivers.

use std::path::Path;

use super::{Findings, Severity::*, assign, capabilities, variable};
use crate::{CheckStatus, CudaStatus, Report, version::version};

const REBOOT: &str =
    "sudo dmesg | grep -i -e xid -e nvrm\n# Then reboot; if it comes back, ask for another node.";
const REBUILD: &str = "# Build with the feature, for instance:\ncargo install --locked --path crates/rekindle-cli --features";
const MISMATCH_EXIT_CODE: i32 = 18;
const NO_DEVICES_EXIT_CODE: i32 = 6;

pub fn find(report: &Report, findings: &mut Findings) {
    nvidia_smi(report, findings);
    cuda(report, findings);
    dtypes(report, findings);
    metal(report, findings);
}

fn nvidia_smi(report: &Report, findings: &mut Findings) {
    let smi = &report.nvidia_smi;
    let (said, unreachable) = (smi.errors.join("; "), Vec::from_iter(smi.unreachable().cloned()));
    let is_mismatch =
        smi.returncode == Some(MISMATCH_EXIT_CODE) || said.contains("version mismatch");
    if is_mismatch || report.cuda.status == CudaStatus::DriverMismatch {
        let evidence =
            if is_mismatch { said } else { report.cuda.error.clone().unwrap_or_default() };
        let fix = "# The driver was upgraded while its old kernel module was loaded.\nsudo reboot";
        findings.add(Error, "driver-library-mismatch", evidence, fix);
    } else if smi.timed_out {
        findings.add(
            Error,
            "nvidia-smi-hung",
            said,
            format!("# If the node is only slow, raise --timeout. Otherwise:\n{REBOOT}"),
        );
    } else if !unreachable.is_empty() {
        findings.add(Error, "gpu-unreachable", unreachable.join("; "), REBOOT);
    } else if smi.available
        && smi.gpus.is_empty()
        && ![Some(0), Some(NO_DEVICES_EXIT_CODE)].contains(&smi.returncode)
    {
        let fix = "sudo modprobe nvidia\n# In a container, start it with `--gpus all`.";
        findings.add(Warning, "nvidia-smi-failed", format!("nvidia-smi lists no GPU: {said}"), fix);
    }
}

fn cuda(report: &Report, findings: &mut Findings) {
    let cuda = &report.cuda;
    let said = cuda.error.as_deref().unwrap_or("the driver counts no device");
    match cuda.status {
        CudaStatus::NoDriver => {
            let fix = "# In a container, start it with `--gpus all`. On Ubuntu:\nsudo ubuntu-drivers install --gpgpu && sudo reboot";
            findings.add(
                Warning,
                "driver-missing",
                format!("there are signs of an NVIDIA GPU, but: {said}"),
                fix,
            );
        }
        CudaStatus::StubLibrary => {
            let path = variable(report, "LD_LIBRARY_PATH").unwrap_or_default();
            let has_library = |entry: &&str| Path::new(entry).join("libcuda.so.1").exists();
            let entries: Vec<_> = path.split(':').filter(|entry| !entry.is_empty()).collect();
            // The loader takes the first that it finds.
            let fix = match entries.iter().copied().find(has_library) {
                Some(stub) => assign("LD_LIBRARY_PATH", &Vec::from_iter(entries.iter().copied().filter(|e| *e != stub)), ":"),
                None => "# Take the stub that this lists out of the loader's path:\nldconfig -p | grep libcuda".into(),
            };
            findings.add(
                Warning,
                "driver-stub",
                format!("libcuda is the toolkit's stub, which is only for linking: {said}"),
                fix,
            );
        }
        CudaStatus::Hidden => {
            let value = variable(report, "CUDA_VISIBLE_DEVICES").unwrap_or_default();
            let evidence =
                format!("CUDA_VISIBLE_DEVICES is {value:?}, which leaves no GPU visible");
            findings.add(Warning, "gpus-hidden", evidence, "unset CUDA_VISIBLE_DEVICES");
        }
        CudaStatus::NotBuilt => {
            let evidence =
                "there is a good GPU, but this program was built without the `cuda` feature";
            findings.add(Info, "built-without-cuda", evidence, format!("{REBUILD} cuda"));
        }
        CudaStatus::TimedOut => {
            let fix = format!(
                "# Without persistence mode a driver starts slowly; raise --timeout, or:\nsudo nvidia-smi -pm 1\n{REBOOT}"
            );
            findings.add(Error, "driver-hung", said, fix);
        }
        CudaStatus::Failed if cuda.devices.is_empty() => {
            let fix = format!(
                "sudo modprobe nvidia-uvm\n# With NVSwitch, nvidia-fabricmanager has to run; with MIG, an instance has to exist.\n{REBOOT}"
            );
            findings.add(Error, "driver-failed", said, fix);
        }
        _ => {}
    }
    for (device, error) in
        cuda.devices.iter().filter_map(|device| Some((device, device.error.as_ref()?)))
    {
        let evidence = format!("cuda:{}: {error}", device.index);
        if ["PTX", "NO_BINARY_FOR_GPU"].iter().any(|sign| error.contains(sign)) {
            let driver = cuda
                .driver_cuda_version
                .map_or("the driver's".into(), |version| version.to_string());
            let arch =
                device.compute_capability.map(|capability| capability.arch()).unwrap_or_default();
            let fix = format!(
                "# Build again with a CUDA toolkit no newer than {driver}, and:\nexport CUDA_COMPUTE_CAP={arch}"
            );
            findings.add(Error, "kernels-do-not-load", evidence, fix);
        } else {
            findings.add(
                Error,
                "device-failed",
                evidence,
                format!("nvidia-smi # Another process may hold it or its memory.\n{REBOOT}"),
            );
        }
    }
}

fn dtypes(report: &Report, findings: &mut Findings) {
    let oldest = capabilities(report).first().copied();
    if let Some(oldest) = oldest.filter(|oldest| *oldest < version(8, 0)) {
        let evidence =
            format!("a GPU has compute capability {oldest}, and candle's bf16 kernels need 8.0");
        return findings.add(
            Info,
            "bf16-unsupported",
            evidence,
            "# Train in f32 or f16 on this GPU.",
        );
    }
    let devices = report
        .smoke
        .iter()
        .flat_map(|smoke| &smoke.device_smoke)
        .filter(|d| d.device.starts_with("cuda"));
    if let Some(check) = devices
        .flat_map(|device| &device.checks)
        .find(|check| check.status == CheckStatus::Unsupported)
    {
        let evidence =
            format!("the GPU can do {}, but this build cannot: {}", check.dtype, check.detail);
        let fix = format!(
            "export CUDA_COMPUTE_CAP={}\n# Then build again.",
            oldest.map(|c| c.arch()).unwrap_or_default()
        );
        findings.add(Warning, "dtype-not-built", evidence, fix);
    }
}

fn metal(report: &Report, findings: &mut Findings) {
    let metal = &report.metal;
    if let Some(error) = &metal.error {
        findings.add(
            Warning,
            "metal-unavailable",
            error,
            "system_profiler SPDisplaysDataType # A virtual Mac may have no GPU.",
        );
    } else if !metal.built
        && (&*report.platform.system, &*report.platform.machine) == ("macos", "aarch64")
    {
        let evidence = "this Mac has a GPU, but this program was built without the `metal` feature";
        findings.add(Info, "built-without-metal", evidence, format!("{REBUILD} metal"));
    }
    if let Some(error) = &metal.compiler.error {
        let evidence = format!(
            "{error}; only shaders that are compiled ahead of time need it, and candle's are not"
        );
        findings.add(
            Info,
            "metal-compiler-missing",
            evidence,
            "xcodebuild -downloadComponent MetalToolchain",
        );
    }
}
