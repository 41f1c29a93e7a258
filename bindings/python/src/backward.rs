//! What a formula's backward step reads and computes, before it has any memory.

use mvn_codegen::graph::{Node, Usage};
use mvn_codegen::{Operand, Problem};
use mvn_runtime::Step;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::error;
use crate::formula::{Formula, Input};

/// The name of an input or an output, and its gradient's type and strides. `None` is row-major.
type Gradient = (PyBackedStr, PyBackedStr, Option<Vec<usize>>);

/// What it does, the number or name that goes with that, and the positions of the nodes that it reads.
type Described = (String, Py<PyAny>, Vec<usize>);

#[pyclass(frozen, module = "mvnorm._native")]
pub struct Backward(Problem);

#[pymethods]
impl Backward {
    #[new]
    #[pyo3(signature = (formula, options, inputs, gradients, has_saved, /))]
    fn new(
        formula: &Formula,
        options: &Bound<PyTuple>,
        inputs: Vec<Input>,
        gradients: Vec<Gradient>,
        has_saved: bool,
    ) -> PyResult<Self> {
        let mut layout = formula.layout(&inputs)?;
        for (name, dtype, strides) in &gradients {
            layout = layout.gradient(name, dtype.parse().map_err(error)?);
            layout = strides.iter().fold(layout, |layout, strides| layout.strides_of(&format!("d{name}"), strides));
        }
        formula.problem(options, Step::Backward, &if has_saved { layout.saved() } else { layout }).map(Self)
    }

    /// The names of the tensors that it reads.
    fn reads(&self) -> Vec<&str> {
        (self.0.spec.tensors() - self.0.spec.outputs()).map(|operand| self.0.name(operand)).collect()
    }

    /// Each gradient that is equal to an earlier one, with that one.
    fn twins(&self) -> Vec<(&str, &str)> {
        self.0.twins().into_iter().map(|(twin, first)| (self.0.name(twin), self.0.name(first))).collect()
    }

    /// Its graph, in order. Functions and statistics go by their names in Rust.
    fn nodes(&self, python: Python<'_>) -> PyResult<Vec<Described>> {
        let describe = |(_, node): (_, &Node)| {
            let (kind, detail) = match *node {
                Node::Constant(bits) => ("Constant".to_owned(), f32::from_bits(bits).into_py_any(python)?),
                Node::Scalar(input) | Node::Input(input) => {
                    ("Input".to_owned(), self.0.name(input).into_py_any(python)?)
                }
                Node::Round(dtype, _) => ("Round".to_owned(), dtype.name().into_py_any(python)?),
                Node::BlockMax(len, _) => ("BlockMax".to_owned(), len.into_py_any(python)?),
                Node::Rotate(distance, _) => ("Rotate".to_owned(), distance.into_py_any(python)?),
                Node::Reduce(statistic, _) => ("Reduce".to_owned(), format!("{statistic:?}").into_py_any(python)?),
                Node::Apply(function, _) => ("Apply".to_owned(), format!("{function:?}").into_py_any(python)?),
                _ => (format!("{node:?}"), python.None()),
            };
            Ok((kind, detail, node.arguments().iter().map(|id| id.number()).collect()))
        };
        self.0.spec.graph.nodes().map(describe).collect()
    }

    /// Each gradient's name, the position of its node, and whether it sums that over the elements.
    fn results(&self) -> Vec<(&str, usize, bool)> {
        let is_summed = |output: Operand| self.0.spec.tensor(output).usage == Usage::Summed;
        let results = self.0.spec.graph.results().iter();
        results.map(|&(output, id)| (self.0.name(output), id.number(), is_summed(output))).collect()
    }
}
