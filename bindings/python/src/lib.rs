//! `mvnorm._native`: the runtime's devices, on DLPack tensors. It is private to the Python package.

mod backward;
mod batch;
#[cfg(feature = "bench")]
mod bench;
mod cache;
#[allow(unsafe_code)]
mod context;
#[allow(unsafe_code)]
mod dlpack;
mod formula;
#[allow(unsafe_code)]
mod host;
#[allow(unsafe_code)]
mod launch;
mod layout;
mod library;
mod name;
mod options;
mod replay;
#[allow(unsafe_code)]
mod storage;
mod tensors;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(mvnorm, Error, PyRuntimeError, "A refused call, or a failure of the driver.");

fn error(cause: impl ToString) -> PyErr {
    Error::new_err(cause.to_string())
}

#[pymodule]
mod _native {
    #[cfg(feature = "bench")]
    #[pymodule_export]
    use super::bench::Prepared;
    #[pymodule_export]
    use super::{
        Error, backward::Backward, cache::cached_operations, cache::clear_cache, cache::compiled_kernels,
        formula::Formula, library::Library, replay::Replayer, replay::noted,
    };
}
