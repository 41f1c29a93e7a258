//! What a function did, with numbers in place of its tensors: first those of its arguments, and then its outputs.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::key::{Classes, Key, Tensor};
use super::tape::{Launch, Place, Tape};
use crate::dlpack::{Device, Memory};
use crate::launch::Call;
use crate::name::{Access, Name};
use crate::storage;

pub struct Recording {
    /// The shape, strides and type of each output that it allocated.
    pub blanks: Vec<Py<PyTuple>>,
    pub call: Call,
    /// Each with the number of its tensor.
    places: Vec<(Place, usize)>,
    /// The calls that followed the launch: each function, with its arguments.
    calls: Vec<(Py<PyAny>, Vec<Template>)>,
    result: Template,
    /// While these live, no other object takes their addresses.
    _constants: Vec<Py<PyAny>>,
}

impl Recording {
    /// `None` if the function did more than a replay would, as when it launched on a copy of an input.
    pub fn new(tape: Tape, key: &Key, classes: &Classes, result: &Bound<PyAny>) -> Option<Self> {
        let (python, [Launch { call, operands }]) = (result.py(), <[_; 1]>::try_from(tape.launches).ok()?);
        let mut tensors: Vec<_> = key.tensors.iter().map(|(tensor, _)| tensor.clone()).collect();
        let mut places = Vec::new();
        for (place, tensor) in operands {
            let number = tensors.iter().position(|known| known.is(&tensor)).unwrap_or(tensors.len());
            if number == tensors.len() {
                tensors.push((place.access == Access::Fresh).then(|| tensor.into_bound(python))?);
            }
            places.push((place, number));
        }
        let (arguments, outputs) = tensors.split_at(key.tensors.len());
        let mut unlaunched = (0..arguments.len()).filter(|&number| places.iter().all(|place| place.1 != number));
        if unlaunched.any(|number| may_be_an_option(&arguments[number]).unwrap_or(true)) {
            return None;
        }
        let requires_gradient =
            |output: &Bound<PyAny>| output.getattr(intern!(python, "requires_grad")).and_then(|it| it.is_truthy());
        places.first().filter(|&&(_, number)| number < key.tensors.len())?;
        // Then something other than a noted call, such as an operator, has joined the launch to autograd's graph.
        if tape.calls.is_empty() && outputs.iter().any(|output| requires_gradient(output).unwrap_or(true)) {
            return None;
        }
        let template = |value: &Bound<PyAny>| Template::of(value, &tensors, classes);
        let noted = |(function, arguments): (_, Py<PyTuple>)| {
            Some((function, arguments.bind(python).iter().map(|item| template(&item)).collect::<Option<_>>()?))
        };
        Some(Self {
            blanks: outputs.iter().map(blank_of).collect::<PyResult<_>>().ok()?,
            call,
            places,
            calls: tape.calls.into_iter().map(noted).collect::<Option<_>>()?,
            result: template(result)?,
            _constants: key.constants.iter().map(|constant| constant.clone().unbind()).collect(),
        })
    }

    pub fn device(&self) -> Device {
        self.places[0].0.device
    }

    /// The argument that is the launch's first input.
    pub fn first_input<'py>(&self, tensors: &[Tensor<'py>]) -> Bound<'py, PyAny> {
        tensors[self.places[0].1].0.clone()
    }

    /// Of each operand of the launch.
    pub fn memory<'a>(&'a self, tensors: &[Tensor<'a>]) -> PyResult<Vec<Memory<'a>>> {
        let mut all = Vec::with_capacity(self.places.len());
        for &(Place { operand, fit, access, dtype, device, offset, bytes }, number) in &self.places {
            let (name, (owner, start)) =
                (Name { text: self.call.entry.problem.name(operand), operand, fit, access }, tensors[number].clone());
            all.push(Memory { name, dtype, device, address: start + offset, offset, bytes, owner });
        }
        all.iter().try_for_each(storage::check)?;
        Ok(all)
    }

    /// Makes the calls that follow the launch, and gives the result.
    pub fn finish<'py>(&self, python: Python<'py>, tensors: &[Tensor<'py>]) -> PyResult<Bound<'py, PyAny>> {
        for (function, arguments) in &self.calls {
            function.bind(python).call1(filled(python, arguments, tensors)?)?;
        }
        self.result.filled(python, tensors)
    }
}

/// Python reads such a tensor where it wants a number or a list of axes, and a key does not have its values.
fn may_be_an_option(tensor: &Bound<PyAny>) -> PyResult<bool> {
    let python = tensor.py();
    let is_float = tensor.call_method0(intern!(python, "is_floating_point"))?.is_truthy()?;
    Ok(!is_float || tensor.call_method0(intern!(python, "numel"))?.extract::<u64>()? == 1)
}

fn blank_of(tensor: &Bound<PyAny>) -> PyResult<Py<PyTuple>> {
    let python = tensor.py();
    // PyTorch's quick allocators take no subclass of tuple.
    let shape = PyTuple::new(python, tensor.getattr(intern!(python, "shape"))?.cast_into::<PyTuple>()?)?;
    let (strides, dtype) = (tensor.call_method0(intern!(python, "stride"))?, tensor.getattr(intern!(python, "dtype"))?);
    Ok((shape, strides, dtype).into_pyobject(python)?.unbind())
}

/// A value that may have tensors in it.
enum Template {
    Tensor(usize),
    Constant(Py<PyAny>),
    Tuple(Vec<Self>),
    Dict(Vec<(Self, Self)>),
}

impl Template {
    fn of(value: &Bound<PyAny>, tensors: &[Bound<PyAny>], classes: &Classes) -> Option<Self> {
        let part = |item: Bound<PyAny>| Self::of(&item, tensors, classes);
        if let Some(number) = tensors.iter().position(|tensor| tensor.is(value)) {
            Some(Self::Tensor(number))
        } else if classes.is_constant(value) {
            Some(Self::Constant(value.clone().unbind()))
        } else if let Ok(items) = value.cast_exact::<PyTuple>() {
            items.iter().map(part).collect::<Option<_>>().map(Self::Tuple)
        } else {
            let entries = value.cast_exact::<PyDict>().ok()?.iter();
            entries.map(|(name, item)| Some((part(name)?, part(item)?))).collect::<Option<_>>().map(Self::Dict)
        }
    }

    fn filled<'py>(&self, python: Python<'py>, tensors: &[Tensor<'py>]) -> PyResult<Bound<'py, PyAny>> {
        Ok(match self {
            Self::Tensor(number) => tensors[*number].0.clone(),
            Self::Constant(value) => value.bind(python).clone(),
            Self::Tuple(items) => filled(python, items, tensors)?.into_any(),
            Self::Dict(entries) => {
                let dict = PyDict::new(python);
                for (name, item) in entries {
                    dict.set_item(name.filled(python, tensors)?, item.filled(python, tensors)?)?;
                }
                dict.into_any()
            }
        })
    }
}

fn filled<'py>(python: Python<'py>, items: &[Template], tensors: &[Tensor<'py>]) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(python, items.iter().map(|item| Filling(item, tensors)))
}

/// Lets a tuple be filled without a vector of its items being made first.
struct Filling<'a, 'py>(&'a Template, &'a [Tensor<'py>]);

impl<'py> IntoPyObject<'py> for Filling<'_, 'py> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, python: Python<'py>) -> PyResult<Self::Output> {
        self.0.filled(python, self.1)
    }
}
