//! One call, from Python's arrays to the launch.

use mvn_runtime::Role;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyFloat, PyString, PyTuple, PyType};

use crate::cache::{self, Key, Prepared};
use crate::context::Target;
use crate::dlpack::{self, Device, Exchange, Form, Memory};
use crate::formula::Formula;
use crate::launch::{self, Call};
use crate::name::{Access, Name};
use crate::options::{Options, parse_step};
use crate::replay::tape::Tape;
use crate::tensors::Tensors;
use crate::{batch, error, host};

/// An array library. `export` is its class of arrays, if that has DLPack's exchange API, or else a function that gives
/// an array's capsule. `stream(ordinal)` gives the `CUstream` to work on, and `workspace(x, bytes)` an array of bytes on
/// the device of the input x. With `waits`, a call ends when its work does.
#[pyclass(frozen, module = "mvnorm._native")]
pub struct Library {
    export: Export,
    stream: Py<PyAny>,
    workspace: Py<PyAny>,
    waits: bool,
}

enum Export {
    Exchange(Exchange),
    Capsule(Py<PyAny>),
}

#[pymethods]
impl Library {
    #[new]
    #[pyo3(signature = (export, stream, workspace, *, waits = false))]
    fn new(export: Bound<PyAny>, stream: Py<PyAny>, workspace: Py<PyAny>, waits: bool) -> PyResult<Self> {
        let export = match export.cast::<PyType>() {
            Ok(class) => Export::Exchange(Exchange::of(class)?),
            Err(_) => Export::Capsule(export.unbind()),
        };
        Ok(Self { export, stream, workspace, waits })
    }

    /// Runs a step. `arrays` maps roles' names to arrays or None, x first. Its outputs must share no memory.
    #[pyo3(signature = (step, options, arrays, shards = 0, /))]
    fn run(&self, step: &str, options: &Bound<PyTuple>, arrays: &Bound<PyDict>, shards: usize) -> PyResult<()> {
        let options = Options::read(options, parse_step(step, shards)?)?;
        let mut tensors = Tensors::new();
        for (name, array) in arrays.iter().filter(|(_, array)| !array.is_none()) {
            match name.cast::<PyString>()?.to_str()? {
                "statistics" => {
                    let roles = options.statistics();
                    tensors.add_parts(roles, self.view(roles[0].into(), &array)?)?;
                }
                name => tensors.add(self.view(name.parse::<Role>().map_err(error)?.into(), &array)?)?,
            }
        }
        let x = arrays.as_any().get_item(intern!(arrays.py(), "x"))?;
        self.launch(options, tensors, &x)
    }

    /// Runs a step of a formula. It writes the arrays in `fresh` and `given`, and reads those in `read`.
    ///
    /// `read` has every input: an array, a float, or the type and shape of an array that the step does not read.
    #[pyo3(signature = (formula, step, options, read, fresh, given, /))]
    fn evaluate<'py>(
        &self,
        formula: &Formula,
        step: &str,
        options: &Bound<'py, PyTuple>,
        read: &Bound<'py, PyDict>,
        fresh: &Bound<'py, PyDict>,
        given: &Bound<'py, PyDict>,
    ) -> PyResult<()> {
        let options = Options::read(options, parse_step(step, 0)?)?.with_formula(&formula.0);
        let (mut tensors, mut first) = (Tensors::new(), None);
        for (values, access) in [(read, Access::Read), (fresh, Access::Fresh), (given, Access::Given)] {
            for (text, value) in values {
                let name = formula.name(text.cast::<PyString>()?.to_str()?, access)?;
                if let Ok(number) = value.cast::<PyFloat>() {
                    tensors.scalars.push((name.operand, number.value() as f32));
                } else if value.is_exact_instance_of::<PyTuple>() {
                    let (dtype, shape): (PyBackedStr, Vec<usize>) = value.extract()?;
                    tensors.forms.push(Form::dense(name, dtype.parse().map_err(error)?, &shape)?);
                } else {
                    tensors.add(self.view(name, &value)?)?;
                    first.get_or_insert(value);
                }
            }
        }
        self.launch(options, tensors, &first.ok_or_else(|| error("every input is a number; pass an array"))?)
    }
}

impl Library {
    pub fn exchange(&self) -> PyResult<&Exchange> {
        match &self.export {
            Export::Exchange(exchange) => Ok(exchange),
            Export::Capsule(_) => Err(error("the library lacks DLPack's exchange API")),
        }
    }

    fn view<'py>(&self, name: Name<'py>, array: &Bound<'py, PyAny>) -> PyResult<(Form, Memory<'py>)> {
        match &self.export {
            Export::Exchange(exchange) => exchange.read(name, array),
            Export::Capsule(export) => dlpack::read_capsule(name, export.bind(array.py()).call1((array,))?),
        }
    }

    /// `None` on the CPU.
    pub fn target(&self, python: Python<'_>, device: Device) -> PyResult<Option<Target>> {
        let Device::Cuda(ordinal) = device else { return Ok(None) };
        let stream = self.stream.bind(python).call1((ordinal,))?.extract()?;
        Target::of(ordinal, stream).map(Some).map_err(error)
    }

    fn launch<'py>(&self, options: Options, mut tensors: Tensors<'py>, x: &Bound<'py, PyAny>) -> PyResult<()> {
        let target = self.target(x.py(), tensors.device()?)?;
        let whole = match options.formula {
            Some(_) => tensors.common_shape(options.has_groups()),
            None => tensors.forms[0].shape.clone(),
        };
        let mut forms = tensors.forms.clone();
        let batch = batch::open(&mut forms, &whole, options.batch_axes(whole.len()));
        let Options { norm, formula, epsilon, alpha, .. } = options;
        let key = Key { norm, context: target.as_ref().map(|target| target.id), forms };
        let entry = cache::entry(x.py(), key, formula.as_ref(), &tensors.forms, target.as_ref())?;
        tensors.keep_used(&entry.problem.spec);

        let Tensors { forms, memory, scalars } = tensors;
        let call = Call { entry, forms, scalars, epsilon, alpha, batch };
        self.start(&call, &memory, target, x)?;
        Tape::note_launch(call, memory);
        Ok(())
    }

    /// Runs the call on the CPU, or queues it on the target's stream. x is any array on its device.
    pub fn start(&self, call: &Call, memory: &[Memory], target: Option<Target>, x: &Bound<PyAny>) -> PyResult<()> {
        let python = x.py();
        match &call.entry.prepared {
            Prepared::Cpu(prepared) => host::run(python, prepared, call, memory),
            Prepared::Cuda(prepared) => {
                let workspace = match prepared.workspace_bytes(call.batch, None).map_err(error)? {
                    0 => None,
                    bytes => {
                        Some(self.view(Role::Workspace.into(), &self.workspace.bind(python).call1((x, bytes))?)?.1)
                    }
                };
                let stream = target.as_ref().map_or(0, |target| target.stream);
                launch::on_gpu(prepared, stream, call, memory.iter().chain(&workspace))?;
                launch::keep_if_captured(prepared, stream);
                if self.waits { python.detach(|| launch::wait(stream)) } else { Ok(()) }
            }
        }
    }
}
