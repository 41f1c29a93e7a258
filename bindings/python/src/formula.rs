//! A parsed formula, and what it makes of its inputs.

use std::cmp::Reverse;

use mvn_codegen::graph::Scope;
use mvn_codegen::{Operand, Problem};
use mvn_runtime::{Layout, Step};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::error;
use crate::name::{Access, Fit, Name};
use crate::options::Options;

/// The name, type and shape of an input that is not a scalar.
pub type Input = (PyBackedStr, PyBackedStr, Vec<usize>);

/// An output's name, its type, and the elements that share one of its values: `None` stands for a whole set.
type Output = (String, &'static str, Option<u64>);

#[pyclass(frozen, module = "mvnorm._native")]
pub struct Formula(pub mvn_runtime::Formula);

#[pymethods]
impl Formula {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        text.parse().map(Self).map_err(error)
    }

    /// The names of the inputs and those of the outputs, in the order of the text.
    fn names(&self) -> (Vec<&str>, Vec<&str>) {
        (self.0.inputs().collect(), self.0.outputs().collect())
    }

    /// The formula's shape and its outputs.
    #[pyo3(signature = (options, inputs, /))]
    fn describe(&self, options: &Bound<PyTuple>, inputs: Vec<Input>) -> PyResult<(Vec<usize>, Vec<Output>)> {
        let problem = self.problem(options, Step::Normalize, &self.layout(&inputs)?)?;
        let describe = |output| {
            let tensor = problem.spec.tensor(output);
            let block = match tensor.scope {
                Scope::Call | Scope::Set => None,
                Scope::Block(Reverse(len)) => Some(len),
                Scope::Element => Some(1),
            };
            (problem.name(output).to_owned(), tensor.dtype.name(), block)
        };
        Ok((problem.shape().to_vec(), problem.spec.outputs().map(describe).collect()))
    }

    /// How many values of each set the forward step can save for the backward step.
    #[pyo3(signature = (options, inputs, /))]
    fn saved_values(&self, options: &Bound<PyTuple>, inputs: Vec<Input>) -> PyResult<usize> {
        let problem = self.problem(options, Step::Normalize, &self.layout(&inputs)?.saved())?;
        let shape = problem.spec.has(Operand::SAVED).then(|| problem.output_shape(Operand::SAVED));
        Ok(shape.and_then(|mut shape| shape.pop()).unwrap_or(0))
    }
}

impl Formula {
    pub fn layout(&self, inputs: &[Input]) -> PyResult<Layout> {
        inputs
            .iter()
            .try_fold(self.0.inputs().fold(Layout::default(), Layout::scalar), |layout, (name, dtype, shape)| {
                Ok(layout.input(name, dtype.parse().map_err(error)?, shape))
            })
    }

    pub fn problem(&self, options: &Bound<PyTuple>, step: Step, layout: &Layout) -> PyResult<Problem> {
        Options::read(options, step)?.with_formula(&self.0).norm.problem(layout).map_err(error)
    }

    /// `text` names an input, an output, the gradient of one, or `saved`.
    pub fn name(&self, text: &str, access: Access) -> PyResult<Name<'_>> {
        let named = self.0.operand(text).and_then(|operand| Some((self.0.name(operand)?, operand)));
        let (text, operand) =
            named.ok_or_else(|| error(format!("the formula has no {text}; drop it, or correct it")))?;
        let is_broadcast = self.0.inputs().any(|input| input == gradient_of(&self.0, text).unwrap_or(text));
        Ok(Name { text, operand, fit: if is_broadcast { Fit::Input } else { Fit::Output }, access })
    }
}

/// The input or output whose gradient has this name.
pub fn gradient_of<'a>(formula: &mvn_runtime::Formula, name: &'a str) -> Option<&'a str> {
    name.strip_prefix('d').filter(|_| formula.inputs().chain(formula.outputs()).all(|own| own != name))
}
