//! What the drivers say, and whether candle can use them.

use std::{env, fs};

use candle_core::utils;
use rekindle_runtime::DeviceChoice;
use serde::{Deserialize, Serialize};
use subprocess::Exec;

use crate::{
    NvidiaSmi, Version,
    deadline::{Deadline, Silence, side_by_side},
    driver::{self, Driver},
};

/// What the CUDA driver says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cuda {
    /// Whether this program was built with the `cuda` feature.
    pub built: bool,
    /// Whether candle has run a kernel on a device.
    pub available: bool,
    /// What stands in the way, if anything does.
    pub status: CudaStatus,
    /// The driver's own words for that.
    pub error: Option<String>,
    /// The newest CUDA release that the driver can run.
    pub driver_cuda_version: Option<Version>,
    /// How many devices are visible.
    pub device_count: u32,
    /// Those devices.
    pub devices: Vec<CudaDevice>,
}

/// How far CUDA gets on this machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CudaStatus {
    /// candle has run a kernel.
    Ready,
    /// There is a good GPU, but this program was built without the `cuda` feature.
    NotBuilt,
    /// There is no NVIDIA GPU.
    #[default]
    NoGpu,
    /// There are signs of a GPU, but no driver library.
    NoDriver,
    /// The library is the toolkit's stub, which is only for linking.
    StubLibrary,
    /// `CUDA_VISIBLE_DEVICES` hides every GPU.
    Hidden,
    /// The library and the kernel module are of different versions.
    DriverMismatch,
    /// The driver did not answer by the deadline.
    TimedOut,
    /// The driver failed to start, or no device works.
    Failed,
}

/// One visible CUDA device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CudaDevice {
    /// Its index among the visible devices, as in `cuda:N`.
    pub index: u32,
    /// The product's name.
    pub name: Option<String>,
    /// Its compute capability.
    pub compute_capability: Option<Version>,
    /// Its memory.
    pub memory_total_mib: Option<u64>,
    /// How much of that is free.
    pub memory_free_mib: Option<u64>,
    /// How much of it a program can see.
    pub memory_visible_mib: Option<u64>,
    /// What failed: a call to the driver, or candle's first kernel.
    pub error: Option<String>,
}

/// Whether candle can use Metal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metal {
    /// Whether this program was built with the `metal` feature.
    pub built: bool,
    /// Whether candle has run a kernel on the first device.
    pub available: bool,
    /// Why not, if it was built for that.
    pub error: Option<String>,
    /// Xcode's shader compiler. candle itself does not need it.
    pub compiler: MetalCompiler,
}

/// What `xcrun --find metal` says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MetalCompiler {
    /// Whether it was found.
    pub available: bool,
    /// Where.
    pub path: Option<String>,
    /// Why not, on a machine that has `xcrun`.
    pub error: Option<String>,
}

/// Intel's GPUs, which candle cannot use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Xpu {
    /// Whether candle can use one.
    pub available: bool,
    /// Why not.
    pub reason: String,
}

impl Cuda {
    pub(crate) fn ask(deadline: Deadline) -> Self {
        let mut cuda = Self { built: utils::cuda_is_available(), ..Self::default() };
        let start = || Driver::load().map(|driver| (driver, driver.cuda_version(), driver.start()));
        let (status, error) = match deadline.call(start).answer() {
            Err(silence @ Silence::TimedOut(_)) => {
                (CudaStatus::TimedOut, Some(format!("the driver {silence}")))
            }
            Err(silence) => (CudaStatus::Failed, Some(format!("the driver {silence}"))),
            Ok(Err(unloadable)) => (CudaStatus::NoDriver, Some(unloadable)),
            Ok(Ok((driver, version, started))) => {
                cuda.driver_cuda_version = version;
                match started {
                    Ok(count) => cuda.ask_devices(driver, count, deadline),
                    Err(failure) => (status_of(failure.code), Some(failure.to_string())),
                }
            }
        };
        Self { available: status == CudaStatus::Ready, status, error, ..cuda }
    }

    fn ask_devices(
        &mut self,
        driver: Driver,
        count: u32,
        deadline: Deadline,
    ) -> (CudaStatus, Option<String>) {
        self.device_count = count;
        self.devices = side_by_side(0..count, |index| {
            let silent = |silence| CudaDevice {
                index,
                error: Some(format!("it {silence}")),
                ..CudaDevice::default()
            };
            deadline.call(move || CudaDevice::ask(driver, index)).answer().unwrap_or_else(silent)
        });
        match self.devices.first() {
            None => (CudaStatus::NoGpu, None),
            Some(first) if self.devices.iter().all(|d| d.error.is_some()) => {
                (CudaStatus::Failed, first.error.clone())
            }
            Some(_) if self.built => (CudaStatus::Ready, None),
            Some(_) => (CudaStatus::NotBuilt, None),
        }
    }

    /// The driver alone cannot tell "no GPU" from a GPU that it does not see.
    pub(crate) fn weigh(&mut self, nvidia_smi: &NvidiaSmi) {
        let is_listed = !nvidia_smi.gpus.is_empty();
        let is_filtered = env::var_os("CUDA_VISIBLE_DEVICES").is_some();
        self.status = match self.status {
            CudaStatus::NoDriver if !nvidia_smi.available && !has_nvidia_card() => {
                CudaStatus::NoGpu
            }
            CudaStatus::NoGpu if is_filtered && (is_listed || !nvidia_smi.available) => {
                CudaStatus::Hidden
            }
            CudaStatus::NoGpu if is_listed => CudaStatus::Failed,
            status => status,
        };
    }
}

fn status_of(code: Option<i32>) -> CudaStatus {
    match code {
        Some(driver::STUB_LIBRARY) => CudaStatus::StubLibrary,
        Some(driver::NO_DEVICE | driver::INVALID_DEVICE) => CudaStatus::NoGpu,
        Some(driver::DRIVER_MISMATCH) => CudaStatus::DriverMismatch,
        _ => CudaStatus::Failed,
    }
}

/// Whether the PCI bus has a display controller of NVIDIA's. Only Linux tells.
fn has_nvidia_card() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let has = |file, start| {
            fs::read_to_string(device.path().join(file)).is_ok_and(|id| id.starts_with(start))
        };
        has("vendor", "0x10de") && has("class", "0x03")
    })
}

impl CudaDevice {
    fn ask(driver: Driver, index: u32) -> Self {
        let mut device = Self { index, ..Self::default() };
        let mut ask = || {
            let (name, capability, total) =
                driver.describe(index).map_err(|failure| failure.to_string())?;
            (device.name, device.compute_capability, device.memory_total_mib) =
                (Some(name), Some(capability), Some(total >> 20));
            // While candle holds the device open, asking for its memory needs no second context.
            let opened =
                utils::cuda_is_available().then(|| DeviceChoice::Cuda(index as usize).open());
            let (free, visible) = driver.memory(index).map_err(|failure| failure.to_string())?;
            (device.memory_free_mib, device.memory_visible_mib) =
                (Some(free >> 20), Some(visible >> 20));
            opened.transpose().map(drop).map_err(reason)
        };
        let error = ask().err();
        Self { error, ..device }
    }
}

/// Why a device did not open, without the advice about `REKINDLE_DEVICE`.
pub(crate) fn reason(error: rekindle_runtime::Error) -> String {
    match error {
        rekindle_runtime::Error::DeviceUnavailable { reason, .. } => reason,
        error => error.to_string(),
    }
}

impl Metal {
    pub(crate) fn ask(deadline: Deadline) -> Self {
        let built = utils::metal_is_available();
        let opening = built
            .then(|| deadline.call(|| DeviceChoice::Metal(0).open().map(drop).map_err(reason)));
        let found = which::which("xcrun")
            .ok()
            .map(|xcrun| deadline.succeed(Exec::cmd(xcrun).args(["--find", "metal"])));
        let compiler = match found {
            Some(Ok(output)) => {
                MetalCompiler { available: true, path: Some(output.stdout), error: None }
            }
            Some(Err(silence)) => MetalCompiler {
                error: Some(format!("xcrun {silence}")),
                ..MetalCompiler::default()
            },
            None => MetalCompiler::default(),
        };
        let error = opening.and_then(|opening| {
            opening.answer().unwrap_or_else(|s| Err(format!("the device {s}"))).err()
        });
        Self { built, available: built && error.is_none(), error, compiler }
    }
}

impl Xpu {
    pub(crate) fn ask() -> Self {
        Self { available: false, reason: "candle has no XPU backend".into() }
    }
}
