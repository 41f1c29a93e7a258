//! For the benchmark alone: kernels for one exact shape, launched on raw pointers. Nothing checks those pointers, so
//! only a build with the feature `bench` has this.

use std::collections::{BTreeMap, HashMap};

use mvn_runtime::cuda;
use mvn_runtime::{Args, DType, Layout, Role};
use pyo3::prelude::*;

use crate::layout::add;
use crate::options::{over_sets, parse_activation, parse_step};
use crate::{error, launch};

/// Type, shape and strides by role. Only x, scale, bias, residual, dy and dsum have a shape of their own.
type Tensors = BTreeMap<String, (String, Option<Vec<usize>>, Option<Vec<usize>>)>;

fn layout(tensors: &Tensors) -> PyResult<Layout> {
    let Some((dtype, Some(x), _)) = tensors.get(Role::X.name()) else {
        return Err(error("the tensors have no x with a shape; add one"));
    };
    tensors.iter().try_fold(Layout::new(dtype.parse().map_err(error)?, x), |layout, (role, (dtype, shape, strides))| {
        let (role, dtype) = (role.parse().map_err(error)?, dtype.parse().map_err(error)?);
        if let (Some(shape), Some(model)) = (shape, shaped_like(role))
            && let Some((_, wanted, _)) = tensors.get(model.name())
            && let wanted = wanted.as_ref().unwrap_or(x)
            && shape != wanted
        {
            return Err(error(format!("{role} has shape {shape:?}; give it {model}'s, {wanted:?}")));
        }
        let layout = add(layout, role, dtype, shape.as_ref().unwrap_or(x))?;
        let is_dense = !role.is_elementwise() || matches!(role, Role::Dscale | Role::Dbias);
        Ok(match strides {
            Some(_) if is_dense => return Err(error(format!("{role} is dense; give it no strides"))),
            Some(strides) => layout.strides(role, strides),
            None => layout,
        })
    })
}

/// The input whose shape an output has.
fn shaped_like(output: Role) -> Option<Role> {
    match output {
        Role::Y | Role::Sum | Role::Dx => Some(Role::X),
        Role::Dscale => Some(Role::Scale),
        Role::Dbias => Some(Role::Bias),
        _ => None,
    }
}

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
        // SAFETY: the caller's promise.
        #[allow(unsafe_code)]
        unsafe { self.prepared.launch_raw(stream as _, args) }.map_err(error)
    }
}
