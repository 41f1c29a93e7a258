//! One call, from Python's arrays to the launch.

use mvn_runtime::Role;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};

use crate::cache::{self, Key, Prepared};
use crate::context::Target;
use crate::dlpack::{self, Device, Exchange, Form, Memory};
use crate::launch::{self, Numbers};
use crate::options::{Options, parse_step};
use crate::tensors::Tensors;
use crate::{batch, error};

/// An array library. `export` is its class of arrays, if that has DLPack's exchange API, or else a function that gives
/// an array's capsule. `stream(ordinal)` gives the `CUstream` to work on, and `workspace(x, bytes)` an array of bytes on
/// x's device. With `waits`, a call ends when its work does.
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
            let roles = match name.cast::<PyString>()?.to_str()? {
                "statistics" => options.statistics(),
                name => &[name.parse().map_err(error)?],
            };
            tensors.add(roles, self.view(roles[0], &array)?)?;
        }
        let x = arrays.as_any().get_item(intern!(arrays.py(), "x"))?;
        self.launch(options, tensors, &x)
    }
}

impl Library {
    pub fn view<'py>(&self, role: Role, array: &Bound<'py, PyAny>) -> PyResult<(Form, Memory<'py>)> {
        match &self.export {
            Export::Exchange(exchange) => exchange.read(role, array),
            Export::Capsule(export) => dlpack::read_capsule(role, export.bind(array.py()).call1((array,))?),
        }
    }

    pub fn launch<'py>(&self, options: Options, tensors: Tensors<'py>, x: &Bound<'py, PyAny>) -> PyResult<()> {
        let (python, device) = (x.py(), tensors.device()?);
        let target = match device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => {
                let stream = self.stream.bind(python).call1((ordinal,))?.extract()?;
                Some(Target::of(ordinal, stream).map_err(error)?)
            }
        };

        let Tensors { forms: stated, mut memory } = tensors;
        let mut forms = stated.clone();
        let batch = batch::open(&mut forms, options.batch_axes(stated[0].shape.len()));
        let key = Key { norm: options.norm, context: target.as_ref().map(|target| target.id), forms };
        let entry = cache::entry(python, key, &stated, target.as_ref())?;
        memory.retain(|tensor| entry.roles.contains(&tensor.role));
        let numbers = Numbers { epsilon: options.epsilon, alpha: options.alpha, batch };

        match &entry.prepared {
            Prepared::Cpu(prepared) => launch::on_cpu(python, prepared, &memory, &numbers),
            Prepared::Cuda(prepared) => {
                if let bytes @ 1.. = prepared.workspace_bytes(batch, None).map_err(error)? {
                    let workspace = self.workspace.bind(python).call1((x, bytes))?;
                    memory.push(self.view(Role::Workspace, &workspace)?.1);
                }
                let stream = target.as_ref().map_or(0, |target| target.stream);
                launch::on_gpu(prepared, stream, &memory, &numbers)?;
                launch::keep_if_captured(&entry, stream);
                if self.waits { python.detach(|| launch::wait(stream)) } else { Ok(()) }
            }
        }
    }
}
