//! Finds the driver and asks it about the GPU.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError};
use mvn_codegen::Gpu;

use crate::Error;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// CUDA 12.1 brought PTX 8.1, the newest that kernels use on any GPU that such a driver knows.
const OLDEST_DRIVER: i32 = 12010;

/// The primary context of GPU `ordinal`. Where `CudaContext::new` would panic for want of a driver, this is an error.
pub fn open(ordinal: usize) -> Result<Arc<CudaContext>, Error> {
    check_driver()?;
    let count = match CudaContext::device_count() {
        Ok(count) => count as usize,
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        Err(DriverError(status)) => return Err(Error::NoDriver { reason: failure_to_start(status as u32) }),
    };
    if ordinal >= count {
        return Err(Error::NoGpu { ordinal, count });
    }
    Ok(CudaContext::new(ordinal)?)
}

/// What the planner knows of a context's GPU.
pub fn describe(context: &CudaContext) -> Result<Gpu, Error> {
    check_driver()?;
    let (major, minor) = context.compute_capability()?;
    let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let shared_bytes = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    Ok(Gpu::new((major * 10 + minor) as u32, multiprocessors as u32, shared_bytes as u32))
}

/// cudarc panics on a missing library or symbol, so the version is asked for without it.
fn check_driver() -> Result<(), Error> {
    static DRIVER: OnceLock<Result<(libloading::Library, i32), String>> = OnceLock::new();
    match DRIVER.get_or_init(load_driver) {
        Err(reason) => Err(Error::NoDriver { reason: reason.clone() }),
        &Ok((_, version)) if version < OLDEST_DRIVER => Err(Error::OldDriver { version }),
        Ok(_) => Ok(()),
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

fn load_driver() -> Result<(libloading::Library, i32), String> {
    let explain = |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
    let mut version = 0;
    // SAFETY: the driver is made to be loaded at run time, and this is `cuDriverGetVersion`'s documented signature.
    unsafe {
        let library = libloading::Library::new(LIBRARY).map_err(explain)?;
        let get_version =
            library.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDriverGetVersion").map_err(explain)?;
        match get_version(&mut version) {
            0 => Ok((library, version)),
            status => Err(failure_to_start(status)),
        }
    }
}
