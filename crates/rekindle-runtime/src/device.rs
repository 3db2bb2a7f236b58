use std::{env, fmt, panic, str::FromStr};

use candle_core::{DType, Device, Tensor, utils};

use crate::{Error, Rank, Result, warn};

/// Opens the device that `REKINDLE_DEVICE` names, or else the best one that works: CUDA, then
/// Metal, then the CPU. Under a launcher, the CUDA device is the [local rank](Rank::local)'s, unless
/// the name has an index. Ranks take the GPUs that `CUDA_VISIBLE_DEVICES` lists in turn.
///
/// Each device that is passed over is logged with the reason; [`DeviceChoice::open`] returns
/// those reasons. candle has no XPU backend, so Intel GPUs are never chosen.
///
/// # Errors
///
/// If `REKINDLE_DEVICE` is not a device name, or names one that does not work. A device asked for
/// by name never falls back to another, and in a build for GPUs neither does one rank of several.
pub fn select_device() -> Result<Device> {
    Ok(DeviceChoice::from_env()?.open()?.device)
}

/// Which device to open. Parses from `auto`, `cpu`, `cuda`, `cuda:N`, `metal` and `metal:N`.
///
/// # Example
///
/// ```
/// use rekindle_runtime::DeviceChoice;
///
/// let choice: DeviceChoice = "cuda:1".parse()?;
/// assert_eq!(choice, DeviceChoice::Cuda(1));
/// assert_eq!(choice.to_string(), "cuda:1");
/// # Ok::<(), rekindle_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first of CUDA, Metal and the CPU that works.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The visible CUDA device with this index.
    Cuda(usize),
    /// The Metal device with this index.
    Metal(usize),
}

/// An open device, and the reasons that better ones were not taken.
///
/// # Example
///
/// ```
/// use rekindle_runtime::DeviceChoice;
///
/// let selection = DeviceChoice::Auto.open()?;
/// assert_ne!(selection.name, DeviceChoice::Auto);
/// for skipped in &selection.passed_over {
///     println!("not using {}: {}", skipped.name, skipped.reason);
/// }
/// # Ok::<(), rekindle_runtime::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceSelection {
    /// The device, which has run a kernel.
    pub device: Device,
    /// Its name; never [`DeviceChoice::Auto`].
    pub name: DeviceChoice,
    /// The devices that were tried first.
    pub passed_over: Vec<PassedOver>,
}

/// A device that was tried and not taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PassedOver {
    /// The device.
    pub name: DeviceChoice,
    /// What stood in the way.
    pub reason: String,
}

impl DeviceChoice {
    /// Reads `REKINDLE_DEVICE`. Unset or empty means [`Auto`](Self::Auto), and `cuda` alone means
    /// the local rank's GPU.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownDevice`] if the variable is not a device name, and [`Error::BadRank`] if it
    /// is `cuda` and the launcher's variables are invalid.
    pub fn from_env() -> Result<Self> {
        let name = variable("REKINDLE_DEVICE");
        match name.parse()? {
            Self::Cuda(_) if !name.contains(':') => Self::own_gpu(),
            choice => Ok(choice),
        }
    }

    /// Opens the device and runs a kernel on it.
    ///
    /// # Errors
    ///
    /// If the choice names a device that does not work, or the [rank](Rank::from_env) is unclear.
    pub fn open(self) -> Result<DeviceSelection> {
        if self == Self::Auto {
            return Self::open_best();
        }
        match self.try_open() {
            Ok(device) => Ok(DeviceSelection { device, name: self, passed_over: Vec::new() }),
            Err(reason) => Err(Error::DeviceUnavailable { device: self, reason }),
        }
    }

    fn open_best() -> Result<DeviceSelection> {
        let has_peers = Rank::from_env()?.world_size() > 1;
        let mut passed_over = Vec::new();
        for name in [Self::own_gpu()?, Self::Metal(0)] {
            let reason = match name.try_open() {
                Ok(device) => return Ok(DeviceSelection { device, name, passed_over }),
                Err(reason) => reason,
            };
            // One rank on the CPU would hold back all the others, and drift from their bits.
            if has_peers && name.missing_feature().is_none() {
                return Err(Error::NoOwnGpu { device: name, reason });
            }
            // A build for a GPU that ends up on the CPU is rarely what anyone wanted.
            if name.missing_feature().is_none() {
                warn(format_args!("passed over {name}: {reason}"));
            } else {
                tracing::info!("passed over {name}: {reason}");
            }
            passed_over.push(PassedOver { name, reason });
        }
        Ok(DeviceSelection { device: Device::Cpu, name: Self::Cpu, passed_over })
    }

    /// The CUDA device of this process's local rank.
    fn own_gpu() -> Result<Self> {
        let rank = Rank::from_env()?;
        let visible = variable("CUDA_VISIBLE_DEVICES");
        Ok(Self::Cuda(gpu_index(rank, &visible)))
    }

    /// The Cargo feature that this device needs and this build lacks.
    fn missing_feature(self) -> Option<&'static str> {
        match self {
            Self::Cuda(_) if !utils::cuda_is_available() => Some("cuda"),
            Self::Metal(_) if !utils::metal_is_available() => Some("metal"),
            _ => None,
        }
    }

    fn try_open(self) -> Result<Device, String> {
        if let Some(feature) = self.missing_feature() {
            return Err(format!("this program was built without `--features {feature}`"));
        }
        let open = || -> candle_core::Result<Device> {
            let device = match self {
                Self::Auto | Self::Cpu => return Ok(Device::Cpu),
                Self::Cuda(index) => Device::new_cuda(index)?,
                Self::Metal(index) => Device::new_metal(index)?,
            };
            // A driver older than the toolkit opens the device and fails only at the first kernel.
            Tensor::ones(1, DType::F32, &device)?.affine(2., 1.)?.to_vec1::<f32>()?;
            Ok(device)
        };
        // candle panics on a Metal index that does not exist, and cudarc on a missing symbol.
        match panic::catch_unwind(open) {
            Ok(opened) => opened.map_err(without_backtrace),
            Err(_) => Err("there is no such device, or its driver is incomplete".to_owned()),
        }
    }
}

/// An environment variable, which is empty if it is not set.
fn variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into()
}

/// A scheduler that binds GPUs to each task numbers them from 0 for each.
fn gpu_index(rank: Rank, visible: &str) -> usize {
    if visible.is_empty() {
        return rank.local();
    }
    let gpu_count = visible.split(',').count();
    rank.local() % gpu_count
}

fn without_backtrace(error: candle_core::Error) -> String {
    match error {
        candle_core::Error::WithBacktrace { inner, .. } => inner.to_string(),
        error => error.to_string(),
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = || Error::UnknownDevice { found: name.to_owned() };
        let index = |digits: &str| digits.parse().map_err(|_| unknown());
        let name = name.trim().to_ascii_lowercase();
        match name.split_once(':') {
            Some(("cuda", digits)) => index(digits).map(Self::Cuda),
            Some(("metal", digits)) => index(digits).map(Self::Metal),
            Some(_) => Err(unknown()),
            None => match name.as_str() {
                "" | "auto" => Ok(Self::Auto),
                "cpu" => Ok(Self::Cpu),
                "cuda" => Ok(Self::Cuda(0)),
                "metal" => Ok(Self::Metal(0)),
                _ => Err(unknown()),
            },
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Metal(index) => write!(f, "metal:{index}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_as_people_type_them() {
        for (name, choice) in [
            ("", DeviceChoice::Auto),
            ("cpu", DeviceChoice::Cpu),
            (" CUDA\r\n", DeviceChoice::Cuda(0)),
            ("cuda:1", DeviceChoice::Cuda(1)),
            ("metal", DeviceChoice::Metal(0)),
        ] {
            assert_eq!(name.parse::<DeviceChoice>().unwrap(), choice);
            assert_eq!(choice.to_string().parse::<DeviceChoice>().unwrap(), choice);
        }
        for name in ["gpu", "xpu", "cuda:", "cuda:-1", "cuda:0,1", "cpu:0"] {
            let message = name.parse::<DeviceChoice>().unwrap_err().to_string();
            assert!(message.contains(name) && message.contains("cuda:N"), "{message}");
        }
    }

    #[test]
    fn a_rank_takes_its_own_gpu_among_those_that_it_sees() {
        let rank = Rank::new(2, 4).unwrap();
        assert_eq!(
            ["", "0,1,2,3", "6", "4,5"].map(|visible| gpu_index(rank, visible)),
            [2, 2, 0, 0]
        );
    }

    #[test]
    fn a_named_device_never_falls_back() {
        for choice in [DeviceChoice::Cuda(999), DeviceChoice::Metal(999)] {
            assert!(matches!(choice.open(), Err(Error::DeviceUnavailable { .. })));
        }
    }

    #[test]
    #[cfg(not(any(feature = "cuda", feature = "metal")))]
    fn auto_says_why_it_passed_each_device_over() {
        let selection = DeviceChoice::Auto.open().unwrap();
        assert!(selection.device.is_cpu());
        let [cuda, metal] = &selection.passed_over[..] else { panic!("{selection:?}") };
        assert!(cuda.reason.contains("--features cuda"));
        assert!(metal.reason.contains("--features metal"));
    }
}
