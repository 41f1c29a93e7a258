//! An operation that is compiled for one GPU and launched on raw pointers, as the benchmark's exact kernels are.

use std::collections::HashMap;

use mvn_runtime::cuda;
use mvn_runtime::{Args, DType, Role};
use pyo3::prelude::*;

use crate::layout::{Tensors, layout};
use crate::options::{over_sets, parse_activation, parse_step};
use crate::{error, launch};

/// An operation with its kernels compiled. Keep it for as long as a CUDA graph that holds one of its launches.
///
/// `tensors` maps each role's name to (type, shape, strides in elements); None is x's shape, or dense strides.
/// The given statistics and the workspace follow from the step, and go to the launch alone.
#[pyclass(frozen, module = "mvnorm._native")]
pub struct Prepared {
    prepared: cuda::Prepared,
    dtypes: HashMap<Role, DType>,
}

#[pymethods]
impl Prepared {
    #[new]
    #[pyo3(signature = (tensors, *, device, axes, groups, mean, scale_offset, activation, step))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        python: Python<'_>,
        tensors: Tensors,
        device: usize,
        axes: Option<Vec<isize>>,
        groups: Option<usize>,
        mean: bool,
        scale_offset: f32,
        activation: Option<&str>,
        step: &str,
    ) -> PyResult<Self> {
        let norm = over_sets(axes.as_deref(), groups)?
            .mean(mean)
            .scale_offset(scale_offset)
            .activation(parse_activation(activation)?)
            .step(parse_step(step, 0)?);
        let layout = layout(&tensors)?;
        let dtypes = norm.problem(&layout).map_err(error)?.spec.roles().collect();
        let prepared = python.detach(|| norm.prepare(&cuda::open(device)?, &layout)).map_err(error)?;
        Ok(Self { prepared, dtypes })
    }

    /// The bytes of the `workspace` buffer that a launch needs; mostly 0.
    fn workspace_bytes(&self) -> PyResult<usize> {
        self.prepared.workspace_bytes(None, None).map_err(error)
    }

    /// Queues the operation on a `CUstream`. `buffers` maps each role's name to (device address, bytes).
    ///
    /// The caller vouches that the stream and the memory are the device's, and that both outlive the work.
    #[pyo3(signature = (stream, buffers, *, epsilon))]
    fn launch(&self, stream: usize, buffers: HashMap<String, (u64, usize)>, epsilon: f32) -> PyResult<()> {
        let args = buffers.into_iter().try_fold(Args::new().epsilon(epsilon), |args, (role, (address, bytes))| {
            let role: Role = role.parse().map_err(error)?;
            // The workspace is bytes. Any other role without a type is refused by the launch.
            let dtype = self.dtypes.get(&role).copied().unwrap_or(DType::U8);
            PyResult::Ok(args.set(role.into(), launch::raw_argument(dtype, address, bytes)))
        })?;
        // SAFETY: the caller's promise, which is why the module is private.
        #[allow(unsafe_code)]
        unsafe { self.prepared.launch_raw(stream as _, args) }.map_err(error)
    }
}
