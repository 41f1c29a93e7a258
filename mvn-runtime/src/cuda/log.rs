//! Has the driver's compiler say why it failed.

use std::ffi::{CStr, c_void};

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUjit_option, CUresult};

use crate::Error;

const BYTES: usize = 4 << 10;

/// A buffer, and the options that name it.
///
/// The driver writes to the buffer and the values whenever it compiles, and it may compile a library at any time while
/// that is loaded. So they are on the heap, where they do not move.
#[derive(Debug)]
pub(super) struct Log {
    text: Vec<u8>,
    pub options: Vec<CUjit_option>,
    pub values: Vec<*mut c_void>,
}

impl Log {
    pub fn new() -> Self {
        let mut text = vec![0; BYTES];
        let options = vec![CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let values = vec![text.as_mut_ptr().cast(), std::ptr::without_provenance_mut(BYTES - 1)];
        Self { text, options, values }
    }

    /// The error for a failed load, which need not be the compiler's: memory may be short, or the context broken.
    pub fn explain(&self, error @ DriverError(status): DriverError) -> Error {
        let log = CStr::from_bytes_until_nul(&self.text).unwrap_or_default().to_string_lossy();
        let log = match status {
            _ if !log.trim().is_empty() => log.trim(),
            CUresult::CUDA_ERROR_INVALID_PTX => "it gave no reason",
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => "it does not know this version of PTX; update it",
            CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND => "its compiler is missing; install libnvidia-ptxjitcompiler",
            CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED => "unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",
            _ => return Error::Driver(error),
        };
        Error::Jit { status, log: log.to_owned() }
    }
}
