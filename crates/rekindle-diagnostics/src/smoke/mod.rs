mod checks;
mod reference;

use std::fs;

use rekindle_runtime::DeviceChoice;
use serde::{Deserialize, Serialize};

use crate::{
    Options, Report,
    backends::reason,
    collect::{conclude, gather},
    deadline::{Deadline, side_by_side},
    driver::Driver,
};

const MAX_MATRIX_SIZE: usize = 16_384;
const MAX_REPEATS: usize = 10_000;
/// In timeouts. The first run on a machine has the driver compile every kernel that it uses.
const GPU_ALLOWANCE: u32 = 12;

/// What the smoke test adds to a [`Report`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Smoke {
    /// Whether CUDA was required.
    pub require_cuda: bool,
    /// Whether Metal was.
    pub require_metal: bool,
    /// The device that `select_device` would give, unless `REKINDLE_DEVICE` names a bad one.
    pub selected_device: Option<SelectedDevice>,
    /// The `f32` product on that device.
    pub matmul_smoke: Option<MatmulSmoke>,
    /// Every device that was tested: each GPU that works or, with none, the CPU.
    pub device_smoke: Vec<DeviceSmoke>,
}

/// The device that a training program would take.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SelectedDevice {
    /// `cuda`, `metal` or `cpu`.
    pub accelerator: String,
    /// Its name, as `REKINDLE_DEVICE` takes it.
    pub device: String,
    /// The dtype of [`Smoke::matmul_smoke`].
    pub dtype: String,
    /// See [`DeviceSmoke::memory_in_use_mib`].
    pub memory_in_use_mib: Option<u64>,
    /// See [`DeviceSmoke::memory_peak_mib`].
    pub memory_peak_mib: Option<u64>,
}

/// A timed product of two seeded normal matrices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MatmulSmoke {
    /// Their dtype.
    pub dtype: String,
    /// Their side.
    pub matrix_size: usize,
    /// How many products were timed, after one to warm up.
    pub repeats: usize,
    /// The time that those took, each between two synchronisations.
    pub elapsed_seconds: f64,
    /// The speed that comes to.
    pub gflops: f64,
    /// The mean of the product's entries, if it is finite.
    pub mean_checksum: Option<f64>,
    /// Whether all of them are finite.
    pub finite: bool,
}

/// The tests on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceSmoke {
    /// Its name, as `REKINDLE_DEVICE` takes it.
    pub device: String,
    /// Each test.
    pub checks: Vec<Check>,
    /// The product in each dtype that the device has.
    pub matmuls: Vec<MatmulSmoke>,
    /// At the end: on CUDA the whole device's memory in use, and on Linux's CPU this process's.
    pub memory_in_use_mib: Option<u64>,
    /// The most that was seen in use.
    pub memory_peak_mib: Option<u64>,
}

/// One computation, compared with the same in `f64` on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Check {
    /// `matmul`, `kernel`, `backward`, `gram_sum` or `attention`; `device` if none could be run.
    pub name: String,
    /// The dtype that it ran in.
    pub dtype: String,
    /// How it ended.
    pub status: CheckStatus,
    /// The largest error, or what went wrong.
    pub detail: String,
}

/// How a [`Check`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckStatus {
    /// The values are right.
    Passed,
    /// They are wrong, or the device gave an error.
    Failed,
    /// The device or this build lacks that 16-bit dtype.
    Unsupported,
}

/// A smoke test that did not pass. It holds the whole report.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the device smoke test failed: {}", .0.failures.join("; "))]
pub struct DeviceSmokeError(Box<Report>);

impl DeviceSmokeError {
    /// All that was gathered, with the failures.
    pub fn report(&self) -> &Report {
        &self.0
    }

    /// The same, owned.
    pub fn into_report(self) -> Report {
        *self.0
    }
}

impl From<DeviceSmokeError> for candle_core::Error {
    fn from(error: DeviceSmokeError) -> Self {
        Self::wrap(error)
    }
}

/// Describes the machine, and then checks that each device computes the right numbers.
///
/// If `REKINDLE_DEVICE` names a device, only that one is tested.
///
/// # Errors
///
/// If the report has any failure, or the matrix size or the number of repeats is out of range.
pub fn run_device_smoke_test(options: &Options) -> Result<Report, DeviceSmokeError> {
    run(options, Ok)
}

fn run(options: &Options, tamper: checks::Tamper) -> Result<Report, DeviceSmokeError> {
    let mut report = gather(options);
    let (require_cuda, require_metal) = (options.require_cuda, options.require_metal);
    let mut smoke = Smoke { require_cuda, require_metal, ..Smoke::default() };
    match choose(&report, options) {
        Ok(choices) => {
            smoke.device_smoke = side_by_side(choices, |choice| test(choice, options, tamper))
        }
        Err(problem) => report.failures.push(problem),
    }
    for DeviceSmoke { device, checks, .. } in &smoke.device_smoke {
        let failed = checks.iter().filter(|check| check.status == CheckStatus::Failed);
        report
            .failures
            .extend(failed.map(|c| format!("{device}: {} in {}: {}", c.name, c.dtype, c.detail)));
    }
    if let Some(first) = smoke.device_smoke.first() {
        let accelerator = first.device.split(':').next().unwrap_or_default();
        for (required, name, is_there) in [
            (require_cuda, "cuda", report.cuda.available),
            (require_metal, "metal", report.metal.available),
        ] {
            if required && is_there && accelerator != name {
                report.failures.push(format!(
                    "{name} is required, but REKINDLE_DEVICE selects {}",
                    first.device
                ));
            }
        }
        smoke.matmul_smoke = first.matmuls.iter().find(|matmul| matmul.dtype == "f32").cloned();
        smoke.selected_device = Some(SelectedDevice {
            accelerator: accelerator.into(),
            device: first.device.clone(),
            dtype: "f32".into(),
            memory_in_use_mib: first.memory_in_use_mib,
            memory_peak_mib: first.memory_peak_mib,
        });
    }
    let report = conclude(Report { smoke: Some(smoke), ..report }, options);
    if report.ok { Ok(report) } else { Err(DeviceSmokeError(report.into())) }
}

/// The devices to test, the selected one first. One that has hung is not touched again.
fn choose(report: &Report, options: &Options) -> Result<Vec<DeviceChoice>, String> {
    for (name, value, most) in [
        ("matrix_size", options.matrix_size, MAX_MATRIX_SIZE),
        ("repeats", options.repeats, MAX_REPEATS),
    ] {
        if !(1..=most).contains(&value) {
            return Err(format!("`{name}` is {value}, and must be from 1 to {most}"));
        }
    }
    let working =
        report.cuda.devices.iter().filter(|device| report.cuda.built && device.error.is_none());
    let mut working: Vec<_> =
        working.map(|device| DeviceChoice::Cuda(device.index as usize)).collect();
    working.extend(report.metal.available.then_some(DeviceChoice::Metal(0)));
    Ok(match DeviceChoice::from_env().map_err(|error| error.to_string())? {
        DeviceChoice::Auto if working.is_empty() => vec![DeviceChoice::Cpu],
        DeviceChoice::Auto => working,
        named => vec![named],
    })
}

fn test(choice: DeviceChoice, options: &Options, tamper: checks::Tamper) -> DeviceSmoke {
    let (size, repeats) = (options.matrix_size, options.repeats);
    let work = move || {
        let device = choice.open().map_err(reason)?.device;
        Ok(checks::run_all(&device, size, repeats, tamper, &|| memory_in_use(choice)))
    };
    // The CPU does not hang, though a large matrix may keep it busy for long.
    let allowance = options.timeout.saturating_mul(if choice == DeviceChoice::Cpu {
        u32::MAX
    } else {
        GPU_ALLOWANCE
    });
    let outcome = Deadline::after(allowance)
        .call(work)
        .answer()
        .unwrap_or_else(|silence| Err(format!("it {silence}")));
    let failed = |detail| {
        let check = Check {
            name: "device".into(),
            dtype: "f32".into(),
            status: CheckStatus::Failed,
            detail,
        };
        DeviceSmoke { checks: vec![check], ..DeviceSmoke::default() }
    };
    DeviceSmoke { device: choice.to_string(), ..outcome.unwrap_or_else(failed) }
}

/// In MiB. candle keeps no statistics of its own.
fn memory_in_use(choice: DeviceChoice) -> Option<u64> {
    match choice {
        DeviceChoice::Cuda(index) => {
            let (free, visible) = Driver::load().ok()?.memory(index.try_into().ok()?).ok()?;
            Some(visible.saturating_sub(free) >> 20)
        }
        DeviceChoice::Cpu => {
            let status = fs::read_to_string("/proc/self/status").ok()?;
            let resident = status
                .lines()
                .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next())?;
            resident.parse().ok().map(|kib: u64| kib >> 10)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use candle_core::{DType, Tensor};

    use super::*;

    fn failed_checks(tamper: checks::Tamper) -> Vec<String> {
        let report = run(&Options::new().matrix_size(96), tamper)
            .unwrap_or_else(DeviceSmokeError::into_report);
        let checks = &report.smoke.as_ref().unwrap().device_smoke[0].checks;
        let failed = checks
            .iter()
            .filter(|check| check.status == CheckStatus::Failed && check.dtype == "f32");
        let failed: Vec<_> =
            failed.map(|check| format!("{}: {}", check.name, check.detail)).collect();
        assert!(failed.is_empty() || !report.ok);
        failed
    }

    /// Adds `error` to the last entry.
    fn spoil(result: &Tensor, error: f32) -> candle_core::Result<Tensor> {
        let mut values = result.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        values.last_mut().into_iter().for_each(|last| *last += error);
        Tensor::from_vec(values, result.shape(), result.device())?.to_dtype(result.dtype())
    }

    #[test]
    fn a_sound_device_passes() {
        assert_eq!(failed_checks(Ok), [""; 0]);
    }

    #[test]
    fn finite_but_wrong_numbers_fail_every_check() {
        assert_eq!(failed_checks(|result| result * 1.002).len(), 5);
        assert_eq!(failed_checks(|result| spoil(&result, 0.1)).len(), 5);
        assert_eq!(failed_checks(|result| spoil(&result, f32::NAN)).len(), 5);
    }

    #[test]
    fn a_repeat_that_differs_by_less_than_any_tolerance_fails() {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let failed = failed_checks(|result| {
            spoil(&result, if CALLS.fetch_add(1, Ordering::SeqCst) == 2 { 1e-5 } else { 0. })
        });
        assert_eq!(failed, ["matmul: repeat 2 differs from the first product"]);
    }

    #[test]
    fn zero_is_refused_with_what_was_gathered() {
        for options in [Options::new().matrix_size(0), Options::new().repeats(0)] {
            let error = run_device_smoke_test(&options).unwrap_err();
            assert!(error.to_string().contains("is 0, and must be from 1"));
            assert_eq!(error.report().platform.system, std::env::consts::OS);
        }
    }
}
