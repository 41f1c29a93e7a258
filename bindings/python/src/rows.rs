//! PyTorch's commonest call, whole. In Python, its checks and allocations would take longer than the launch.

use mvn_runtime::{DType, Role, Step};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use crate::dlpack::{Device, Form, Memory, dense_strides};
use crate::library::Library;
use crate::options::Options;
use crate::tensors::Tensors;

type Tensor<'py> = Bound<'py, PyAny>;

/// Normalizes contiguous rows of tensors whose class is exactly one of `classes`.
///
/// `empty_on_cpu` and `empty_on_gpu` take a shape, strides and a type. The second allocates on `current_gpu()`.
/// `has_kernels(ordinal)` tells whether mvn runs on a GPU.
#[pyclass(frozen, module = "mvnorm._native")]
pub struct Rows {
    library: Py<Library>,
    classes: [Py<PyType>; 2],
    float32: Py<PyAny>,
    empty_on_cpu: Py<PyAny>,
    empty_on_gpu: Py<PyAny>,
    current_gpu: Py<PyAny>,
    has_kernels: Py<PyAny>,
}

#[pymethods]
impl Rows {
    #[new]
    fn new(
        library: Py<Library>,
        classes: [Py<PyType>; 2],
        float32: Py<PyAny>,
        empty_on_cpu: Py<PyAny>,
        empty_on_gpu: Py<PyAny>,
        current_gpu: Py<PyAny>,
        has_kernels: Py<PyAny>,
    ) -> Self {
        Self { library, classes, float32, empty_on_cpu, empty_on_gpu, current_gpu, has_kernels }
    }

    /// y, and the statistics if gradients are on and an input wants one. None unless x is rows of shape `sizes`, the
    /// parameters (a scale and a bias) have that shape too, and all can be read as they lie.
    #[pyo3(signature = (x, sizes, parameters, dtype, options, has_gradients_on, /))]
    fn normalize<'py>(
        &self,
        x: &Tensor<'py>,
        sizes: &Bound<'py, PyTuple>,
        parameters: (Option<Tensor<'py>>, Option<Tensor<'py>>),
        dtype: Option<Bound<'py, PyAny>>,
        options: &Bound<'py, PyTuple>,
        has_gradients_on: bool,
    ) -> PyResult<Option<(Tensor<'py>, Option<Tensor<'py>>)>> {
        let (python, library) = (x.py(), self.library.get());
        let inputs = [(Role::X, Some(x)), (Role::Scale, parameters.0.as_ref()), (Role::Bias, parameters.1.as_ref())];
        let inputs = inputs.into_iter().filter_map(|(role, tensor)| Some((role, tensor?)));
        let Some((mut tensors, rows)) = self.read_rows(inputs.clone(), sizes) else { return Ok(None) };
        let Some(empty) = self.allocator(python, tensors.memory[0].device)? else { return Ok(None) };
        let options = Options::read(options, Step::Normalize)?;

        // x's own stride on an axis of size 1 could make PyTorch take y for channels_last.
        let (shape, strides) = (&tensors.forms[0].shape, dense_strides(&tensors.forms[0].shape));
        let dtype = dtype.map_or_else(|| x.getattr(intern!(python, "dtype")), Ok)?;
        let y = empty.call1((PyTuple::new(python, shape)?, PyTuple::new(python, strides)?, dtype))?;
        tensors.add(library.view(Role::Y.into(), &y)?)?;

        let mut statistics = None;
        if has_gradients_on && inputs.clone().any(|(_, tensor)| requires_gradient(tensor)) {
            let roles = options.statistics();
            let all = statistics.insert(empty.call1(((roles.len() * rows,), (1,), &self.float32))?);
            tensors.add_parts(roles, library.view(roles[0].into(), all)?)?;
        }
        library.launch(options, tensors, x)?;
        Ok(Some((y, statistics)))
    }
}

impl Rows {
    /// The inputs, and the number of rows.
    fn read_rows<'a, 'py: 'a>(
        &self,
        inputs: impl Iterator<Item = (Role, &'a Tensor<'py>)>,
        sizes: &Bound<'py, PyTuple>,
    ) -> Option<(Tensors<'py>, usize)> {
        let mut tensors = Tensors::new();
        for (role, tensor) in inputs {
            tensors.add(self.view(role, tensor)?).ok()?;
        }
        let (x, parameters) = tensors.forms.split_first()?;
        let (batch, row) = x.shape.split_at(x.shape.len().checked_sub(sizes.len())?);
        let fits = x.is_dense()
            && sizes.iter_borrowed().zip(row).all(|(given, &size)| given.extract().is_ok_and(|n: usize| n == size))
            && parameters.iter().all(|parameter| *parameter.shape == *row);
        let rows = batch.iter().product();
        fits.then_some((tensors, rows))
    }

    fn view<'py>(&self, role: Role, tensor: &Tensor<'py>) -> Option<(Form, Memory<'py>)> {
        self.classes.iter().find(|class| class.as_ptr() == tensor.get_type_ptr().cast())?;
        let (form, memory) = self.library.get().view(role.into(), tensor).ok()?;
        let is_float = matches!(form.dtype, DType::F16 | DType::BF16 | DType::F32);
        let is_negated = tensor.call_method0(intern!(tensor.py(), "is_neg")).ok()?.is_truthy().ok()?;
        (is_float && !is_negated && memory.address.is_multiple_of(form.dtype.bytes())).then_some((form, memory))
    }

    fn allocator<'py>(&self, python: Python<'py>, device: Device) -> PyResult<Option<&Bound<'py, PyAny>>> {
        Ok(match device {
            Device::Cpu => Some(self.empty_on_cpu.bind(python)),
            Device::Cuda(ordinal) => {
                let current: usize = self.current_gpu.bind(python).call0()?.extract()?;
                let is_usable = ordinal == current && self.has_kernels.bind(python).call1((ordinal,))?.is_truthy()?;
                is_usable.then(|| self.empty_on_gpu.bind(python))
            }
        })
    }
}

fn requires_gradient(tensor: &Tensor) -> bool {
    tensor.getattr(intern!(tensor.py(), "requires_grad")).and_then(|answer| answer.is_truthy()).unwrap_or(true)
}
