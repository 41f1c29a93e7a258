//! Finds the driver, and what it has beyond the oldest one.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CUcontext, CUevent, CUresult, CUstream};
use cudarc::driver::{CudaContext, DriverError, result};

use super::context::keeping_green;
use crate::Error;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// CUDA 12.1 brought PTX 8.1, the newest that kernels use on any GPU that such a driver knows.
const OLDEST_DRIVER: i32 = 12010;

/// From CUDA 12.3 a graph can hold a dependent launch.
const DEPENDENT_IN_GRAPHS: i32 = 12030;

/// The loaded driver. Its functions for green contexts date from CUDA 12.4, which cudarc may not be built for.
pub(super) struct Driver {
    _library: libloading::Library,
    version: i32,
    /// `cuStreamGetGreenCtx`
    pub stream_green_context: Option<unsafe extern "C" fn(CUstream, *mut *mut c_void) -> u32>,
    /// `cuCtxGetDevResource`
    pub context_resource: Option<unsafe extern "C" fn(CUcontext, *mut Resource, u32) -> u32>,
    /// `cuEventElapsedTime`. Built for CUDA 12.8 or later, cudarc calls a newer one, and panics if the driver lacks it.
    pub elapsed_time: Option<unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult>,
}

impl Driver {
    pub fn captures_dependent_launches(&self) -> bool {
        self.version >= DEPENDENT_IN_GRAPHS
    }
}

/// `CUdevResource`, as it is for multiprocessors.
#[derive(Default)]
#[repr(C)]
pub(super) struct Resource {
    _header: [u64; 12],
    pub multiprocessors: u32,
    _rest: [u32; 11],
}

impl Resource {
    /// `CU_DEV_RESOURCE_TYPE_SM`
    pub const MULTIPROCESSORS: u32 = 1;
}

/// The primary context of GPU `ordinal`. Where `CudaContext::new` would panic for want of a driver, this is an error.
///
/// The context becomes current on this thread, unless one of its green contexts is.
pub fn open(ordinal: usize) -> Result<Arc<CudaContext>, Error> {
    driver()?;
    let count = match CudaContext::device_count() {
        Ok(count) => count as usize,
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        Err(DriverError(status)) => return Err(Error::NoDriver { reason: failure_to_start(status as u32) }),
    };
    if ordinal >= count {
        return Err(Error::NoGpu { ordinal, count });
    }
    keeping_green(result::device::get(ordinal as i32)?, || Ok(CudaContext::new(ordinal)?))
}

/// cudarc panics on a missing library or symbol, so the version is asked for without it.
pub(super) fn driver() -> Result<&'static Driver, Error> {
    static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
    match DRIVER.get_or_init(load_driver) {
        Err(reason) => Err(Error::NoDriver { reason: reason.clone() }),
        &Ok(Driver { version, .. }) if version < OLDEST_DRIVER => Err(Error::OldDriver { version }),
        Ok(driver) => Ok(driver),
    }
}

/// Why a library that was found is of no use. The status is a number, since only a working driver can name it.
fn failure_to_start(status: u32) -> String {
    const STUB: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;
    const MISMATCH: u32 = CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH as u32;
    match status {
        STUB => "the library path leads to the CUDA toolkit's stub".to_owned(),
        MISMATCH => "its library and its kernel module differ in version, as after an update with no reboot".to_owned(),
        _ => format!("it failed to start, with CUDA error {status}"),
    }
}

fn load_driver() -> Result<Driver, String> {
    let explain = |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
    let mut version = 0;
    // SAFETY: the driver is made to be loaded at run time, and these are the documented signatures.
    unsafe {
        let library = libloading::Library::new(LIBRARY).map_err(explain)?;
        let get_version =
            library.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDriverGetVersion").map_err(explain)?;
        match get_version(&mut version) {
            0 => Ok(Driver {
                version,
                stream_green_context: library.get("cuStreamGetGreenCtx").ok().map(|function| *function),
                context_resource: library.get("cuCtxGetDevResource").ok().map(|function| *function),
                elapsed_time: library.get("cuEventElapsedTime").ok().map(|function| *function),
                _library: library,
            }),
            status => Err(failure_to_start(status)),
        }
    }
}
