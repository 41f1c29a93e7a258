//! Has the driver compile PTX, and launches the result.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUfunction_attribute, CUlaunchAttributeID, CUresult};
use cudarc::driver::{DriverError, result};
use mvn_codegen::{Entry, MAX_PARAMS};

use super::driver::driver;
use super::log::Log;
use crate::Error;

/// Above these, a function must opt in.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
const PORTABLE_CLUSTER: u32 = 8;

const NOT_CAPTURING: sys::CUstreamCaptureStatus = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;

/// Code that is compiled for the current context, and unloaded with its last [`Function`].
///
/// It is loaded as a library, since the driver compiles libraries side by side and modules only one at a time.
#[derive(Debug)]
pub(super) struct Module {
    library: sys::CUlibrary,
    handle: sys::CUmodule,
    log: Log,
    is_kept: AtomicBool,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: nothing but its atomic changes after a module is loaded.
unsafe impl Sync for Module {}

impl Module {
    pub fn load(ptx: &str) -> Result<Arc<Self>, Error> {
        let text = [ptx.as_bytes(), &[0]].concat();
        let mut module = Self { library: null_mut(), handle: null_mut(), log: Log::new(), is_kept: false.into() };
        let Log { options, values, .. } = &mut module.log;
        let (count, options, values) = (options.len() as u32, options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the text ends in NUL and the driver copies it; the module keeps the options for as long as the library.
        let loaded = unsafe {
            let text = text.as_ptr().cast();
            sys::cuLibraryLoadData(&mut module.library, text, options, values, count, null_mut(), null_mut(), 0)
                .result()
                .and_then(|()| sys::cuLibraryGetModule(&mut module.handle, module.library).result())
        };
        loaded.map_err(|error| module.log.explain(error))?;
        Ok(Arc::new(module))
    }

    /// Looks up a kernel. With lazy loading this is when its code reaches the GPU, so no launch has to do that.
    pub fn function(self: &Arc<Self>, entry: &Entry) -> Result<Function, Error> {
        let (name, mut handle) = (CString::new(entry.name.as_str()).unwrap_or_default(), null_mut());
        // SAFETY: the module is loaded, and the name ends in NUL.
        unsafe { sys::cuModuleGetFunction(&mut handle, self.handle, name.as_ptr()) }.result()?;
        // SAFETY: the function belongs to the loaded module.
        let set = |attribute, value: u32| unsafe { sys::cuFuncSetAttribute(handle, attribute, value as i32) }.result();
        if entry.shared_bytes > DEFAULT_SHARED_BYTES {
            set(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared_bytes)?;
        }
        if entry.cluster > PORTABLE_CLUSTER {
            set(CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
        }
        let &Entry { threads, shared_bytes, dependent, cooperative, elastic, .. } = entry;
        let dependent_in_graphs = driver()?.captures_dependent_launches();
        Ok(Function {
            module: self.clone(),
            handle,
            threads,
            shared_bytes,
            dependent,
            dependent_in_graphs,
            cooperative,
            elastic,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.library.is_null() {
            return;
        }
        // In any other mode, unloading ruins a graph that this thread or another is capturing.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: no `Function` of this module is left. A failure here has nobody to be reported to.
        unsafe {
            if sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().is_ok() {
                let _ = sys::cuLibraryUnload(self.library);
                let _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            }
        }
    }
}

/// A kernel that is ready to launch.
#[derive(Clone, Debug)]
pub(super) struct Function {
    module: Arc<Module>,
    handle: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    dependent: bool,
    dependent_in_graphs: bool,
    cooperative: bool,
    elastic: bool,
}

// SAFETY: as for `Module`, which the function keeps loaded.
unsafe impl Send for Function {}
// SAFETY: likewise.
unsafe impl Sync for Function {}

impl Function {
    /// Its module is never unloaded.
    pub fn keep(&self) {
        if !self.module.is_kept.swap(true, Ordering::Relaxed) {
            std::mem::forget(self.module.clone());
        }
    }

    /// The most blocks of it that the current context can run as a cluster.
    pub fn largest_cluster(&self) -> Result<u32, DriverError> {
        let (mut blocks, config) = (0, self.config(null_mut(), [1, 1], &mut []));
        // SAFETY: the function is loaded, and the driver writes one number.
        unsafe { sys::cuOccupancyMaxPotentialClusterSize(&mut blocks, self.handle, &config) }.result()?;
        Ok(blocks as u32)
    }

    /// # Safety
    ///
    /// The module's context or a green one of it is current, and likewise owns `stream`. `grid` and `params` come from a
    /// plan for checked arguments.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        grid: [u32; 2],
        params: &mut [u64; MAX_PARAMS],
    ) -> Result<(), Error> {
        // CUDA's hosts are little-endian, so a 32-bit parameter is the start of its 64-bit cell.
        let mut pointers = params.each_mut().map(|param| std::ptr::from_mut(param).cast::<c_void>());
        let attribute = |id, value| sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let mut attributes = [
            match self.elastic {
                true => {
                    let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
                    (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (1, grid[1], 1);
                    attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value)
                }
                false => attribute(
                    CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                    sys::CUlaunchAttributeValue { cooperative: 1 },
                ),
            },
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            ),
        ];
        // SAFETY: the caller's promise.
        let is_captured = || unsafe { result::stream::is_capturing(stream) } != Ok(NOT_CAPTURING);
        let dependent = self.dependent && (self.dependent_in_graphs || !is_captured());
        let attributes = &mut attributes[usize::from(!self.cooperative && !self.elastic)..1 + usize::from(dependent)];
        let config = self.config(stream, grid, attributes);
        // SAFETY: the driver copies the parameters before it returns; the caller vouches for their values.
        match unsafe { sys::cuLaunchKernelEx(&config, self.handle, pointers.as_mut_ptr(), null_mut()) } {
            CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE | CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => {
                Err(Error::Partition)
            }
            status => Ok(status.result()?),
        }
    }

    #[inline]
    fn config(
        &self,
        stream: sys::CUstream,
        grid: [u32; 2],
        attributes: &mut [sys::CUlaunchAttribute],
    ) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }
}
