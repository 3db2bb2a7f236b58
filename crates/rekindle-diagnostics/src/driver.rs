//! The CUDA driver, loaded as the program runs. A program that is linked against it dies before
//! `main` without one, and could diagnose nothing.
#![expect(unsafe_code, reason = "the driver is a C library")]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    fmt, ptr,
    sync::OnceLock,
};

use libloading::Library;

use crate::{Version, version::version};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

pub const STUB_LIBRARY: c_int = 34;
pub const NO_DEVICE: c_int = 100;
pub const INVALID_DEVICE: c_int = 101;
pub const DRIVER_MISMATCH: c_int = 803;

#[derive(Clone, Copy)]
pub struct Driver(&'static Library);

pub struct Failure {
    pub code: Option<c_int>,
    message: String,
}

type Context = *mut c_void;

/// Calls a function of `cuda.h` that returns a `CUresult`.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: each use gives the signature that `cuda.h` has, and pointers to live values
        // that are as large as the function is told.
        let code = unsafe {
            let function = $driver.0.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name));
            function.map(|function| function($($argument),*))
        };
        $driver.check(stringify!($name), code.ok())
    }};
}

impl Driver {
    pub fn load() -> Result<Self, String> {
        // Never unloaded: the driver starts threads, and a call may have been left hanging.
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        // SAFETY: loading runs the library's initialisers, as starting any CUDA program does.
        let load = || unsafe { Library::new(LIBRARY) };
        let explain = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        LOADED.get_or_init(|| load().map_err(explain)).as_ref().map(Self).map_err(Clone::clone)
    }

    /// The newest CUDA release that it can run.
    pub fn cuda_version(self) -> Option<Version> {
        let mut code = 0;
        call!(self, cuDriverGetVersion(&mut code => *mut c_int)).ok()?;
        let code = u32::try_from(code).ok().filter(|code| *code > 0)?;
        Some(version(code / 1000, code % 1000 / 10))
    }

    /// Starts the driver, and counts the visible devices.
    pub fn start(self) -> Result<u32, Failure> {
        let mut count = 0;
        call!(self, cuInit(0 => c_uint))?;
        call!(self, cuDeviceGetCount(&mut count => *mut c_int))?;
        Ok(count.unsigned_abs())
    }

    /// A device's name, compute capability and bytes of memory.
    pub fn describe(self, index: u32) -> Result<(String, Version, u64), Failure> {
        let (device, mut name, mut memory) = (self.device(index)?, [0_u8; 256], 0);
        call!(self, cuDeviceGetName(name.as_mut_ptr().cast() => *mut c_char, 255 => c_int, device => c_int))?;
        call!(self, cuDeviceTotalMem_v2(&mut memory => *mut usize, device => c_int))?;
        let attribute = |attribute| {
            let mut value: c_int = 0;
            call!(self, cuDeviceGetAttribute(&mut value => *mut c_int, attribute => c_int, device => c_int))?;
            Ok(value.unsigned_abs())
        };
        let (major, minor) = (75, 76);
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        Ok((name.into(), version(attribute(major)?, attribute(minor)?), memory as u64))
    }

    /// The free bytes of a device, and those that a program can see in all.
    pub fn memory(self, index: u32) -> Result<(u64, u64), Failure> {
        let (device, mut context, mut free, mut visible) =
            (self.device(index)?, ptr::null_mut(), 0, 0);
        call!(self, cuDevicePrimaryCtxRetain(&mut context => *mut Context, device => c_int))?;
        let asked = call!(self, cuCtxPushCurrent_v2(context => Context)).and_then(|()| {
            let asked =
                call!(self, cuMemGetInfo_v2(&mut free => *mut usize, &mut visible => *mut usize));
            asked.and(call!(self, cuCtxPopCurrent_v2(&mut context => *mut Context)))
        });
        asked.and(call!(self, cuDevicePrimaryCtxRelease_v2(device => c_int)))?;
        Ok((free as u64, visible as u64))
    }

    fn device(self, index: u32) -> Result<c_int, Failure> {
        let mut device = 0;
        call!(self, cuDeviceGet(&mut device => *mut c_int, index.cast_signed() => c_int))
            .map(|()| device)
    }

    fn check(self, function: &str, code: Option<c_int>) -> Result<(), Failure> {
        let message = match code {
            Some(0) => return Ok(()),
            Some(code) => {
                format!("{function} returned {code}{}", self.error_name(code).unwrap_or_default())
            }
            None => format!("{LIBRARY} has no {function}"),
        };
        Err(Failure { code, message })
    }

    fn error_name(self, code: c_int) -> Option<String> {
        let mut name = ptr::null();
        // SAFETY: the signature is that of `cuda.h`, and the name is null or a static C string.
        unsafe {
            let function = self
                .0
                .get::<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>("cuGetErrorName");
            function.ok()?(code, &mut name);
            (!name.is_null()).then(|| format!(" ({})", CStr::from_ptr(name).to_string_lossy()))
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
